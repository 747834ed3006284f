"""What a change does to the rules, in few lines: each rule in general, and ops with the same changes together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from shardbot.render.wording.quoting import Quoting
from shardbot.render.wording.rules import GeneralRule, generalise
from shardbot.render.wording.summary import ON_SOME_RANKS, short_name, shown_changes
from shardbot.render.wording.text import one_line, plural
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import (
    OWN_RULE_CHANGES,
    Collective,
    OpResult,
    RuleChange,
    RuleChangeKind,
)
from shardbot_validator.protocol.rules import Rule

SIGNS: dict[RuleChangeKind, str] = {"raises": "-", "lost": "-", "communication": "!", "gained": "+"}
"""As in a diff. The most urgent kind is first."""
_LOG_PREFIX = re.compile(r"(\[rank\d+\]:)?\[[A-Z]\d+ [^\]]*\] ")


@dataclass(frozen=True, kw_only=True)
class Line:
    """Equal to another op's line if they differ only in what `exactly` adds."""

    kind: RuleChangeKind
    rule: str
    condition: str
    effect: str
    exactly: str = field(compare=False)
    """`effect` with sizes, or with the error."""
    blocking: bool = False

    @property
    def remark(self) -> str:
        return "; ".join(filter(None, [self.condition, self.exactly]))


@dataclass(frozen=True)
class Block:
    """Lines that hold for each of these ops."""

    ops: list[str]
    lines: list[Line]
    left_out: int = 0


def _collectives(collectives: Sequence[Collective], *, sizes: bool) -> str:
    phrases = []
    for kind, count in Counter(collective.kind for collective in collectives).items():
        named = plural(count, kind) if count > 1 else f"{'an' if kind.startswith('a') else 'a'} {kind}"
        elements = sum(collective.elements for collective in collectives if collective.kind == kind)
        phrases.append(f"{named} of {plural(elements, 'element')}" if sizes else named)
    return " and ".join(phrases)


def _gist(change: RuleChange) -> str:
    """The first sentence of its error, without the op's name."""
    error = _LOG_PREFIX.sub("", change.error).replace(f"{change.op}: ", "").replace(f"Operator {change.op}", "the op")
    return one_line(error.partition(". ")[0].removesuffix("."), 120)


def effect(change: RuleChange, *, exactly: bool = True) -> str:
    """What follows the rule in a line. Sizes are those of the smallest case."""
    if change.change == "raises" and change.error.startswith(ON_SOME_RANKS):
        error = replace(change, error=change.error.partition(": ")[2])
        return f"now hangs: some ranks raise {_gist(error)}" if exactly else "now hangs"
    if change.change == "raises":
        return f"now raises {_gist(change)}".rstrip() if exactly else "now raises"
    if change.change == "gained":
        return "raised before" if change.error else ""
    if change.change == "lost":
        return f"now needs {_collectives(change.after, sizes=False)}" if change.after else "now communicates"
    placed = "; the result is placed otherwise" if change.outputs_differ else ""
    return _other_collectives(change, exactly=exactly) + placed


def _other_collectives(change: RuleChange, *, exactly: bool) -> str:
    was, now = Counter(change.before), Counter(change.after)
    dropped, added = list((was - now).elements()), list((now - was).elements())
    before, after = _collectives(dropped, sizes=exactly), _collectives(added, sizes=exactly)
    if not (dropped and added):
        return f"now also needs {after}" if added else f"no longer needs {before}" if dropped else "in another order"
    if before == after:
        growth = sum(collective.elements for collective in added) - sum(collective.elements for collective in dropped)
        return f"{after} of {'more' if growth > 0 else 'fewer' if growth < 0 else 'as many'} elements"
    return f"{after}, in place of {before}"


def _follows_from_one_dim(change: RuleChange, kinds: dict[Rule, set[RuleChangeKind]]) -> bool:
    """Whether a change on a mesh of several dims is there because of a change that is stated for one dim."""
    rule = Rule.parse(change.rule)
    causes = {kind for part in rule.on_each_mesh_dim for kind in kinds.get(part.left_side, ())}
    return rule.mesh_dims > 1 and (change.change in causes or (change.change == "communication" and bool(causes)))


def _line(rule: GeneralRule, changes: list[RuleChange]) -> Line:
    first = changes[0]
    alike = len({effect(change, exactly=False) for change in changes}) == 1
    mixed = "now communicates" if first.change == "lost" else ""
    [argument, *others] = {change.condition for change in changes}
    is_partial = bool(others) or all(change.in_some_calls for change in changes)
    which_calls = "in some calls" if is_partial else argument and f"only for {argument}"
    return Line(
        kind=first.change,
        rule=rule.text,
        condition=", ".join(filter(None, [rule.condition, which_calls])),
        effect=effect(first, exactly=False) if alike else mixed,
        exactly=effect(first) if alike else mixed,
        blocking=any(change.blocking for change in changes),
    )


def always_raises(op: OpResult | None) -> bool:
    """A cell that raises is marked `missing` if a rule would hold there."""
    return {cell.status for cell in (op.grid if op else ())} - {"missing"} == {"refuses"}


