"""Runs rounds of planned cases on the head, and the very same ones on the base, and keeps what each subject showed."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from shardbot.review.plans import Planner
from shardbot.review.reach import NO_EDITS, Reach
from shardbot.review.running import check_all
from shardbot.review.schedule import Round, Target
from shardbot.review.stored_results import StoredResults
from shardbot.review.subjects import is_variant
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot_validator.results import NO_KERNEL, CaseResult, Cases, Checked, Plan
from shardbot_validator.scope import Device
from shardbot_validator.subjects import is_op
from shardbot_validator.tasks import FindMissing

_PLAN_LENGTHS = (24, 192)
"""Plans are made, and cached, at these lengths or whole."""
_MUTATION_ROUNDS, _MUTATED_SUBJECTS, _NEAREST_KEPT = 3, 3, 6
_MUTANTS_MILLISECONDS = 1000


@dataclass
class OnOneTree:
    results: dict[str, CaseResult] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)


@dataclass
class Shown:
    """What one subject's cases have shown so far."""

    head: OnOneTree = field(default_factory=OnOneTree)
    base: OnOneTree = field(default_factory=OnOneTree)
    wrong: dict[str, Cases] = field(default_factory=dict)
    """By id, the cases that are incorrect on either tree."""
    nearest: list[tuple[int, Cases]] = field(default_factory=list)
    """The cases that executed most of the edited functions."""
    planned: int = 0
    ran: int = 0
    why_empty: str | None = None
    lost: str | None = None
    """Why some planned work gave no result."""
    seconds: float = 0


