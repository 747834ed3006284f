"""The report of `shardbot parity` in a terminal. A table of every module and parameter would bury the answer."""

from collections.abc import Iterator

from shardbot.render.wording import coverage, summary
from shardbot.render.wording.quoting import PLAIN
from shardbot_validator.protocol.report import Report

_MAX_LISTED = 8


def parity_lines(report: Report) -> Iterator[tuple[str, str, int]]:
    """Each with its style and indent."""
    if report.findings:
        yield "Departs from one rank", "bold red", 0
        for finding in report.findings:
            yield f"{finding.op}: {finding.rule}", "red", 2
            yield finding.detail, "", 4
            if finding.source:
                yield f"at {summary.place(finding.source)}", "dim", 4
        yield "", "", 0
    if unchecked := coverage.unchecked_by_reason(report):
        yield "Not checked", "bold yellow", 0
        yield from ((f"{PLAIN.some(names, _MAX_LISTED)}: {why}", "", 2) for why, names in unchecked.items())
        yield "", "", 0
    yield from ((note, "dim", 0) for note in [*report.notes, ", ".join(summary.run_facts(report.run))])
