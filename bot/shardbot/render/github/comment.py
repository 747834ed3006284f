"""The PR comment, in GitHub's Markdown. Only what the PR changes is unfolded."""

import functools
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from shardbot.render.github.xfails import xfail_markdown
from shardbot.render.wording import changes, coverage, summary, text
from shardbot.render.wording.advice import advice
from shardbot.render.wording.context import NO_CONTEXT, CommentContext
from shardbot.render.wording.example import contrast, decision_of, picture_of
from shardbot.render.wording.headline import besides, icon, kept_rules, long_reason, needs_xfail_edits, sentence
from shardbot.render.wording.quoting import MARKDOWN, PLAIN
from shardbot.render.wording.regression_tests import file_of_tests, to_be_tested
from shardbot.render.wording.rules import correct_rules
from shardbot.reports.verdict import for_its_own_ops
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.subjects import is_op

MARKER = "<!-- shardbot -->"
MAX_CHARACTERS = 60_000  # GitHub refuses more than 65,536.
MAX_OPEN_LINES = 30
_MAX_OPEN_LINES_OF_A_REPLY = 100
_XFAIL_CHARACTERS = 20_000
_LINE_CHARACTERS = 200
_ALIGNED_CHARACTERS = 44


@dataclass(frozen=True, kw_only=True)
class _Room:
    """How much of each part is shown."""

    examples: int = 1
    unfolds_special_cases: bool = True
    programs_as_blocks: bool = True
    """Otherwise a program's lines share one cell of its table."""
    causes: int = 4
    rule_lines: int = 18
    rows: int = 8
    unfolds_xfails: bool = True
    folded: int = 60
    """Items of a folded list of what is new. Lists of what the change leaves alone get a fifth as many."""
    repro_characters: int = 8000
    losses: int = 2
    """Repros of lost rules and new raises."""
    value_characters: int = 160


_TIGHT = _Room(rows=0, unfolds_xfails=False, unfolds_special_cases=False)
# The counts say least, so the table is the first to be folded, and a blocking counterexample the last.
_LAYOUTS = (
    _Room(examples=5, causes=10, rule_lines=40, rows=30),
    _Room(examples=2),
    _Room(),
    _Room(rows=0),
    _Room(unfolds_xfails=False),
    _Room(rows=0, unfolds_xfails=False),
    *(replace(_TIGHT, causes=3, rule_lines=lines) for lines in (18, 15, 12, 10, 8)),
    *(replace(_TIGHT, causes=1, rule_lines=lines) for lines in (10, 8, 6, 3)),
    *(replace(_TIGHT, causes=1, rule_lines=lines, programs_as_blocks=False) for lines in (8, 3)),
    replace(_TIGHT, causes=1, rule_lines=3, examples=0),
)
_CUTS: tuple[dict[str, Any], ...] = (
    {},
    {"folded": 20},
    {"folded": 5, "causes": 3, "value_characters": 80},
    {"folded": 1, "causes": 1, "value_characters": 40, "rule_lines": 3, "rows": 0, "repro_characters": 0},
)