@dataclass(kw_only=True)
class Checker:
    head: Validator
    base: Validator | None = None
    planner: Planner
    has_gpu: bool = False
    reach: Reach = NO_EDITS
    stored: StoredResults | None = None
    shown: dict[str, Shown] = field(default_factory=dict)
    executed_at_head: set[str] = field(default_factory=set)
    executed_at_base: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def _plans(self, chosen: Round) -> dict[str, Plan | TaskFailed]:
        counts: dict[Device, dict[str, int]] = {"cpu": {}, "cuda": {}}
        plans: dict[str, Plan | TaskFailed] = {}
        for target, steps in chosen.items():
            name, workload = target.subject.name, target.subject.workload
            if workload.needs_cuda and not self.has_gpu:
                plans[name] = Plan(cases=Cases(subject=name), why_empty="needs CUDA")
                continue
            needed = (max(steps) + 1) * workload.step
            lengths = [length for length in _PLAN_LENGTHS if needed <= length and is_op(name)]
            counts["cuda" if workload.needs_cuda else "cpu"][name] = min([*lengths, workload.cases])
        return plans | {
            name: plan for device, own in counts.items() for name, plan in self.planner.plan(own, device).items()
        }

    def _steps(self, chosen: Round) -> Iterator[Cases]:
        plans = self._plans(chosen)
        for target, steps in chosen.items():
            workload, plan = target.subject.workload, plans[target.subject.name]
            shown = self.shown.setdefault(target.subject.name, Shown())
            if isinstance(plan, TaskFailed):
                shown.lost, target.order = f"its cases could not be planned: {plan}", []
                continue
            cases = plan.cases.cases[: workload.cases]
            shown.planned, shown.why_empty = len(cases) if plan.is_whole else workload.cases, plan.why_empty
            if plan.is_whole:
                target.order = [step for step in target.steps if step * workload.step < len(cases)]
            for step in steps:
                if own := cases[step * workload.step : (step + 1) * workload.step]:
                    shown.ran += len(own)
                    yield plan.cases.only(own)

    def _on_base(self, base: Validator, work: list[Cases]) -> list[Checked | TaskFailed]:
        scope, host, how = self.planner.scope, self.planner.host, (self.planner.scope, base.speed_ups)
        # Only a run can show that the base executes the statements that the head deletes.
        stored = None if self.reach.has_deletions else self.stored
        found: list[Checked | TaskFailed | None] = [stored.get(cases, how) if stored else None for cases in work]
        missing = [position for position, checked in enumerate(found) if checked is None]
        fresh = check_all(base, [work[at] for at in missing], scope, [], host, "Checking the base")
        executed: dict[str, set[str]] = {}  # Steps share propagation, so each depends on all that its subject ran.
        for position, checked in zip(missing, fresh, strict=True):
            found[position] = checked
            executed.setdefault(work[position].subject, set()).update(getattr(checked, "executed", ()))
        for position, checked in zip(missing, fresh, strict=True):
            if self.stored and isinstance(checked, Checked):
                self.stored.put(work[position], how, checked, executed[work[position].subject])
        return [checked for checked in found if checked is not None]

    def _keep(self, cases: Cases, checked: Checked | TaskFailed, *, at_head: bool) -> None:
        shown, where = self.shown[cases.subject], "" if at_head else "on the base: "
        if isinstance(checked, TaskFailed):
            shown.lost = shown.lost or f"{where}{checked}"
            return
        (self.executed_at_head if at_head else self.executed_at_base).update(checked.executed)
        shown.seconds += checked.seconds if at_head else 0
        by_id = {case["id"]: case for case in cases.cases}
        for result in (result for result in checked.results if result.id in by_id):
            if (
                result.status == "lost"
                and (cases.device == "cuda" or not at_head)
                and result.problem.startswith(NO_KERNEL)
            ):
                continue  # An op may lack a kernel for the GPU, and an older build may lack the op.
            (shown.head if at_head else shown.base).results[result.id] = result
            if result.status == "lost":
                shown.lost = shown.lost or f"{where}{result.problem}"
            elif result.status == "incorrect":
                shown.wrong[result.id] = cases.only([by_id[result.id]])
            if result.watched and cases.device == "cpu":
                shown.nearest.append((len(result.watched), cases.only([by_id[result.id]])))
        shown.nearest = sorted(shown.nearest, key=lambda entry: -entry[0])[:_NEAREST_KEPT]

    def _run(self, work: list[Cases]) -> None:
        scope, host = self.planner.scope, self.planner.host
        with ThreadPoolExecutor(1) as beside:
            later = self.base and beside.submit(self._on_base, self.base, work)
            at_head = check_all(self.head, work, scope, self.reach.watched, host, "Checking")
        for cases, checked in zip(work, at_head, strict=True):
            self._keep(cases, checked, at_head=True)
        for cases, checked in zip(work, later.result(), strict=True) if later else ():
            self._keep(cases, checked, at_head=False)

    def _share_for_the_gpu(self, work: list[Cases]) -> Iterator[Cases]:
        """Each functional op's first cases, and only those that the CPU has shown to be valid and right."""
        firsts = {cases.subject: cases for cases in reversed(work) if is_op(cases.subject) and cases.device == "cpu"}
        for name, cases in firsts.items():
            results = self.shown[name].head.results
            if not is_variant(name) and not any(name.endswith("@cuda") for name in results):
                right = (
                    c
                    for c in cases.cases
                    if c["id"] in results and results[c["id"]].status in ("correct", "communicates")
                )
                yield replace(cases.only(case | {"id": f"{case['id']}@cuda"} for case in right), device="cuda")

    def run(self, chosen: Round) -> None:
        work = list(self._steps(chosen))
        self._run(work)
        if self.has_gpu:
            self._run([cases for cases in self._share_for_the_gpu(work) if cases.cases])
        for target in chosen:
            results = self.shown[target.subject.name].head.results.values()
            target.observe({line for result in results for line in result.watched}, self.reach.edited)

    def _is_unreached(self) -> bool:
        return any(line not in self.executed_at_head for line in self.reach.watched[: self.reach.edited])

    def mutate_toward_the_unreached(self, targets: list[Target]) -> Iterator[None]:
        """Varies the cases that came nearest to an edited statement that none has executed. Yields after each round."""
        for round_number in range(_MUTATION_ROUNDS):
            near = [target for target in targets if (own := self.shown.get(target.subject.name)) and own.nearest]
            if not (near and self._is_unreached()):
                return
            work = []
            for target in sorted(near, key=lambda target: -len(target.path))[:_MUTATED_SUBJECTS]:
                shown = self.shown[target.subject.name]
                parents = [cases for _, cases in shown.nearest]
                programs = {name: program for cases in parents for name, program in cases.programs.items()}
                together = replace(parents[0], cases=[cases.cases[0] for cases in parents], programs=programs)
                count = max(1, _MUTANTS_MILLISECONDS // target.subject.workload.milliseconds)
                with contextlib.suppress(TaskFailed):  # A plain op crashed on a mutant. No planned work is lost.
                    mutants = self.planner.mutate(together, count, self.planner.scope.seed + round_number)
                    work.append(mutants.only(case for case in mutants.cases if case["id"] not in shown.head.results))
                    shown.planned, shown.ran = shown.planned + len(work[-1].cases), shown.ran + len(work[-1].cases)
            self._run([cases for cases in work if cases.cases])
            yield

    def find_missing_rules(self, targets: list[Target]) -> None:
        """Only where the whole plan ran: a rule must hold on every call."""
        ran_whole = {
            target: target.steps
            for target in targets
            if is_op(name := target.subject.name) and (own := self.shown.get(name)) and target.steps
            if own.ran >= own.planned and not own.lost
        }
        plans = self._plans(ran_whole)
        longer = [target.subject for target in ran_whole]
        longer = [own for own in longer if own.cases_once_registered > own.workload.cases]
        plans |= self.planner.plan({own.name: own.cases_once_registered for own in longer})

        def search(name: str) -> None:
            shown, plan, found = self.shown[name], plans[name], dict[tuple[str, ...], dict[str, str]]()
            for side in (shown.head, shown.base) if isinstance(plan, Plan) else ():
                lacking = tuple(name for name, result in side.results.items() if result.lacks_a_rule)
                try:
                    if lacking and lacking not in found and isinstance(plan, Plan):
                        found[lacking] = self.head.run(
                            FindMissing(plan.cases, list(lacking), self.planner.scope), plan.cases.device
                        )
                except TaskFailed as failure:
                    self.notes.append(f"The search for missing rules of {name} failed: {failure}")
                    shown.head.missing = shown.base.missing = {}
                    return
                side.missing = found.get(lacking, {})

        list(each_done(search, list(plans), "Looking for missing rules", self.planner.host))
