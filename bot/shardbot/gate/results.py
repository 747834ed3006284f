"""Several reviews may speak about one pair of commits: reruns, commands, and reviews that were cut short.

This makes one report of them, such that a confirmed fault is never lost to a review that did not look for it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from shardbot.gate.commands import Validate
from shardbot.gate.waivers import Fault, blockers
from shardbot.reports.verdict import for_its_own_ops
from shardbot_validator.protocol.report import Report, Verdict

STILL_RUNNING = "The review has not ended yet"


@dataclass(frozen=True, kw_only=True)
class Result:
    """What one review has said so far."""

    id: str = ""
    command: Validate
    report: Report | None = None
    """While it runs, what it has confirmed."""
    running: bool = False
    url: str | None = None

    @property
    def is_complete(self) -> bool:
        return not self.running and self.report is not None and self.report.undecided_because is None

    @property
    def fails(self) -> bool:
        return self.report is not None and self.report.verdict == "fail"


def incomplete(report: Report, because: str) -> Report:
    """What blocks still does. The reason stays with it, so that waiving those faults does not make it a pass."""
    verdict: Verdict = "fail" if report.verdict == "fail" else "undecided"
    return replace(report, verdict=verdict, undecided_because=because, undecided_kind=None)


def keeping(confirmed: Report | None, report: Report) -> Report:
    """A review's `report`, which unless it is complete also has what the review `confirmed` on its way."""
    if confirmed is None or report.undecided_because is None:
        return report
    if not (report.ops or report.findings):
        return incomplete(confirmed, report.undecided_because)
    return _with_blockers_of(confirmed, report)


def _with_blockers_of(other: Report, report: Report, *, except_in: Collection[str] = ()) -> Report:
    """`report`, and also what blocks in `other` outside the ops `except_in`."""
    known = {Fault.of(blocker) for blocker in blockers(report)}
    wanted = {Fault.of(blocker) for blocker in blockers(other) if blocker.op not in except_in} - known
    if not wanted:
        return report
    ops = {fault.op for fault in wanted}
    rows = {row.op: row for row in report.ops} | {row.op: row for row in other.ops if row.op in ops}
    return replace(
        report,
        verdict="fail",
        ops=list(rows.values()),
        findings=[*report.findings, *(it for it in other.findings if it.blocking and Fault.of(it) in wanted)],
        rule_changes=[
            *(it for it in report.rule_changes if Fault.of(it) not in wanted),
            *(it for it in other.rule_changes if it.blocking and Fault.of(it) in wanted),
        ],
    )


def combine(results: Sequence[Result], rechecks: Collection[Validate]) -> Result | None:
    """What the check rests on, given the results at one pair of commits, oldest first.

    That is the latest full review that could tell. Any review can add a block. Only a later full review that checked
    the same op can take one away, and only one that a full review added.
    """
    full = [result for result in results if result.command.is_full and result.report]
    candidates = (
        [result for result in full if result.is_complete]
        or [result for result in full if result.fails]
        or full
        or [result for result in results if result.fails]
    )
    if not candidates:
        return None
    chosen = candidates[-1]
    assert chosen.report
    report = chosen.report
    checked_later = {row.op for row in report.ops if row.not_checked is None} if chosen.is_complete else set()
    for result in results:
        if result is chosen:
            checked_later = set()
        elif result.report:
            report = _with_blockers_of(result.report, report, except_in=checked_later if result.command.is_full else ())
    if not report.undecided_because and (gap := _gap(chosen, results, rechecks)):
        report = incomplete(report, gap)
    return replace(chosen, report=report)


def _gap(chosen: Result, results: Sequence[Result], rechecks: Collection[Validate]) -> str | None:
    """Why the results do not cover all that they should."""
    if not chosen.command.is_full:
        return "Only some ops were checked"
    for command in rechecks:
        same = [result for result in results if result.command == command]
        if not any(map(_checked_its_ops, same)):
            cause = same[-1].report.undecided_because if same and same[-1].report else "It has no result"
            return f"'{command}' found a fault in this PR before, and was not repeated to its end. {cause}"
    return None


def _checked_its_ops(result: Result) -> bool:
    """Unlike a full review, a recheck need not execute the changes: the fix may have taken them out of its ops."""
    if result.is_complete or result.running or result.report is None:
        return result.is_complete
    return for_its_own_ops(result.report).verdict == "pass"
