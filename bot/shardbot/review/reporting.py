"""Assembles the report of `validate` and of `diff`, in one way."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from shardbot.options import Options
from shardbot.review.checking import Checker, Shown
from shardbot.review.findings import Cause, missing_rules, refusals, row
from shardbot.review.investigation import known_faults
from shardbot.review.rule_changes import rule_changes
from shardbot.review.schedule import Target
from shardbot.review.subjects import Subjects
from shardbot.review.verdict import decide
from shardbot_validator.report import Effort, Report, Run
from shardbot_validator.report.rules import Finding, OpResult, RuleChange

_SUBJECTS_AT_ONCE = 48


def in_groups(targets: list[Target]) -> Iterator[list[Target]]:
    """For a run of whole plans, which would not fit in memory together."""
    return (targets[start : start + _SUBJECTS_AT_ONCE] for start in range(0, len(targets), _SUBJECTS_AT_ONCE))


@dataclass
class Draft:
    """A report as it grows."""

    run: Run
    options: Options
    undecided_because: str | None = None
    notes: list[str] = field(default_factory=list)
    ops: list[OpResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    rule_changes: list[RuleChange] = field(default_factory=list)
    effort: Effort = field(default_factory=Effort)
    _started: float = field(default_factory=time.monotonic)

    def add_subject(self, target: Target, shown: Shown, faults: Iterable[Finding], *, has_rule: bool) -> None:
        name, is_diff = target.subject.name, self.run.command == "diff"
        cause = Cause(target.subject.rule_name, target.subject.source)
        findings = [
            *faults,
            *refusals(name, cause, shown, is_diff=is_diff, has_rule=has_rule),
            *missing_rules(name, cause, shown, is_diff=is_diff),
        ]
        findings = list({(found.kind, found.rule, found.change): found for found in findings}.values())
        self.ops.append(row(target, shown, findings, is_diff=is_diff))
        self.findings += findings
        self.rule_changes += rule_changes(name, shown, losses_block=self.options.losses_block)
        self.run = replace(self.run, op_seconds=self.run.op_seconds | {name: round(shown.seconds, 2)})
        cases, planned = self.effort.cases + len(shown.head.results), self.effort.planned_cases + shown.planned
        self.effort = replace(self.effort, cases=cases, planned_cases=planned)

    def conclude(
        self, checker: Checker, targets: list[Target], subjects: Subjects, new_faults: Iterable[Finding] = ()
    ) -> None:
        """Adds the subjects that have run, with each tree's known faults, and lets go of their results."""
        shown = {t.subject.name: checker.shown.pop(t.subject.name) for t in targets if t.subject.name in checker.shown}

        def cause_of(name: str) -> Cause:
            return Cause(subjects[name].rule_name, subjects[name].source)

        is_diff = checker.base is not None
        faults = [
            *known_faults(checker.base or checker.head, shown, cause_of, checker.planner.host, of_base=is_diff),
            *new_faults,
        ]
        for target in (target for target in targets if target.subject.name in shown):
            name = target.subject.name
            if why := subjects.unused.get(name):
                self.notes.append(f"DTensor never uses the loaded rule of {name}: {why}.")
                self.undecided_because = self.undecided_because or self.notes[-1].rstrip(".")
            self.add_subject(
                target, shown[name], (f for f in faults if f.op == name), has_rule=name in subjects.registered
            )

    def add_names_without_cases(self, names: Iterable[str]) -> None:
        self.ops += [
            OpResult(op=name, not_checked="its samples make no aten call to check", required_by=name) for name in names
        ]

    def report(self) -> Report:
        """Without its verdict."""
        return Report(
            verdict="undecided",
            undecided_because=self.undecided_because,
            run=replace(self.run, seconds=round(time.monotonic() - self._started, 1)),
            ops=sorted(self.ops, key=lambda op: op.op),
            findings=sorted(self.findings, key=lambda found: found.op),
            rule_changes=sorted(self.rule_changes, key=lambda change: change.op),
            effort=self.effort,
            notes=list(dict.fromkeys(self.notes)),
        )

    def decided(self, report: Report) -> Report:
        return decide(replace(report, run=self.report().run), xfails_block=self.options.xfails_block)
