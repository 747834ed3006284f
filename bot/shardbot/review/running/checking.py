"""Runs rounds of cases on the head, and on the base those in which it may differ. Keeps what each subject showed."""

import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace

from shardbot.review.change.coverage import NO_EDITS, Coverage, Executed
from shardbot.review.planning.budget import ENOUGH_FOR_A_REPORT, Round
from shardbot.review.planning.plans import Planner
from shardbot.review.planning.target import Seen, Target
from shardbot.review.running.asking import Asker
from shardbot.review.running.gpu import share_for_the_gpu
from shardbot.review.running.results import SubjectResults
from shardbot.review.running.rounds import cases_of
from shardbot.review.running.sieve import Sieve
from shardbot.review.running.stored_answers import StoredAnswers
from shardbot.review.running.trees import Trees
from shardbot.runner.server import TaskFailed
from shardbot_validator.protocol.names import family
from shardbot_validator.protocol.results import CaseResult, Cases, Checked
from shardbot_validator.protocol.subjects import is_op

_NEAREST_KEPT = 6
_LEAVES_NO_MARKS = ("crashes", "no result")
_TRIED_ON_BOTH = ("incorrect", *_LEAVES_NO_MARKS)


@dataclass(frozen=True)
class _Work:
    target: Target
    cases: Cases
    on_both: Container[str] | None = None
    """The ids of the cases that their decisions send to the base, whatever the head shows. None if it was not asked."""


def _only(cases: Cases, names: Container[str]) -> Cases:
    return cases.only(case for case in cases.cases if case["id"] in names)


