"""One op, base against head."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from shardbot.review.faults import RULES_PER_TASK, confirm_faults, first_confirmed, in_batches
from shardbot.review.findings import Subject, by_rule, hangs, missing_rules, row, why_not_checked
from shardbot.review.selection import scope_for
from shardbot.runner.cache import Cache, digest
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Checker, parse
from shardbot_validator.report.rules import Finding, Novelty, OpResult
from shardbot_validator.results import CaseResult, Registry, Survey, Witness
from shardbot_validator.scope import Scope


@dataclass(frozen=True)
class Baseline:
    survey: Survey
    faults: list[Finding]


@dataclass(frozen=True)
class Compared:
    row: OpResult
    findings: list[Finding] = field(default_factory=list)
    executed: dict[str, list[int]] = field(default_factory=dict)
    crashes: int = 0
    seconds: float = 0


_BASELINE = TypeAdapter(Baseline)


def _novelty(before: bool, after: bool) -> Novelty:
    return "existing" if before and after else "new" if after else "fixed"


def _renamed(subject: Subject, finding: Finding, change: Novelty) -> Finding:
    return replace(finding, id=digest(finding.id, change)[:6], change=change, source=subject.source)


def _refusals(subject: Subject, base: Survey, head: Survey) -> list[Finding]:
    worked = {result.id for result in base.results if result.status in ("correct", "communicates")}
    new = {r.rule: r.problem for r in reversed(head.results) if r.status == "refuses" and r.id in worked}
    old = {rule: error for rule, error in hangs(head).items() if rule not in new}
    return [
        *(subject.finding("refuses", rule, "new", error) for rule, error in sorted(new.items())),
        *(subject.finding("refuses", rule, _novelty(rule in hangs(base), True), error) for rule, error in old.items()),
    ]


@dataclass(frozen=True, kw_only=True)
class Comparer:
    base: Checker
    head: Checker
    base_registry: Registry
    head_registry: Registry
    scope: Scope
    cache: Cache
    fail_fast: bool
    through: Mapping[str, str] = field(default_factory=dict)
    """As in `Affected`. A new fault of such an op has the cause of the op that it reaches."""

    def _scope(self, op: str) -> Scope:
        return scope_for(op, self.scope, self.head_registry)

    def _key(self, op: str, recorded: list[Any]) -> object:
        return (
            "baseline",
            self.base.tree.key("torch/"),
            op,
            digest(recorded),
            vars(self._scope(op)),
            self.base_registry.gpu,
        )

    def baseline(self, op: str, recorded: list[Any]) -> Baseline:
        if stored := self.cache.get(self._key(op, recorded)):
            return parse(Baseline, stored)
        if op not in self.base_registry.overloads:
            return Baseline(Survey(no_cases="the base has no such op"), [])
        survey = self.base.survey(op, recorded, self._scope(op))
        subject = Subject.of(op, self.base_registry)
        faults = confirm_faults(self.base, subject, by_rule(survey.results), self.scope.device, None)
        baseline = Baseline(survey, faults)
        if not self.base.ran_foreign_code:
            self.cache.put(self._key(op, recorded), _BASELINE.dump_python(baseline, mode="json"))
        return baseline

    def compare(self, op: str, recorded: list[Any], baseline: Baseline | None = None) -> Compared:
        """Raises TaskFailed if either tree cannot be checked."""
        with ThreadPoolExecutor(1) as beside:
            later = None if baseline else beside.submit(self.baseline, op, recorded)
            head = self.head.survey(op, recorded, self._scope(op))
        try:
            baseline = later.result() if later else baseline
        except TaskFailed as failure:
            raise TaskFailed(f"on the base: {failure}") from failure
        assert baseline
        subject, base = Subject.of(op, self.head_registry), baseline.survey
        findings = self._faults(subject, baseline, head) + _refusals(subject, base, head)
        before, after = missing_rules(base), missing_rules(head)
        findings += [subject.finding("missing", r, _novelty(r in before, r in after)) for r in sorted(before | after)]
        result = row(subject, head, findings, (base, baseline.faults))
        if head.results and why_not_checked(base) is None:  # It worked, and now refuses: that is a result.
            result = replace(result, not_checked=None)
        return Compared(result, findings, head.executed, head.crashes, head.seconds)

    def _faults(self, subject: Subject, baseline: Baseline, head: Survey) -> list[Finding]:
        was_wrong = by_rule(baseline.survey.results)
        was_wrong_ids = {result.id for results in was_wrong.values() for result in results}
        culprit = replace(Subject.of(self.through.get(subject.op, subject.op), self.head_registry), op=subject.op)
        findings = self._new_faults(culprit, by_rule(r for r in head.results if r.id not in was_wrong_ids))
        still_wrong = by_rule(result for result in head.results if result.id in was_wrong_ids)
        now = {result.id: result.status for result in head.results}
        partly_fixed = {}
        for fault in baseline.faults:
            ids = [result.id for result in was_wrong[fault.rule]]
            cured = [result for result in was_wrong[fault.rule] if now.get(result.id, "incorrect") != "incorrect"]
            if ids == [result.id for result in still_wrong.get(fault.rule, ())]:
                findings.append(_renamed(subject, fault, "existing"))
                del still_wrong[fault.rule]
            elif fault.kind == "incorrect" and cured and cured[0].id == ids[0]:
                findings.append(_renamed(subject, fault, "fixed"))
            elif fault.kind == "incorrect" and cured:  # The base's example is still wrong, so it needs another.
                partly_fixed[fault.rule] = cured
        at_base = confirm_faults(self.base, subject, partly_fixed, self.scope.device, None)
        findings += [_renamed(subject, fault, "fixed") for fault in at_base if fault.kind == "incorrect"]
        findings += confirm_faults(self.head, subject, still_wrong, self.scope.device, "existing")
        return list({(finding.kind, finding.rule, finding.change): finding for finding in findings}.values())

    def _new_faults(self, subject: Subject, rules: dict[str, list[CaseResult]]) -> list[Finding]:
        findings: list[Finding] = []
        for batch in in_batches(rules, 3 if self.fail_fast else RULES_PER_TASK):
            written = self.head.write_up(
                [cases[0].case for cases in batch.values()], self.scope.device, every_step=True
            )
            findings += self._against_base(subject, dict(zip(batch, written, strict=True)))
            if self.fail_fast and any(finding.blocking for finding in findings):
                break
        return findings

    def _against_base(self, subject: Subject, written: dict[str, list[Witness]]) -> list[Finding]:
        """A fault is new only if one and the same case is wrong at head and not at base, simulated and real."""
        self.base.ran_foreign_code = True
        cases = [witness.case for steps in written.values() for witness in steps]
        wrong_at_base = iter(self.base.replay(cases, self.scope.device))
        fresh = {rule: [step for step in steps if not next(wrong_at_base, True)] for rule, steps in written.items()}
        # The smallest form, then the largest, in case shrinking led the simulation astray.
        candidates = {rule: (fresh[rule] or steps) for rule, steps in written.items()}
        confirmed = first_confirmed(self.head, {rule: steps[:1] + steps[1:][-1:] for rule, steps in candidates.items()})
        repros = {rule: witness.repro for rule, witness in confirmed.items() if fresh[rule]}
        at_base = dict(zip(repros, self.base.confirm(list(repros.values())), strict=True))
        findings = []
        for rule, steps in candidates.items():
            if not steps:
                findings.append(subject.finding("unconfirmed", rule, "new", "it did not recur in the simulation"))
                continue
            change: Novelty = "new" if fresh[rule] and at_base.get(rule) != "mismatch" else "existing"
            is_confirmed = rule in confirmed and at_base.get(rule) != "unknown"
            findings.append(subject.fault(rule, confirmed.get(rule, steps[0]), change, confirmed=is_confirmed))
        return findings
