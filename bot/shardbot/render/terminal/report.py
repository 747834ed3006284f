"""The report in a terminal. Strings of the report only ever go into `Text`, which reads no markup."""

from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardbot.render.terminal.parity import parity_lines
from shardbot.render.terminal.xfails import xfail_renderables
from shardbot.render.wording import changes, coverage, summary
from shardbot.render.wording.advice import advice
from shardbot.render.wording.context import NO_CONTEXT
from shardbot.render.wording.example import Picture, contrast, decision_of, picture_of
from shardbot.render.wording.headline import besides, kept_rules, long_reason, sentence
from shardbot.render.wording.quoting import PLAIN
from shardbot.render.wording.rules import correct_rules
from shardbot.render.wording.text import one_line, plural, printable
from shardbot_validator.protocol.report import Report

_STYLES = {"incorrect": "red", "fixed": "green", "existing": "dim", "missing": "cyan"}
_SIGN_STYLES = {"+": "green", "-": "red", "!": "yellow"}
_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "undecided": "bold yellow"}
_MAX_LISTED = 8
_MAX_ROWS = 40


def print_report(report: Report, console: Console, *, repros: int = 0, incorrect_only: bool = False) -> None:
    """Print the report, with the verdict last. `repros` is the number of scripts for each op, or -1 for all."""
    if report.run.command == "parity":
        lines = [*(_line(*line) for line in parity_lines(report)), *_conclusion(report)]
        console.print(*lines, sep="\n", soft_wrap=True)
        return
    # Soft wrapping leaves long lines whole, so that paths and scripts can be copied.
    for line in (*_correct_rules(report), *_findings(report, incorrect_only), *_repros(report, repros)):
        console.print(line, soft_wrap=True)
    if report.ops:
        table = _table(report, incorrect_only)
        needed = console.measure(table, options=console.options.update_width(1000)).maximum
        table.width = needed  # Wider than the terminal if need be: a cut op name is no use.
        console.print(table, crop=False)
        console.print(_line("Correct counts cases; Incorrect and Missing count rules.", "dim"), "", sep="\n")
    for renderable in xfail_renderables(report):
        console.print(renderable)
    for line in (*_not_checked(report), *_verdict(report)):
        console.print(line, soft_wrap=True)


def _line(text: str, style: str = "", indent: int = 0) -> Text:
    return Text(" " * indent + one_line(text, 2000), style=style)


def _correct_rules(report: Report) -> Iterator[Text]:
    ops = [op for op in report.ops if op.correct_rules and report.run.command == "validate"]
    if ops:
        yield _line("Correct rules", "bold green")
        for op in ops:
            yield _line(op.op, "green", 2)
            yield from (_line(rule, indent=4) for rule in correct_rules(op))
        yield Text()


def _rule_changes(report: Report) -> Iterator[Text]:
    if blocks := changes.blocks_of(report):
        yield _line("What this PR changes" if summary.is_pr(report.run) else "What changed", "bold")
        for block in blocks:
            yield _line(PLAIN.ops(block.ops, _MAX_LISTED), indent=2)
            for line in block.lines:
                sign, remark = changes.SIGNS[line.kind], line.remark + (" (blocks)" if line.blocking else "")
                yield _line(f"{sign} {line.rule}", _SIGN_STYLES[sign], 4) + (_line(remark, "dim", 3) if remark else "")
        if lacking := changes.lacking_backwards(report, PLAIN, _MAX_LISTED):
            yield _line(lacking, "yellow", 2)
        yield Text()


def _findings(report: Report, incorrect_only: bool) -> Iterator[Text]:
    # The most urgent section goes last, next to the prompt.
    for section, causes in reversed(summary.sections_of(report).items()):
        if section == "excused":
            yield from _rule_changes(report)
        if causes := [cause for cause in causes if not (incorrect_only and cause.first.kind == "missing")]:
            style = _STYLES.get(section, "yellow")
            yield _line(f"{summary.TITLES[section]} ({summary.size_of(causes)})", f"bold {style}")
            for cause in causes:
                yield from _cause(cause, style, with_example=section in ("incorrect", "excused", "unfixed"))
            yield Text()


def _cause(cause: summary.Cause, style: str, *, with_example: bool) -> Iterator[Text]:
    finding = cause.first
    kind = finding.kind if finding.change in ("existing", "fixed") else ""
    if finding.kind == "missing":
        remarks = "; ".join(filter(None, [kind, finding.condition]))
        yield _line(finding.op, style, 2) + (_line(f"({remarks})", indent=1) if remarks else "")
        yield from (_line(rule, indent=4) for rule in cause.rules)
        return
    remarks = "; ".join(filter(None, [kind, finding.detail, summary.caveat(finding)]))
    joint, placements = summary.stated(finding)
    yield _line(f"{finding.op}{joint}{placements}", style, 2) + (_line(f"({remarks})", indent=1) if remarks else "")
    if with_example and (picture := picture_of(finding)):
        yield from _example(picture)
    if with_example and (decision := decision_of(finding, PLAIN)):
        yield _line(decision, indent=4)
    if (rules := cause.placements) != [placements]:
        more = f"; and {len(rules) - _MAX_LISTED} more" if rules[_MAX_LISTED:] else ""
        yield _line(f"{cause.noun}s with this cause: {'; '.join(rules[:_MAX_LISTED])}{more}", indent=4)
    if cause.ops[1:]:
        yield _line(f"also in {PLAIN.some(cause.ops[1:], _MAX_LISTED)}", indent=4)
    if cause.source:
        yield _line(f"at {summary.place(cause.source)}", "dim", 4)


