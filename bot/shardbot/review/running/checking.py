"""Runs rounds of planned cases on the head, and the very same ones on the base, and keeps what each subject showed."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from shardbot.review.change.coverage import NO_EDITS, Coverage, Executed
from shardbot.review.planning.budget import Round, Seen, Target, whole
from shardbot.review.planning.plans import Planner
from shardbot.review.running.batches import check_all
from shardbot.review.running.gpu import share_for_the_gpu
from shardbot.review.running.results import SubjectResults
from shardbot.review.running.stored_results import StoredResults
from shardbot.review.running.trees import Trees
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.report.findings import NEEDS_CUDA
from shardbot_validator.protocol.results import Cases, Checked, Plan
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import FindMissing

_PLAN_LENGTHS = (24, 192)
"""Plans are made, and cached, at these lengths or whole."""
_MUTATION_ROUNDS, _MUTATED_SUBJECTS, _NEAREST_KEPT = 3, 3, 6
_MUTANTS_MILLISECONDS = 1000


def _plan_length(target: Target, steps: list[int]) -> int:
    name, workload = target.subject.name, target.subject.workload
    needed = (max(steps) + 1) * workload.step
    return min([workload.cases, *(length for length in _PLAN_LENGTHS if needed <= length and is_op(name))])


@dataclass(kw_only=True)
class Checker:
    trees: Trees
    planner: Planner
    coverage: Coverage = NO_EDITS
    stored: StoredResults | None = None
    by_subject: dict[str, SubjectResults] = field(default_factory=dict)
    executed_at_head: Executed = field(default_factory=Executed)
    executed_at_base: Executed = field(default_factory=Executed)
    notes: list[str] = field(default_factory=list)
    _unplanned: set[str] = field(default_factory=set)

    def _plans(self, chosen: Round) -> dict[str, Plan | TaskFailed]:
        counts = {target.subject.name: _plan_length(target, steps) for target, steps in chosen.items()}
        on_cuda = {t.subject.name: counts.pop(t.subject.name) for t in chosen if t.subject.workload.needs_cuda}
        if self.trees.head.gpu:
            return self.planner.plan(counts) | self.planner.plan(on_cuda, "cuda")
        unplanned = {name: Plan(cases=Cases(subject=name), why_empty=NEEDS_CUDA) for name in on_cuda}
        return self.planner.plan(counts) | unplanned

    def _steps(self, chosen: Round) -> Iterator[Cases]:
        plans = self._plans(chosen)
        for target, steps in chosen.items():
            workload, plan = target.subject.workload, plans[target.subject.name]
            own = self.by_subject.setdefault(target.subject.name, SubjectResults())
            if isinstance(plan, TaskFailed):
                own.why_incomplete = f"its cases could not be planned: {plan}"
                self._unplanned.add(target.subject.name)
                continue
            cases = plan.cases.cases[: workload.cases]
            own.planned, own.why_empty = len(cases) if plan.is_whole else workload.cases, plan.why_empty
            own.input_names = plan.input_names
            for step in steps:
                if some := cases[step * workload.step : (step + 1) * workload.step]:
                    own.ran += len(some)
                    yield plan.cases.only(some)

    def _on_base(self, base: Validator, work: list[Cases]) -> list[Checked | TaskFailed]:
        scope, host, how = self.planner.scope, self.planner.host, (self.planner.scope, base.speed_ups)
        # Only a run can show that the base executes the statements that the head deletes.
        stored = None if self.coverage.watched_at_base else self.stored
        found: list[Checked | TaskFailed | None] = [stored.get(cases, how) if stored else None for cases in work]
        missing = [position for position, checked in enumerate(found) if checked is None]
        fresh = check_all(
            base, [work[at] for at in missing], scope, self.coverage.watched_at_base, host, "Checking the base"
        )
        executed: dict[str, set[str]] = {}  # Steps share propagation, so each depends on all that its subject ran.
        for position, checked in zip(missing, fresh, strict=True):
            found[position] = checked
            executed.setdefault(work[position].subject, set()).update(getattr(checked, "executed", ()))
        for position, checked in zip(missing, fresh, strict=True):
            if self.stored and isinstance(checked, Checked):
                self.stored.put(work[position], how, checked, executed[work[position].subject])
        return [checked for checked in found if checked is not None]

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

    def _run(self, work: list[Cases]) -> None:
        scope, host, base = self.planner.scope, self.planner.host, self.trees.base
        with ThreadPoolExecutor(1) as beside:
            later = base and beside.submit(self._on_base, base, work)
            at_head = check_all(self.trees.head, work, scope, self.coverage.watched, host, "Checking")
        for cases, checked in zip(work, at_head, strict=True):
            self._keep(cases, checked, at_head=True)
        for cases, checked in zip(work, later.result(), strict=True) if later else ():
            self._keep(cases, checked, at_head=False)
        for cases in work:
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
        work = list(self._steps(chosen))
        self._run(work)
        if self.trees.head.gpu:
            stood_in_for = {target.subject.name for target in chosen if target.subject.workload.has_a_stand_in}
            self._run(list(share_for_the_gpu(work, self.by_subject, stood_in_for)))

    def seen(self, target: Target) -> Seen:
        own, edited = self.by_subject[target.subject.name], self.coverage.edited
        path = frozenset(line for result in own.head.results.values() for line in result.watched)
        return Seen(
            plan_length=0 if target.subject.name in self._unplanned else own.planned,
            path=path,
            missed_every_edit=bool(edited) and not any(line < edited for line in path),
        )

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
                own.planned, own.ran = own.planned + len(fresh), own.ran + len(fresh)
                yield mutants.only(fresh)

    def mutate_toward_the_unreached(self, targets: list[Target]) -> Iterator[None]:
        """Varies the cases that came nearest to an edited statement that none has executed. Yields after each round."""
        near = [target for target in targets if (own := self.by_subject.get(target.subject.name)) and own.nearest]
        nearest = sorted(near, key=lambda target: -len(self.seen(target).path))[:_MUTATED_SUBJECTS]
        for seed in range(self.planner.scope.seed, self.planner.scope.seed + _MUTATION_ROUNDS):
            if nearest and self._has_unreached_edits():
                self._run([cases for target in nearest for cases in self._mutants(target, seed)])
                yield

    def _search(self, own: SubjectResults, plan: Cases) -> None:
        @functools.cache
        def missing(lacking: tuple[str, ...]) -> dict[str, str]:
            task = FindMissing(plan, list(lacking), self.planner.scope)
            return self.trees.head.run(task, plan.device) if lacking else {}

        try:
            own.head.missing, own.base.missing = (
                missing(tuple(name for name, result in side.results.items() if result.lacks_a_rule))
                for side in (own.head, own.base)
            )
        except TaskFailed as failure:
            self.notes.append(f"The search for missing rules of {plan.subject} failed: {failure}")

    def find_missing_rules(self, targets: list[Target]) -> None:
        """Only where the whole plan ran: a rule must hold on every call."""
        ran_whole = [
            target
            for target in targets
            if is_op(name := target.subject.name) and (own := self.by_subject.get(name))
            if 0 < own.planned <= own.ran and not own.why_incomplete
        ]
        plans = self._plans(whole(ran_whole))
        longer = [t.subject for t in ran_whole if t.subject.cases_once_registered > t.subject.workload.cases]
        plans |= self.planner.plan({subject.name: subject.cases_once_registered for subject in longer})
        made = {name: plan.cases for name, plan in plans.items() if isinstance(plan, Plan)}

        def search(name: str) -> None:
            self._search(self.by_subject[name], made[name])

        list(each_done(search, list(made), "Looking for missing rules", self.planner.host))

    def hand_over(self, targets: list[Target]) -> dict[str, SubjectResults]:
        """The results of those that have run, which it then lets go of."""
        names = [target.subject.name for target in targets]
        return {name: self.by_subject.pop(name) for name in names if name in self.by_subject}
