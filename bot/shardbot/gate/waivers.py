"""What blocks a PR, and what a maintainer's waiver takes out of that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardbot.reports.verdict import decide
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import Finding, RuleChange

Blocker = Finding | RuleChange


class Fault(NamedTuple):
    """What a blocker is about. Unlike its ID, which groups by cause, this names one rule of one op."""

    op: str
    rule: str
    kind: str = "incorrect"
    """Or `lost` or `raises`: accepting that a rule is gone is not accepting that it is wrong."""

    @classmethod
    def of(cls, blocker: Blocker) -> "Fault":
        return cls(blocker.op, blocker.rule, blocker.kind if isinstance(blocker, Finding) else blocker.change)


@dataclass(frozen=True, kw_only=True)
class Waiver:
    by: str
    reason: str
    finding: str = ""
    """The ID that the maintainer named."""
    covers: tuple[Fault, ...]
    """Those that had that ID then."""
    request_id: str = ""

    def faults_that_excuse(self, blocker: Blocker) -> list[Fault]:
        """A review is a sample, and the next may show the same fault of the same op with other placements."""
        met, is_named = Fault.of(blocker), blocker.id.lower() == self.finding
        return [it for it in self.covers if it == met or (is_named and (it.op, it.kind) == (met.op, met.kind))]


class Shown(NamedTuple):
    """A fault that maintainers have been shown, and so may waive."""

    id: str
    fault: Fault
    since: float
    """By GitHub's clock, which also dates their comments."""


def blockers(report: Report) -> list[Blocker]:
    everything: list[Blocker] = [*report.findings, *report.rule_changes]
    return [blocker for blocker in everything if blocker.blocking]


def waiver_for(blocker: Blocker, waivers: Iterable[Waiver]) -> Waiver | None:
    return next((waiver for waiver in waivers if waiver.faults_that_excuse(blocker)), None)


def still_needed(waivers: Iterable[Waiver], left: Sequence[Blocker]) -> tuple[Waiver, ...]:
    """Each waiver without the faults that are gone, given all that blocks now."""
    kept = []
    for waiver in waivers:
        if covers := tuple(dict.fromkeys(fault for blocker in left for fault in waiver.faults_that_excuse(blocker))):
            kept.append(replace(waiver, covers=covers))
    return tuple(kept)


def with_finding(waiver: Waiver, shown: Iterable[Shown]) -> Waiver:
    """For a waiver that was stored without its ID: that is the one under which its faults are shown."""
    return replace(
        waiver, finding=waiver.finding or next((it.id.lower() for it in shown if it.fault in waiver.covers), "")
    )


def after_waivers(report: Report, waivers: Sequence[Waiver], *, xfails_block: bool) -> Report:
    """The report with what is waived no longer blocking, and its verdict decided again."""
    if not any(waiver_for(blocker, waivers) for blocker in blockers(report)):
        return report
    findings = [replace(it, blocking=False) if waiver_for(it, waivers) else it for it in report.findings]
    changes = [replace(it, blocking=False) if waiver_for(it, waivers) else it for it in report.rule_changes]
    decided = decide(replace(report, findings=findings, rule_changes=changes), xfails_block=xfails_block)
    return replace(decided, undecided_because=decided.undecided_because or report.undecided_because)
