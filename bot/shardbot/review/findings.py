"""From what a subject's cases showed to its findings and its row. Nothing here runs a case."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from shardbot.digests import digest
from shardbot.review.checking import OnOneTree, Shown
from shardbot.review.faults import is_implied
from shardbot.review.schedule import Target
from shardbot.review.verdict import ALWAYS_RAISES
from shardbot_validator.report.rules import Cell, Counts, Finding, Kind, Novelty, OpResult, SourceLine, Status
from shardbot_validator.results import GUARD, SOME_RANKS, CaseResult, Witness

_WORST_FIRST: tuple[Status, ...] = ("incorrect", "missing", "correct", "communicates", "refuses")


@dataclass(frozen=True)
class Cause:
    """What one edit would fix. Findings that share it share an id, so that one bug is one entry."""

    name: str
    source: SourceLine | None


def finding(subject: str, cause: Cause, kind: Kind, rule: str, change: Novelty | None, detail: str = "") -> Finding:
    identity = digest(cause.name, kind, change, detail.partition(":")[0])[:6]
    return Finding(id=identity, op=subject, kind=kind, rule=rule, change=change, detail=detail, source=cause.source)


def fault(subject: str, cause: Cause, witness: Witness, change: Novelty | None, *, confirmed: bool) -> Finding:
    kind: Kind = "incorrect" if confirmed else "unconfirmed"
    return replace(
        finding(subject, cause, kind, witness.rule, change, witness.detail),
        id=digest(cause.name, kind, change, witness.cause, witness.needs, witness.excuse)[:6],
        needs=witness.needs,
        excuse=witness.excuse,
        rarity=witness.rarity,
        example=witness.example,
        repro=witness.repro,
    )


def _hangs(side: OnOneTree) -> dict[str, str]:
    return {result.rule: result.problem for result in side.results.values() if result.problem.startswith(SOME_RANKS)}


def _commonest_error(side: OnOneTree) -> str | None:
    errors = Counter(result.problem for result in side.results.values() if result.status in ("refuses", "crashes"))
    return errors.most_common(1)[0][0] if errors else None


def _always_raises(side: OnOneTree, *, has_rule: bool) -> bool:
    """Replicated inputs too, which any rule can take."""
    results = side.results.values()
    is_tried = any(set(result.inputs) == {"R"} for result in results)
    return has_rule and is_tried and all(result.status == "refuses" for result in results)


def refusals(name: str, cause: Cause, shown: Shown, *, is_diff: bool, has_rule: bool) -> Iterator[Finding]:
    if not is_diff:
        yield from (finding(name, cause, "refuses", rule, None, error) for rule, error in _hangs(shown.head).items())
        if _always_raises(shown.head, has_rule=has_rule):
            first = min(shown.head.results.values(), key=lambda result: (set(result.inputs) != {"R"}, result.size))
            yield finding(name, cause, "refuses", first.rule, None, f"{ALWAYS_RAISES}: {first.problem}")
        guards = {result.rule: result for result in shown.head.results.values() if result.problem.startswith(GUARD)}
        yield from (
            finding(name, replace(cause, source=r.frame), "refuses", rule, None, r.problem)
            for rule, r in guards.items()
        )
        return
    worked = {result.id for result in shown.base.results.values() if result.is_right}
    new = {r.rule: r for r in reversed(shown.head.results.values()) if r.status == "refuses" and r.id in worked}
    for rule, result in sorted(new.items()):
        yield finding(name, replace(cause, source=result.frame or cause.source), "refuses", rule, "new", result.problem)
    at_base = _hangs(shown.base)
    for rule, error in _hangs(shown.head).items():
        if rule not in new:
            yield finding(name, cause, "refuses", rule, "existing" if rule in at_base else "new", error)


def missing_rules(name: str, cause: Cause, shown: Shown, *, is_diff: bool) -> Iterator[Finding]:
    before, after = shown.base.missing, shown.head.missing
    for rule, condition in sorted((before | after).items()):
        change: Novelty = "existing" if rule in before and rule in after else "new" if rule in after else "fixed"
        yield replace(finding(name, cause, "missing", rule, change if is_diff else None), condition=condition or None)


def _why_not_checked(side: OnOneTree, shown: Shown) -> str | None:
    if any(result.compared for result in side.results.values()):
        return None
    if shown.lost:
        return shown.lost
    if error := _commonest_error(side):
        return f"DTensor refuses every case: {error}"
    return shown.why_empty or ("every case communicates" if side.results else "no cases")


def _why_lost(shown: Shown) -> str | None:
    """A call that crashes the base too is the base's doing."""
    crashed = [r for r in shown.head.results.values() if r.status == "crashes"]
    new = [r for r in crashed if getattr(shown.base.results.get(r.id), "status", None) != "crashes"]
    return shown.lost or (f"{len(new)} of its cases crashed the process" if new else None)


