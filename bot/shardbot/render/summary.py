"""What every view of a report shares: findings grouped by cause, the table's rows, and short phrases."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from shardbot.render.text import plural
from shardbot_validator.report import Report, Run
from shardbot_validator.report.rules import Finding, OpResult, SourceLine

Section = Literal["incorrect", "edge", "refuses", "unconfirmed", "fixed", "missing", "existing"]
TITLES: dict[Section, str] = {
    "incorrect": "Incorrect rules",
    "edge": "Wrong only on edge values",
    "refuses": "Refused",
    "unconfirmed": "Flagged in simulation, not confirmed on real ranks",
    "fixed": "Fixed",
    "missing": "Possibly missing rules",
    "existing": "Already so at the base",
}
COLUMNS = ("correct", "incorrect", "missing")


@dataclass(frozen=True)
class Cause:
    """The findings that share an id and a section, the one with the smallest example first."""

    findings: list[Finding]

    @property
    def first(self) -> Finding:
        return self.findings[0]

    @property
    def other_ops(self) -> list[str]:
        return sorted({finding.op for finding in self.findings} - {self.first.op})

    @property
    def other_rules(self) -> list[str]:
        return sorted({finding.rule for finding in self.findings} - {self.first.rule})

    @property
    def source(self) -> SourceLine | None:
        return next((finding.source for finding in self.findings if finding.source), None)


def section_of(finding: Finding) -> Section:
    if finding.blocking:
        return "incorrect"
    if finding.change == "existing" or finding.change == "fixed":
        return finding.change
    return "edge" if finding.kind == "incorrect" and finding.needs else finding.kind


def causes_by_section(findings: Iterable[Finding]) -> dict[Section, list[Cause]]:
    """Every section, most urgent first."""
    grouped: dict[tuple[Section, str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=_best_witness_first):
        grouped[section_of(finding), finding.kind, finding.id].append(finding)
    sections: dict[Section, list[Cause]] = {section: [] for section in get_args(Section)}
    for (section, _, _), members in grouped.items():
        sections[section].append(Cause(members))
    for causes in sections.values():
        causes.sort(key=lambda cause: (not cause.first.blocking, cause.first.kind, cause.first.op, cause.first.rule))
    return sections


def _best_witness_first(finding: Finding) -> tuple[object, ...]:
    size = finding.example.size if finding.example else float("inf")
    return not finding.blocking, finding.repro is None, size, len(finding.op), finding.op, finding.rule


def count_rules(findings: Iterable[Finding]) -> int:
    return len({(finding.op, finding.rule) for finding in findings})


def failing_ops(report: Report) -> set[str]:
    return {f.op for f in report.findings if f.blocking or (f.kind == "incorrect" and f.change is None)}


def changed_ops(report: Report) -> set[str]:
    """The ops for which the PR changes a finding, a count or a cell."""
    recounted = {op.op for op in report.ops if op.base and any(getattr(op, c) != getattr(op.base, c) for c in COLUMNS)}
    redrawn = {op.op for op in report.ops if any(cell.base_status not in (None, cell.status) for cell in op.grid)}
    added = {op.op for op in report.ops if report.run.command == "diff" and not op.base and op.not_checked is None}
    return recounted | redrawn | added | {f.op for f in report.findings if f.change in ("new", "fixed")}


def unchecked_by_reason(report: Report) -> dict[str, list[str]]:
    """The ops that were not checked. Ops that were asked for, or whose rule changed, come first."""
    ops: dict[str, list[str]] = defaultdict(list)
    for op in sorted(report.ops, key=lambda op: op.required_by is None):
        if op.not_checked is not None:
            ops[op.not_checked].append(op.op)
    return dict(ops)


def count_with_change(op: OpResult, column: str) -> str:
    """`9 (+9)`, or just `9` where the base has as many."""
    count = getattr(op, column)
    change = count - getattr(op.base, column) if op.base else 0
    return f"{count} ({change:+})".replace("-", "−") if change else str(count)


def short_name(op: str) -> str:
    return op.removeprefix("aten.").removesuffix(".default")


def arrow(rule: str) -> str:
    return rule.replace("->", "→")


def place(source: SourceLine) -> str:
    return f"{source.path}:{source.line}"


def revision(name: str) -> str:
    return name[:7] if re.fullmatch("[0-9a-f]{40,64}", name) else name


def duration(seconds: float) -> str:
    if not 0 <= seconds < 1e9:  # A report is untrusted, and JSON readers accept NaN.
        return "unknown time"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def run_facts(run: Run) -> list[str]:
    """How the run was made, for a footer."""
    profile = "" if run.profile == "default" else f"{run.profile} profile"
    facts = [run.torch and f"torch {run.torch}", run.device, profile, f"seed {run.seed}", duration(run.seconds)]
    return [fact for fact in facts if fact]


FILTERS: dict[str, Callable[..., Any]] = {
    "arrow": arrow,
    "count": count_with_change,
    "place": place,
    "plural": plural,
    "revision": revision,
    "run_facts": run_facts,
    "short": short_name,
}
"""For the templates."""
