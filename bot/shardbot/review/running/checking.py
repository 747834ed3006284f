"""Runs rounds of planned cases on the head, and the very same ones on the base, and keeps what each subject showed."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace

from shardbot.review.change.coverage import NO_EDITS, Coverage, Executed
from shardbot.review.planning.budget import ENOUGH_FOR_A_REPORT, Round, whole
from shardbot.review.planning.plans import Planner
from shardbot.review.planning.target import Seen, Target
from shardbot.review.running.batches import CASES_PER_TASK, check_all, decide_all
from shardbot.review.running.gpu import share_for_the_gpu
from shardbot.review.running.results import SubjectResults
from shardbot.review.running.sieve import Picked, Sieve
from shardbot.review.running.stored_answers import Answer, StoredAnswers
from shardbot.review.running.trees import Trees
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot_validator.protocol.names import family
from shardbot_validator.protocol.report.findings import NEEDS_CUDA
from shardbot_validator.protocol.results import CaseResult, Cases, Checked, Decided, Plan
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import FindMissing

_PLAN_LENGTHS = (48, 192, 768)
"""Plans are made, and cached, at these lengths or whole."""
_MUTATION_ROUNDS, _MUTATED_SUBJECTS, _NEAREST_KEPT = 3, 3, 6
_MUTANTS_MILLISECONDS = 1000


def _plan_length(target: Target, needed: int) -> int:
    name, workload = target.subject.name, target.subject.workload
    return min([workload.cases, *(length for length in _PLAN_LENGTHS if needed <= length and is_op(name))])


def _unasked(target: Target, cases: Cases) -> tuple[Target, Cases, Picked]:
    """With no decisions to go by, only a scout's lines can show that the base would do the same."""
    return target, cases, Picked(on_both=set() if target.is_a_scout else {case["id"] for case in cases.cases})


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
    _unplanned: set[str] = field(default_factory=set)
    _sieve: Sieve = field(default_factory=Sieve)

    def _is_a_glance(self, target: Target, span: range) -> bool:
        workload = target.subject.workload
        is_varied_op = is_op(target.subject.name) and self.planner.scope.profile.varies_samples
        return is_varied_op and span.stop <= workload.step and not workload.needs_cuda

    def _plans(self, chosen: Round) -> dict[str, Plan | TaskFailed]:
        counts = {target.subject.name: _plan_length(target, span.stop) for target, span in chosen.items()}
        on_cuda = {t.subject.name: counts.pop(t.subject.name) for t in chosen if t.subject.workload.needs_cuda}
        if self.trees.head.gpu:
            return self.planner.plan(counts) | self.planner.plan(on_cuda, "cuda")
        unplanned = {name: Plan(cases=Cases(subject=name), why_empty=NEEDS_CUDA) for name in on_cuda}
        return self.planner.plan(counts) | unplanned

    def _planned(self, chosen: Round) -> Iterator[tuple[Target, Cases]]:
        glances = {own.subject.name: span.stop for own, span in chosen.items() if self._is_a_glance(own, span)}
        plans = self._plans({own: span for own, span in chosen.items() if own.subject.name not in glances})
        plans |= self.planner.glance(glances)
        for target, span in chosen.items():
            workload, plan = target.subject.workload, plans[target.subject.name]
            own = self.by_subject.setdefault(target.subject.name, SubjectResults())
            if isinstance(plan, TaskFailed):
                own.why_incomplete = f"its cases could not be planned: {plan}"
                self._unplanned.add(target.subject.name)
                continue
            cases = plan.cases.cases[: workload.cases]
            own.why_empty, own.input_names = plan.why_empty, plan.input_names
            if target.subject.name in glances:
                own.planned, cases = workload.cases, cases[: span.stop]
            else:
                own.planned, cases = len(cases) if plan.is_whole else workload.cases, cases[own.ran : span.stop]
                own.ran += len(cases)
            size = max(workload.step, CASES_PER_TASK) if target.is_asked_first else workload.step
            yield from ((target, plan.cases.only(cases[at : at + size])) for at in range(0, len(cases), size))

    def _of_the_base(
        self, kind: type[Answer], work: list[Cases], ask: Callable[[list[Cases]], list[Answer | TaskFailed]]
    ) -> list[Answer | TaskFailed]:
        how = (
            self.planner.scope,
            self.trees.each[0].speed_ups,
            self.coverage.watched_at_base,
            self.coverage.may_change_shapes,
        )
        return self.stored.through(kind, work, how, ask) if self.stored else ask(work)

    def _decisions(
        self, work: list[tuple[Target, Cases]]
    ) -> Iterator[tuple[Decided | TaskFailed, Decided | TaskFailed]]:
        """At head and at base. The base is asked only about the subjects that the change may have touched."""
        host, coverage, base = self.planner.host, self.coverage, self.trees.base
        infers = coverage.may_change_shapes
        at_head = decide_all(self.trees.head, [cases for _, cases in work], coverage.watched, infers, host, "Deciding")
        touched = {
            target
            for (target, _), decided in zip(work, at_head, strict=True)
            if target.needs_no_line
            or coverage.watched_at_base
            or coverage.carrying_out is None
            or (isinstance(decided, Decided) and any(own.watched for own in decided.by_case.values()))
        }
        if base is None:
            return zip(at_head, at_head, strict=True)
        ask = functools.partial(
            decide_all,
            base,
            watched=coverage.watched_at_base,
            infers_shapes=infers,
            host=host,
            stage="Deciding at the base",
        )
        at_base = iter(self._of_the_base(Decided, [cases for target, cases in work if target in touched], ask))
        return (
            (own, next(at_base) if target in touched else own) for (target, _), own in zip(work, at_head, strict=True)
        )

    def _sieved(self, work: list[tuple[Target, Cases]]) -> Iterator[tuple[Target, Cases, Picked]]:
        for (target, cases), (at_head, at_base) in zip(work, self._decisions(work), strict=True):
            own = self.by_subject[cases.subject]
            if isinstance(at_head, TaskFailed):
                own.why_incomplete = own.why_incomplete or str(at_head)
            elif isinstance(at_base, TaskFailed):
                own.why_incomplete = own.why_incomplete or f"on the base: {at_base}"
            else:
                picked = self._sieve.pick(target, at_head, at_base, own)
                own.why_empty = own.why_empty or "DTensor refuses every case that it was asked about"
                yield target, _only(cases, picked.on_both | picked.at_head), picked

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
            if result.status == "no result":
                own.why_incomplete = own.why_incomplete or f"{where}{result.problem}"
            elif result.status == "incorrect":
                own.wrong[result.id] = cases.only([by_id[result.id]])
            if not at_head:
                own.cases[result.id] = cases.only([by_id[result.id]])
            if at_head and result.watched and cases.device == "cpu":
                own.nearest.append((len(result.watched), cases.only([by_id[result.id]])))
        own.nearest = sorted(own.nearest, key=lambda entry: -entry[0])[:_NEAREST_KEPT]

    def _may_differ(self, target: Target, picked: Picked, result: CaseResult) -> bool:
        if result.id in picked.on_both or result.status in ("incorrect", "crashes", "no result"):
            return True
        return self.coverage.is_carried_out_otherwise(result) or (
            target.needs_no_line and not self.coverage.only_decides
        )

    def _run(self, work: list[tuple[Target, Cases, Picked]]) -> None:
        """The head comes first, and says which cases the base must run. It gives the head's result in the others."""
        scope, host, base, coverage = self.planner.scope, self.planner.host, self.trees.base, self.coverage
        at_head = check_all(self.trees.head, [cases for _, cases, _ in work], scope, coverage.watched, host, "Checking")
        for_the_base = []
        for (target, cases, picked), checked in zip(work, at_head, strict=True):
            if isinstance(checked, Checked) and target.is_a_scout and coverage.carrying_out is not None:
                checked = replace(
                    checked, results=[own for own in checked.results if own.watched or own.status == "no result"]
                )
            self._keep(cases, checked, at_head=True)
            if base and isinstance(checked, Checked):
                differing = {own.id for own in checked.results if self._may_differ(target, picked, own)}
                same = [replace(own, watched=[]) for own in checked.results if own.id not in differing]
                self._keep(cases, Checked(results=same), at_head=False)
                for_the_base += [_only(cases, differing)] if differing else []
        if base:
            ask = functools.partial(
                check_all, base, scope=scope, watched=coverage.watched_at_base, host=host, stage="Checking the base"
            )
            for cases, checked in zip(for_the_base, self._of_the_base(Checked, for_the_base, ask), strict=True):
                self._keep(cases, checked, at_head=False)
        for _, cases, _ in work:
            self._note_the_compared(cases)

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
        planned = list(self._planned(chosen))
        can_ask = self.planner.scope.profile.varies_samples and all(tree.can_decide for tree in self.trees.each)
        work = list(self._sieved([(own, cases) for own, cases in planned if can_ask and own.is_asked_first]))
        work += [_unasked(own, cases) for own, cases in planned if not (can_ask and own.is_asked_first)]
        self._run(work := [(target, cases, picked) for target, cases, picked in work if cases.cases])
        if self.trees.head.gpu:
            targets = {target.subject.name: target for target in chosen}
            stood_in_for = {name for name, target in targets.items() if target.subject.workload.has_a_stand_in}
            share = share_for_the_gpu([cases for _, cases, _ in work], self.by_subject, stood_in_for)
            self.run_these([(targets[cases.subject], cases) for cases in share])

    def run_these(self, work: list[tuple[Target, Cases]]) -> None:
        """Cases that are no part of a plan."""
        for target, cases in work:
            self.by_subject.setdefault(cases.subject, SubjectResults(planned=target.subject.workload.cases))
        self._run([_unasked(target, cases) for target, cases in work])

    def seen(self, subject: str) -> Seen | None:
        if (own := self.by_subject.get(subject)) is None:
            return None
        path = frozenset(line for result in own.head.results.values() for line in result.watched) | own.asked_lines
        length = (
            min(own.planned, ENOUGH_FOR_A_REPORT)
            if is_op(subject) and family(subject) in map(family, self.blocking)
            else own.planned
        )
        ran_a_deletion = any(result.watched for result in own.base.results.values())
        return Seen(
            plan_length=0 if subject in self._unplanned else length,
            path=path,
            executed_an_edit=ran_a_deletion or any(line < self.coverage.edited for line in path),
            decides_differently=own.decides_differently,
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

    def _has_unreached_edits(self) -> bool:
        edits = (edit for edit in self.coverage.by_cases if edit.at_head)
        return any(
            self.coverage.why_without_effect(edit, self.executed_at_head, self.executed_at_base) for edit in edits
        )

    def _mutants(self, target: Target, seed: int) -> Iterator[Cases]:
        own = self.by_subject[target.subject.name]
        parents = [cases for _, cases in own.nearest]
        programs = {name: program for cases in parents for name, program in cases.programs.items()}
        together = replace(parents[0], cases=[cases.cases[0] for cases in parents], programs=programs)
        count = max(1, _MUTANTS_MILLISECONDS // target.subject.workload.milliseconds)
        with contextlib.suppress(TaskFailed):  # A plain op crashed on a mutant. No planned work is lost.
            mutants = self.planner.mutate(together, count, seed)
            if fresh := [case for case in mutants.cases if case["id"] not in own.head.results]:
                own.planned += len(fresh)
                yield mutants.only(fresh)

    def mutate_toward_the_unreached(self, targets: list[Target]) -> Iterator[None]:
        """Varies the cases that came nearest to an edited statement that none has executed. Yields after each round."""
        near = [target for target in targets if (own := self.by_subject.get(target.subject.name)) and own.nearest]
        nearest = sorted(near, key=lambda target: -self.by_subject[target.subject.name].nearest[0][0])[
            :_MUTATED_SUBJECTS
        ]
        for seed in range(self.planner.scope.seed, self.planner.scope.seed + _MUTATION_ROUNDS):
            if nearest and self._has_unreached_edits():
                self.run_these([(target, cases) for target in nearest for cases in self._mutants(target, seed)])
                yield

    def _search(self, own: SubjectResults, plan: Cases) -> None:
        @functools.cache
        def missing(lacking: tuple[str, ...]) -> dict[str, str]:
            task = FindMissing(plan, list(lacking), self.planner.scope)
            return self.trees.head.run(task, plan.device) if lacking else {}

        try:
            own.head.missing, own.base.missing = (
                missing(tuple(sorted(own.lacking_a_rule(side)))) for side in (own.head, own.base)
            )
        except TaskFailed as failure:
            self.notes.append(f"The search for missing rules of {plan.subject} failed: {failure}")

    def find_missing_rules(self, targets: list[Target]) -> None:
        """A rule must hold on every call of the whole plan, though less of it may have run."""
        ran_enough = [
            target
            for target in targets
            if is_op(name := target.subject.name) and (own := self.by_subject.get(name))
            if 0 < min(own.planned, ENOUGH_FOR_A_REPORT) <= own.ran and target.runs_values and not own.why_incomplete
        ]
        plans = self._plans(whole(ran_enough))
        longer = [t.subject for t in ran_enough if t.subject.cases_once_registered > t.subject.workload.cases]
        plans |= self.planner.plan({subject.name: subject.cases_once_registered for subject in longer})
        made = {name: plan.cases for name, plan in plans.items() if isinstance(plan, Plan)}

        def search(name: str) -> None:
            self._search(self.by_subject[name], made[name])

        list(each_done(search, list(made), "Looking for missing rules", self.planner.host))

    def hand_over(self, targets: list[Target]) -> dict[str, SubjectResults]:
        """The results of those that have run, which it then lets go of. A scout that met no edit has none."""
        ran = {target: own for target in targets if (own := self.by_subject.pop(target.subject.name, None))}
        counts = (
            target for target, own in ran.items() if not target.is_a_scout or own.head.results or own.why_incomplete
        )
        return {target.subject.name: ran[target] for target in counts}