def is_placed(result: CaseResult) -> bool:
    return any("(" in placement for placement in result.inputs)


def _counts(side: OnOneTree, incorrect: Collection[str]) -> Counts:
    """`incorrect` holds the rules that real ranks confirmed."""
    correct = [result for result in side.results.values() if result.status == "correct" and is_placed(result)]
    wrong = (result for result in side.results.values() if result.status == "incorrect" and result.shows_a_rule)
    plainly_wrong = {result.rule for result in wrong if not (result.needs or result.excuse)}.intersection(incorrect)
    rules = sorted({result.rule for result in correct} - plainly_wrong)
    return Counts(correct=len(correct), incorrect=len(incorrect), missing=len(side.missing), correct_rules=rules)


def _cells(side: OnOneTree, incorrect: Collection[str]) -> dict[tuple[str, ...], tuple[Status, str]]:
    seen: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    missing = dict(rule.split(" -> ", 1) for rule in side.missing if " -> " in rule)
    for result in side.results.values():
        is_confirmed = result.rule in incorrect or is_implied(result.rule, incorrect)
        if result.status in _WORST_FIRST and (result.status != "incorrect" or is_confirmed):
            seen[tuple(result.inputs)].setdefault(result.status, result.outputs)
            if outputs := missing.get(", ".join(result.inputs)):
                seen[tuple(result.inputs)]["missing"] = outputs
    return {inputs: next((s, found[s]) for s in _WORST_FIRST if s in found) for inputs, found in sorted(seen.items())}


def _rules(findings: Iterable[Finding], *changes: Novelty | None) -> set[str]:
    return {found.rule for found in findings if found.kind == "incorrect" and found.change in changes}


def row(target: Target, shown: Shown, findings: list[Finding], *, is_diff: bool) -> OpResult:
    at_head, at_base = _rules(findings, None, "new", "existing"), _rules(findings, "existing", "fixed")
    before = _cells(shown.base, at_base)
    # Where it worked at base, or has a rule that always raises, refusing is a result.
    refusing_is_a_result = any(r.compared for r in shown.base.results.values()) or any(
        f.detail.startswith(ALWAYS_RAISES) for f in findings
    )
    is_result = refusing_is_a_result and any(result.status == "refuses" for result in shown.head.results.values())
    return OpResult(
        op=target.subject.name,
        **vars(_counts(shown.head, at_head)),
        not_checked=None if is_result else _why_not_checked(shown.head, shown),
        lost=_why_lost(shown),
        cases=len(shown.head.results),
        unconfirmed=sum(found.kind == "unconfirmed" for found in findings),
        base=_counts(shown.base, at_base) if is_diff else None,
        why=target.why,
        required_by=target.required_by,
        source=target.subject.source,
        grid=[
            Cell(inputs=list(inputs), outputs=outputs, status=status, base_status=before.get(inputs, (None,))[0])
            for inputs, (status, outputs) in _cells(shown.head, at_head).items()
        ],
    )