def _lines(changes: list[RuleChange], op: OpResult | None) -> list[Line]:
    if always_raises(op) and changes[1:] and {change.change for change in changes} == {"raises"}:
        plain = [replace(change, condition="", in_some_calls=False) for change in changes]
        return [_line(GeneralRule("any placements", "", ()), plain)]
    kinds: dict[Rule, set[RuleChangeKind]] = defaultdict(set)
    for change in changes:
        kinds[Rule.parse(change.rule).left_side].add(change.change)
    gains_more = any(change.change == "gained" and not Rule.parse(change.rule).is_replicated for change in changes)
    groups: dict[tuple[int, str], dict[Rule, RuleChange]] = defaultdict(dict)
    for change in changes:
        goes_without_saying = change.change == "gained" and Rule.parse(change.rule).is_replicated and gains_more
        if not goes_without_saying and not _follows_from_one_dim(change, kinds):
            how = effect(change, exactly=False) if change.change == "communication" else ""
            groups[list(SIGNS).index(change.change), how][Rule.parse(change.rule)] = change
    lines = [
        _line(general, [group[rule] for rule in general.covers])
        for _, group in sorted(groups.items())
        for general in generalise({rule: change.positions for rule, change in group.items()}, op)
    ]
    return sorted(lines, key=lambda line: "[" in line.rule)


def _urgency(block: Block) -> tuple[bool, int, int, int]:
    """Among losses, an op goes before its `out=` and in-place variants."""
    sign = min("-!+".index(SIGNS[line.kind]) for line in block.lines)
    return not any(line.blocking for line in block.lines), sign, -len(block.ops), len(short_name(block.ops[0]))


def height(blocks: Iterable[Block]) -> int:
    return sum(1 + len(block.lines) for block in blocks)


def blocks_of(report: Report) -> list[Block]:
    """The most urgent first."""
    changes = defaultdict(list)
    for change in sorted(shown_changes(report), key=lambda change: (len(short_name(change.op)), change.op)):
        changes[change.op].append(change)
    rows = {op.op: op for op in report.ops}
    lines = {op: _lines(own, rows.get(op)) for op, own in changes.items()}

    ops_by_lines, ops_by_line, lines_by_ops = defaultdict(list), defaultdict(list), defaultdict(list)
    exactly: dict[tuple[str, Line], str] = {}
    for op, own in lines.items():
        ops_by_lines[tuple(own)].append(op)
        for line in own:
            ops_by_line[line].append(op)
            exactly[op, line] = line.exactly
    for line, ops in ops_by_line.items():
        lines_by_ops[tuple(ops)].append(line)

    def block(ops: Sequence[str], shared: Iterable[Line]) -> Block:
        said = {line: {exactly[op, line] for op in ops} for line in shared}
        stated = [replace(line, exactly=line.effect if len(own) > 1 else min(own)) for line, own in said.items()]
        return Block(list(ops), sorted(stated, key=lambda line: list(SIGNS).index(line.kind)))

    # Naming each op once reads best. Where many ops differ a little, naming each line once is far shorter.
    by_op = [block(ops, shared) for shared, ops in ops_by_lines.items() if shared]
    by_line = [block(ops, shared) for ops, shared in lines_by_ops.items()]
    return sorted(by_line if 4 * height(by_line) < 3 * height(by_op) else by_op, key=_urgency)


def _first_lines(block: Block, count: int) -> Block:
    """Takes losses and gains in turn, so that neither hides the other, and then changes of communication."""
    seen: Counter[RuleChangeKind] = Counter()
    turns = {}
    for line in block.lines:
        seen[line.kind] += 1
        turns[line] = line.kind == "communication", seen[line.kind]
    kept = set(sorted(block.lines, key=turns.__getitem__)[:count])
    return Block(block.ops, [line for line in block.lines if line in kept], len(block.lines) - len(kept))


def within(blocks: list[Block], most: int) -> list[Block]:
    """As much as fits in `most` lines: fewer lines of each block at first, and then fewer blocks."""
    for count in range(max(most - 1, 2), 1, -1):
        shortened = [_first_lines(block, count) for block in blocks[:most]]
        if height(shortened) <= most:
            break
    while height(shortened) > most:
        shortened.pop()
    return shortened


def lacking_backwards(report: Report, quote: Quoting, most: int = 3) -> str:
    """The sentences on ops that gain rules, and that one cannot train through all the same."""
    ops = defaultdict(list)
    for change in report.rule_changes:
        if change.backward_lacks:
            ops[change.backward_lacks].append(change.op)
    sentences = [
        f"The backward of {quote.ops(own)} raises: {quote.ops([lacking])} has no rule."
        for lacking, own in list(ops.items())[:most]
    ]
    more = [f"So does that of {plural(len(ops) - most, 'more op')}."] if len(ops) > most else []
    return " ".join(sentences + more)


def vanished_rules(op: OpResult) -> set[str]:
    return set(op.base.correct_rules) - set(op.correct_rules) if op.base and op.not_checked is None else set()


def migrated_ops(report: Report) -> list[str]:
    """The ops whose own rule changed, if each was checked and does all that it did, in the same way."""
    own = [op for op in report.ops if op.why in OWN_RULE_CHANGES.values()]
    harmed = {change.op for change in report.rule_changes if change.change != "gained"}
    harmed |= {finding.op for finding in report.findings if finding.change == "new" and finding.kind != "missing"}
    if any(op.op in harmed or vanished_rules(op) for op in own):
        return []
    return [op.op for op in own if op.not_checked is None and op.base and op.base.correct_rules]
