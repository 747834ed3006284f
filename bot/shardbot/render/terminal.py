"""The report in a terminal. Strings of the report only ever go into `Text`, which reads no markup."""

from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardbot.render import summary
from shardbot.render.context import NO_CONTEXT
from shardbot.render.headline import sentence
from shardbot.render.text import one_line, plural, printable
from shardbot.render.xfails import xfail_renderables
from shardbot_validator.report import Report

_STYLES = {"incorrect": "red", "fixed": "green", "existing": "dim", "missing": "cyan"}
_VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "undecided": "bold yellow"}
_MAX_LISTED = 8


def print_report(report: Report, console: Console, *, repros: int = 0, incorrect_only: bool = False) -> None:
    """Print the report, with the verdict last. `repros` is the number of scripts for each op, or -1 for all."""
    # Soft wrapping leaves long lines whole, so that paths and scripts can be copied.
    for line in (*_findings(report, incorrect_only), *_repros(report, repros)):
        console.print(line, soft_wrap=True)
    if report.ops:
        table = _table(report, incorrect_only)
        needed = console.measure(table, options=console.options.update_width(1000)).maximum
        table.width = needed  # Wider than the terminal if need be: a cut op name is no use.
        console.print(table, "", crop=False, sep="")
    for renderable in xfail_renderables(report):
        console.print(renderable)
    for line in (*_not_checked(report), *_verdict(report)):
        console.print(line, soft_wrap=True)


def _line(text: str, style: str = "", indent: int = 0) -> Text:
    return Text(" " * indent + one_line(text, 2000), style=style)


def _listed(items: list[str], separator: str = ", ") -> str:
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return separator.join(items[:_MAX_LISTED]) + more


def _findings(report: Report, incorrect_only: bool) -> Iterator[Text]:
    shown = (finding for finding in report.findings if not (incorrect_only and finding.kind == "missing"))
    # The most urgent section goes last, next to the prompt.
    for section, causes in reversed(summary.causes_by_section(shown).items()):
        if causes:
            style = _STYLES.get(section, "yellow")
            yield _line(f"{summary.TITLES[section]} ({len(causes)})", f"bold {style}")
            for cause in causes:
                yield from _cause(cause, style, with_example=section in ("incorrect", "edge"))
            yield Text()


def _cause(cause: summary.Cause, style: str, *, with_example: bool) -> Iterator[Text]:
    finding = cause.first
    kind = finding.kind if finding.change in ("existing", "fixed") else ""
    needs = f"needs {finding.needs}" if finding.needs else ""
    remarks = "; ".join(filter(None, [kind, finding.detail, needs]))
    yield _line(f"{finding.op}: {finding.rule}", style, 2) + (_line(f"({remarks})", indent=1) if remarks else "")
    if cause.other_rules:
        yield _line(f"also {_listed(cause.other_rules, '; ')}", indent=4)
    if cause.other_ops:
        yield _line(f"also in {_listed(cause.other_ops)}", indent=4)
    if with_example and (example := finding.example):
        yield _line(f"{example.call} on {' x '.join(map(str, example.mesh))} ranks", indent=4)
        for operand in example.inputs:
            yield _line(f"{operand.name} = {operand.value} as {operand.placement}", indent=6)
        yield _line(f"expected {example.expected}, got {example.actual}", indent=6)
    if cause.source and finding.kind != "missing":
        yield _line(f"rule at {summary.place(cause.source)}", "dim", 4)


def _repros(report: Report, per_op: int) -> Iterator[Text]:
    printed: Counter[str] = Counter()
    for causes in summary.causes_by_section(report.findings).values():
        for finding in (finding for cause in causes for finding in cause.findings):
            if finding.repro and printed[finding.op] != per_op:
                printed[finding.op] += 1
                yield _line(f"# Repro of {finding.op}: {finding.rule}", "bold")
                yield Text(printable(finding.repro))


def _table(report: Report, incorrect_only: bool) -> Table:
    checked = [op for op in report.ops if op.not_checked is None]
    counted = [column for column in summary.COLUMNS if not (incorrect_only and column == "missing")]
    table = Table(box=box.SIMPLE, show_edge=False, pad_edge=False, show_footer=True)
    table.add_column("Op", "Total", no_wrap=True)
    for column in summary.COLUMNS:
        total = str(sum(getattr(op, column) for op in checked)) if column in counted else "-"
        table.add_column(column.title(), total, justify="right", no_wrap=True)
    table.add_column("Time", f"{sum(report.run.op_seconds.values()):.1f}s", justify="right", no_wrap=True)
    failing = summary.failing_ops(report)
    for op in report.ops:
        was_checked = op.not_checked is None
        counts = (summary.count_with_change(op, c) if was_checked and c in counted else "-" for c in summary.COLUMNS)
        style = "red" if op.op in failing else "" if was_checked else "dim"
        table.add_row(Text(one_line(op.op, 100)), *counts, f"{report.run.op_seconds.get(op.op, 0):.1f}s", style=style)
    return table


def _not_checked(report: Report) -> Iterator[Text]:
    lines = [f"{_listed(ops)}: {reason}" for reason, ops in summary.unchecked_by_reason(report).items()]
    if unreached := [summary.place(line) for line in report.unreached_lines]:
        lines.append(f"{plural(len(unreached), 'changed line')} that no case reached: {_listed(unreached)}")
    if files := report.uncovered_files:
        lines.append(f"{plural(len(files), 'changed file')} that the build cannot reflect: {_listed(files)}")
    if lines:
        yield _line("Not checked", "bold yellow")
        yield from (_line(line, indent=2) for line in lines)
        yield Text()


def _verdict(report: Report) -> Iterator[Text]:
    yield from (_line(note, "dim") for note in [*report.notes, ", ".join(summary.run_facts(report.run))])
    yield _line(sentence(report, NO_CONTEXT, quote=str), _VERDICT_STYLES[report.verdict])
    if report.undecided_because:
        yield _line(report.undecided_because)