def headline(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    """The verdict as plain text, for a check run's title."""
    return sentence(report, context, PLAIN)


def render_comment(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    """The report comment. It starts with `MARKER`."""
    return f"{MARKER}\n{_render(report, context, gating=True)}"


def render_reply(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    """The answer to a command that named ops: it shows every op, and says nothing of the PR as a whole."""
    own = for_its_own_ops(report) if report.undecided_kind == "not covered" else report
    return _render(own, context, gating=False)


def open_lines(comment: str) -> int:
    """How many lines are outside folds, with one for each fold."""
    return len(re.sub(r"(?ms)^<details>.*?^</details>$", "fold", comment).splitlines())


def _render(report: Report, context: CommentContext, *, gating: bool) -> str:
    every_op = not gating or report.run.command == "validate"
    report = context.after_waivers(report)
    values = _values(report, every_op=every_op) | {
        "context": context,
        "gating": gating,
        "advice": advice(report, context, MARKDOWN, in_a_comment=True) if gating else "",
        "sentence": sentence(report, context, MARKDOWN),
        "icon": icon(report, context),
        "waivers": list(dict.fromkeys(filter(None, map(context.waiver_for, report.rule_changes)))),
    }

    def written(room: _Room) -> str:
        return _template().render(values, room=room).strip() + "\n"

    most = _MAX_OPEN_LINES_OF_A_REPLY if every_op else MAX_OPEN_LINES
    layout = next((room for room in _LAYOUTS if open_lines(f"{MARKER}\n{written(room)}") <= most), _LAYOUTS[-1])
    for cut in _CUTS:
        comment = written(replace(layout, **cut))
        if len(comment) < MAX_CHARACTERS - len(MARKER):
            break
    return comment


def _values(report: Report, *, every_op: bool) -> dict[str, Any]:
    failing = summary.failing_ops(report)
    rows = [row for row in summary.rows_of(report) if row.counts]
    rows.sort(key=lambda row: (row.op.op not in failing, not row.is_recounted))
    details = report.xfail_details
    return {
        "report": report,
        "is_pr": summary.is_pr(report.run),
        "besides": besides(report, MARKDOWN),
        "kept_rules": kept_rules(report, MARKDOWN),
        "reason": long_reason(report),
        "sections": summary.sections_of(report),
        "blocks": changes.blocks_of(report),
        "lacking_backwards": changes.lacking_backwards(report, MARKDOWN),
        "losses": summary.losses_with_a_repro(report),
        "failing": failing,
        "lists_rules": summary.lists_rules(report),
        "rows": [row for row in rows if every_op or (is_op(row.op.op) and (row.is_recounted or row.op.op in failing))],
        "correct_rules": _correct_rules(report) if every_op else [],
        "xfails": xfail_markdown(report, _XFAIL_CHARACTERS).strip(),
        "xfails_are_news": bool(needs_xfail_edits(report) or details.edits or details.entries or details.warnings),
        "checked": coverage.checked(report, MARKDOWN),
        "uncovered": coverage.uncovered(report, MARKDOWN),
        "unreached": coverage.unreached(report, MARKDOWN),
        "not_checked": coverage.not_checked(report, MARKDOWN),
        "unchecked": list(coverage.unchecked_by_reason(report).items()),
        "reasons": _reasons_chosen(report),
    }


def _reasons_chosen(report: Report) -> list[tuple[str, list[str]]]:
    ops = defaultdict(list)
    for op in report.ops:
        if op.why:
            ops[op.why].append(op.op)
    return list(ops.items())


def _correct_rules(report: Report) -> list[str]:
    """The lines of a listing, in which ops with the same rules stand together."""
    ops = defaultdict(list)
    for op in report.ops:
        if own_rules := correct_rules(op):
            ops[tuple(own_rules)].append(op.op)
    lines = (line for rules, own in ops.items() for line in (PLAIN.ops(own, 4), *(f"  {rule}" for rule in rules)))
    return [text.printable(line[:_LINE_CHARACTERS].replace("\n", " ")) for line in lines]


def _as_diff(blocks: list[changes.Block], most_ops: int) -> str:
    lines = []
    for block in blocks:
        effects = {line.exactly for line in block.lines}
        shared = effects.pop() if len(effects) == 1 and block.lines[2:] and not block.left_out else ""
        aside = f"and {text.plural(block.left_out, 'more change')}" if block.left_out else shared and f"each {shared}"
        name = PLAIN.ops(block.ops, most_ops)
        lines.append(f"  {name}   ({text.one_line(aside, _LINE_CHARACTERS)})" if aside else f"  {name}")
        rules = [text.one_line(line.rule, _LINE_CHARACTERS) for line in block.lines]
        width = min(max(map(len, rules)), _ALIGNED_CHARACTERS)
        for line, rule in zip(block.lines, rules, strict=True):
            remark = text.one_line(line.condition if shared else line.remark, _LINE_CHARACTERS)
            lines.append(f"{changes.SIGNS[line.kind]}   {rule:{width}}   {remark}".rstrip())
    return text.fenced("\n".join(lines), "diff")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "inline": text.inline,
        "code": text.code,
        "code_cell": text.code_cell,
        "statement_cell": lambda line: (
            "&emsp;" * min((len(line) - len(line.lstrip())) // 4, 8) + text.code_cell(line, 200)
        ),
        "fenced": text.fenced,
        "some": MARKDOWN.some,
        "ops": MARKDOWN.ops,
        "stop": lambda phrase: re.sub(r"(?<![.!?…])$", ".", phrase),
        "picture": picture_of,
        "contrast": contrast,
        "decision": lambda finding: decision_of(finding, MARKDOWN),
        "elements": summary.elements_of,
        "tests": lambda causes: file_of_tests(findings) if (findings := to_be_tested(causes)) else "",
        "within": changes.within,
        "as_diff": _as_diff,
        "left_out": lambda report, most: list(coverage.left_out(report, MARKDOWN, most)),
        "findings": summary.findings_in,
        "count_rules": summary.count_rules,
    }
    environment.filters.update(summary.FILTERS | filters)
    return environment.get_template("comment.md.jinja", globals={"titles": summary.TITLES})