def _example(picture: Picture) -> Iterator[Text]:
    example = picture.example

    def by_rank(pieces: list[str], placement: str) -> Iterator[Text]:
        if pieces and not (placement in ("R", "plain") and len(set(pieces)) == 1):
            yield _line(f"the ranks hold {' | '.join(pieces)}", "dim", 8)

    *earlier, last = picture.statements
    for statement in [*earlier, f"{last}  # on {picture.mesh}" if earlier else f"{last} on {picture.mesh}"]:
        yield _line(statement, indent=4 + min(len(statement) - len(statement.lstrip()), 40))
    for operand in example.inputs:
        dtype = "" if operand.dtype == "float32" else f", {operand.dtype},"
        yield _line(f"{operand.name} = {operand.value}{dtype} as {operand.placement}", indent=6)
        yield from by_rank(operand.pieces, operand.placement)
    actual, expected = contrast(example, 900)
    placed = f" as {picture.result_placement}" if picture.result_placement else ""
    yield _line(f"expected {expected}", indent=6)
    yield Text("      got      ") + _line(f"{actual}{placed}")
    yield from by_rank(example.actual_pieces, picture.result_placement)


def _repros(report: Report, per_op: int) -> Iterator[Text]:
    printed: Counter[str] = Counter()
    for causes in summary.sections_of(report).values():
        for finding in summary.findings_in(causes):
            if finding.repro and printed[finding.op] != per_op:
                printed[finding.op] += 1
                yield _line(f"# Repro of {finding.op}: {finding.rule}", "bold")
                yield Text(printable(finding.repro))
    for change in report.rule_changes:
        if change.repro and printed[change.op] != per_op:
            printed[change.op] += 1
            yield _line(f"# Repro of {change.op}: {change.rule} ({change.change})", "bold")
            yield Text(printable(change.repro))


def _table(report: Report, incorrect_only: bool) -> Table:
    """With the columns of PyTorch's own validator, in which `correct` counts cases."""
    rows, failing = summary.rows_of(report, cases=True), summary.failing_ops(report)
    counted = [column for column in summary.COLUMNS if not (incorrect_only and column == "missing")]
    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=True)
    table.add_column("Op", "Total", no_wrap=True)
    for column in summary.COLUMNS:
        total = str(sum(row.counts[column].now for row in rows if row.counts)) if column in counted else "-"
        table.add_column(column.title(), total, justify="right", no_wrap=True)
    table.add_column("Time", f"{sum(report.run.op_seconds.values()):.1f}s", justify="right", no_wrap=True)
    is_wide = report.run.command == "diff" and len(rows) > _MAX_ROWS
    shown = [row for row in rows if not is_wide or row.is_recounted or row.op.op in failing]
    for row in shown:
        op = row.op.op
        counts = (str(row.counts[c]) if row.counts and c in counted else "-" for c in summary.COLUMNS)
        style = "red" if op in failing else "" if row.counts else "dim"
        table.add_row(Text(one_line(op, 100)), *counts, f"{report.run.op_seconds.get(op, 0):.1f}s", style=style)
    if level := sum(bool(row.counts) for row in rows) - sum(bool(row.counts) for row in shown):
        table.add_row(f"{plural(level, 'op')} with the base's counts", style="dim")
    return table


def _not_checked(report: Report) -> Iterator[Text]:
    lines = [f"{PLAIN.some(ops, _MAX_LISTED)}: {why}" for why, ops in coverage.unchecked_by_reason(report).items()]
    if (left := report.effort.subjects_left) > 0:
        lines.append(f"{plural(left, 'op')} beyond the budget")
    if uncovered := coverage.uncovered(report, PLAIN, _MAX_LISTED):
        lines.append(f"not covered: {uncovered}")
    lines += coverage.left_out(report, PLAIN, _MAX_LISTED)
    if lines:
        yield _line("Not checked", "bold yellow")
        yield from (_line(line, indent=2) for line in lines)
        yield Text()


def _verdict(report: Report) -> Iterator[Text]:
    yield from (_line(note, "dim") for note in [*report.notes, ", ".join(summary.run_facts(report.run))])
    checked = coverage.checked(report, PLAIN)
    yield from map(_line, filter(None, [checked and f"Checked {checked}.", kept_rules(report, PLAIN)]))
    yield from _conclusion(report)
    yield from map(_line, filter(None, [advice(report, NO_CONTEXT, PLAIN), besides(report, PLAIN)]))


def _conclusion(report: Report) -> Iterator[Text]:
    yield _line(sentence(report, NO_CONTEXT, PLAIN), _VERDICT_STYLES[report.verdict])
    if reason := long_reason(report):
        yield _line(reason)
