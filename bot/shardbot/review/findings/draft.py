"""Builds the report of `validate` and of `diff` from what has been found. It runs nothing."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from shardbot.options import Options
from shardbot.reports.verdict import decide
from shardbot.review.findings.change_evidence import ChangeEvidence
from shardbot.review.findings.faults import Faults
from shardbot.review.findings.rows import missing_rules, refusals, row, without_the_wrong
from shardbot.review.findings.rule_changes import rule_changes
from shardbot.review.planning.subjects import Subjects
from shardbot.review.planning.target import Target
from shardbot.review.running.results import SubjectResults
from shardbot.runner.server import TaskFailed
from shardbot_validator.protocol.names import packet
from shardbot_validator.protocol.report import Effort, Report, Run, UndecidedKind
from shardbot_validator.protocol.report.findings import Finding, OpResult, RuleChange
from shardbot_validator.protocol.subjects import is_op


def _about_stand_ins(ops: list[OpResult]) -> list[str]:
    names = sorted(packet(op.op) if is_op(op.op) else op.op for op in ops if op.stood_in)
    return [f"Plain kernels on the CPU stood in for CUDA's in {', '.join(names)}."] if names else []


@dataclass
class Draft:
    """A report as it grows."""

    run: Run
    options: Options
    undecided_because: str | None = None
    undecided_kind: UndecidedKind | None = None
    notes: list[str] = field(default_factory=list)
    ops: list[OpResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    rule_changes: list[RuleChange] = field(default_factory=list)
    effort: Effort = field(default_factory=Effort)
    edited: set[str] = field(default_factory=set)
    """The ops whose rules the change sets out to edit."""
    _started: float = field(default_factory=time.monotonic)

    def _add(self, target: Target, own: SubjectResults, faults: list[Finding], *, has_rule: bool) -> None:
        name, origin, is_diff = target.subject.name, target.subject.origin, self.run.command == "diff"
        own = without_the_wrong(own, faults)
        if name in self.edited:
            faults = [replace(f, still_wrong=(f.kind, f.change) == ("incorrect", "existing")) for f in faults]
        findings = [
            *faults,
            *refusals(name, origin, own, is_diff=is_diff, has_rule=has_rule),
            *missing_rules(name, origin, own, is_diff=is_diff),
        ]
        findings = list({(found.kind, found.rule, found.change): found for found in findings}.values())
        self.ops.append(row(target, own, findings, is_diff=is_diff, has_rule=has_rule))
        self.findings += findings
        self.run = replace(self.run, op_seconds=self.run.op_seconds | {name: round(own.seconds, 2)})
        cases, planned = self.effort.cases + len(own.head.results), self.effort.planned_cases + own.planned
        self.effort = replace(
            self.effort, cases=cases, decisions=self.effort.decisions + own.settled, planned_cases=planned
        )

    def add_subjects(
        self,
        targets: list[Target],
        results: Mapping[str, SubjectResults],
        faults: Faults,
        subjects: Subjects,
        evidence: ChangeEvidence | None = None,
    ) -> None:
        """Those that have results. No rule change blocks without `evidence`."""
        evidence, losses_block = evidence or ChangeEvidence(), self.options.losses_block
        unanswered = (evidence.unanswered if losses_block else {}) | faults.unanswered
        for target in targets:
            if not (own := results.get(name := target.subject.name)):
                continue
            if why := subjects.unused.get(name):
                self.notes.append(f"DTensor never uses the loaded rule of {name}: {why}.")
                self.undecided_because = self.undecided_because or self.notes[-1].rstrip(".")
            own = replace(own, why_incomplete=own.why_incomplete or unanswered.get(name))
            self._add(target, own, [f for f in faults.findings if f.op == name], has_rule=name in subjects.registered)
            self.rule_changes += [evidence.added_to(c, losses_block=losses_block) for c in rule_changes(name, own)]

    def add_names_without_cases(self, names: Iterable[str]) -> None:
        self.ops += [
            OpResult(op=name, not_checked="its samples make no aten call to check", required_by=name) for name in names
        ]

    def report(self) -> Report:
        """Without its verdict."""
        return Report(
            verdict="undecided",
            undecided_because=self.undecided_because,
            undecided_kind=self.undecided_kind,
            run=replace(self.run, seconds=round(time.monotonic() - self._started, 1)),
            ops=sorted(self.ops, key=lambda op: op.op),
            findings=sorted(self.findings, key=lambda found: found.op),
            rule_changes=sorted(self.rule_changes, key=lambda change: change.op),
            effort=self.effort,
            notes=list(dict.fromkeys([*self.notes, *_about_stand_ins(self.ops)])),
        )

    def ended_by(self, failure: TaskFailed) -> Report:
        return replace(self.report(), undecided_because=str(failure), undecided_kind=failure.undecided_kind)

    def decided(self, report: Report) -> Report:
        return decide(replace(report, run=self.report().run), xfails_block=self.options.xfails_block)