@dataclass(kw_only=True)
class Checker:
    trees: Trees
    planner: Planner
    coverage: Coverage = NO_EDITS
    stored: StoredAnswers | None = None
    by_subject: dict[str, SubjectResults] = field(default_factory=dict)
    executed_at_head: Executed = field(default_factory=Executed)
    executed_at_base: Executed = field(default_factory=Executed)
    notes: list[str] = field(default_factory=list)
    blocking: set[str] = field(default_factory=set)
    """The subjects that are known to block."""
    _sieve: Sieve = field(default_factory=Sieve)

    @functools.cached_property
    def _asker(self) -> Asker:
        scope, host = self.planner.scope, self.planner.host
        return Asker(trees=self.trees, scope=scope, host=host, coverage=self.coverage, stored=self.stored)

    def _sieved(self, work: list[tuple[Target, Cases]]) -> Iterator[_Work]:
        for (target, cases), (at_head, at_base) in zip(work, self._asker.decide(work), strict=True):
            own = self.by_subject[cases.subject]
            own.spent.decisions += len(cases.cases) * (1 if at_base is at_head else 2)
            if isinstance(at_head, TaskFailed):
                own.why_incomplete = own.why_incomplete or str(at_head)
            elif isinstance(at_base, TaskFailed):
                own.why_incomplete = own.why_incomplete or f"on the base: {at_base}"
            else:
                picked = self._sieve.pick(target, at_head, at_base, own)
                own.why_empty = "DTensor refuses every case that it was asked about"
                yield _Work(target, _only(cases, picked.on_both | picked.at_head), picked.on_both)

    def _keep(self, cases: Cases, checked: Checked | TaskFailed, *, at_head: bool) -> None:
        own, where = self.by_subject[cases.subject], "" if at_head else "on the base: "
        if isinstance(checked, TaskFailed):
            own.why_incomplete = own.why_incomplete or f"{where}{checked}"
            return
        (self.executed_at_head if at_head else self.executed_at_base).lines.update(checked.executed)
        own.seconds += checked.seconds if at_head else 0
        by_id = {case["id"]: case for case in cases.cases}
        for result in (result for result in checked.results if result.id in by_id):
            if result.error == "no kernel" and (cases.device == "cuda" or not at_head):
                continue  # CUDA may reject a call that the CPU takes, and an older build may lack the op.
            (own.head if at_head else own.base).results[result.id] = result
            alone = cases.only([by_id[result.id]])
            if result.status == "no result":
                own.why_incomplete = own.why_incomplete or f"{where}{result.problem}"
            elif result.status == "incorrect":
                own.wrong[result.id] = alone
            if not at_head:
                own.cases[result.id] = alone
            elif result.watched and cases.device == "cpu":
                own.nearest.append((len(result.watched), alone))
        own.nearest = sorted(own.nearest, key=lambda entry: -entry[0])[:_NEAREST_KEPT]

    def _may_differ(self, work: _Work, result: CaseResult) -> bool:
        if result.id in (work.on_both or ()) or result.status in _TRIED_ON_BOTH:
            return True
        if work.on_both is None and not work.target.is_a_scout:
            return work.target.needs_no_line or self.coverage.may_have_met_an_edit(result)
        has_other_tables = work.target.needs_no_line and not self.coverage.only_decides
        return has_other_tables or self.coverage.is_carried_out_otherwise(result)

    def _that_count(self, target: Target, checked: Checked | TaskFailed) -> Checked | TaskFailed:
        if isinstance(checked, TaskFailed) or not target.is_a_scout or self.coverage.carrying_out is None:
            return checked
        return replace(
            checked, results=[own for own in checked.results if own.watched or own.status in _LEAVES_NO_MARKS]
        )

    def _run(self, works: list[_Work]) -> None:
        """The head comes first, and says which cases the base must run. In the others the base gets its result."""
        for_the_base = []
        for work, checked in zip(works, self._asker.check_at_head([own.cases for own in works]), strict=True):
            self.by_subject[work.cases.subject].spent.run_at_head += len(work.cases.cases)
            self._keep(work.cases, checked := self._that_count(work.target, checked), at_head=True)
            if self.trees.base and isinstance(checked, Checked):
                differing = {own.id for own in checked.results if self._may_differ(work, own)}
                same = [replace(own, watched=[]) for own in checked.results if own.id not in differing]
                self._keep(work.cases, Checked(results=same), at_head=False)
                for_the_base += [_only(work.cases, differing)] if differing else []
        for cases, checked in zip(for_the_base, self._asker.check_at_base(for_the_base), strict=True):
            self.by_subject[cases.subject].spent.run_at_base += len(cases.cases)
            self._keep(cases, checked, at_head=False)
        for work in works:
            self._note_the_compared(work.cases)

    def _note_the_compared(self, cases: Cases) -> None:
        """A case that only one tree refuses has shown what the change does."""
        own, coverage = self.by_subject[cases.subject], self.coverage
        sides = (
            (own.head, coverage.watched, self.executed_at_head),
            (own.base, coverage.watched_at_base, self.executed_at_base),
        )
        for name in (case["id"] for case in cases.cases):
            ran = [(side.results[name], watched, executed) for side, watched, executed in sides if name in side.results]
            for result, watched, executed in ran if any(result.compared for result, _, _ in ran) else ():
                executed.by_compared_cases.add(frozenset(watched[at] for at in result.watched if at < len(watched)))

    def run(self, chosen: Round) -> None:
        planned = list(cases_of(chosen, self.planner, self.by_subject))
        may_be_asked = (target for target in chosen if self._asker.can_decide and target.is_asked_first)
        asked = {target for target in may_be_asked if self.by_subject[target.subject.name].spent.is_worth_asking}
        for _, cases in planned:
            self.by_subject[cases.subject].spent.cases += len(cases.cases)
        works = list(self._sieved([(target, cases) for target, cases in planned if target in asked]))
        works += [_Work(target, cases) for target, cases in planned if target not in asked]
        self._run(works := [work for work in works if work.cases.cases])
        if self.trees.head.gpu:
            targets = {target.subject.name: target for target in chosen}
            stood_in_for = {name for name, target in targets.items() if target.subject.workload.has_a_stand_in}
            share = share_for_the_gpu([work.cases for work in works], self.by_subject, stood_in_for)
            self.run_these([(targets[cases.subject], cases) for cases in share])

    def run_these(self, work: list[tuple[Target, Cases]]) -> None:
        """Cases that are no part of a plan."""
        for target, cases in work:
            own = self.by_subject.setdefault(cases.subject, SubjectResults(planned=target.subject.workload.cases))
            own.spent.cases += len(cases.cases)
        self._run([_Work(target, cases) for target, cases in work])

    def seen(self, subject: str) -> Seen | None:
        if (own := self.by_subject.get(subject)) is None:
            return None
        path = frozenset(line for result in own.head.results.values() for line in result.watched) | own.asked_lines
        has_said_enough = is_op(subject) and family(subject) in map(family, self.blocking)
        ran_a_deletion = any(result.watched for result in own.base.results.values())
        return Seen(
            plan_length=min(own.planned, ENOUGH_FOR_A_REPORT) if has_said_enough else own.planned,
            path=path,
            executed_an_edit=ran_a_deletion or any(line < self.coverage.edited for line in path),
            decides_differently=own.decides_differently,
            share=own.spent.share if own.spent.cases else None,
        )

    def would_reach_the_change(self, target: Target) -> bool:
        """Of one that has not run."""
        return not target.is_a_scout or bool((seen := self.seen(target.like or "")) and seen.path)

    @property
    def covers_the_change(self) -> bool:
        checked = self.by_subject.keys()
        return not self.coverage.gaps(
            self.executed_at_head, self.executed_at_base, checked=checked, refused=set()
        ).uncovered

    def hand_over(self, targets: list[Target]) -> dict[str, SubjectResults]:
        """The results of those that have run, which it then lets go of. A scout that met no edit has none."""
        ran = {target: own for target in targets if (own := self.by_subject.pop(target.subject.name, None))}
        counts = (
            target for target, own in ran.items() if not target.is_a_scout or own.head.results or own.why_incomplete
        )
        return {target.subject.name: ran[target] for target in counts}
