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
    covers: tuple[Fault, ...]
    """Those that had the waived ID when the maintainer named it."""
    request_id: str = ""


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
    fault = Fault.of(blocker)
    return next((waiver for waiver in waivers if fault in waiver.covers), None)


def after_waivers(report: Report, waivers: Sequence[Waiver], *, xfails_block: bool) -> Report:
    """The report with what is waived no longer blocking, and its verdict decided again."""
    waived = {fault for waiver in waivers for fault in waiver.covers}
    if waived.isdisjoint(map(Fault.of, blockers(report))):
        return report
    findings = [replace(it, blocking=False) if Fault.of(it) in waived else it for it in report.findings]
    changes = [replace(it, blocking=False) if Fault.of(it) in waived else it for it in report.rule_changes]
    decided = decide(replace(report, findings=findings, rule_changes=changes), xfails_block=xfails_block)
    return replace(decided, undecided_because=decided.undecided_because or report.undecided_because)
