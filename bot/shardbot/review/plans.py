"""Each subject's cases, planned once from the build's plain ops and cached, for both trees to run unchanged."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from shardbot.review.catalog import Catalog
from shardbot.review.library import OwnPlanner
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed, parse, surviving_crashes
from shardbot.runner.validator import Validator
from shardbot_validator.names import family
from shardbot_validator.results import Cases, Json, Plan
from shardbot_validator.scope import Device, Scope
from shardbot_validator.subjects import is_op
from shardbot_validator.tasks import Mutate, PlanCases

PLANNING_CODE = ("cases/**/*.py", "internals/ops.py", "placement.py", "subjects.py", "names.py")
_CASES_PER_TASK = 720


@dataclass(frozen=True, kw_only=True)
class Planner:
    catalogs: Sequence[Catalog]
    """The base's, then the head's if its samples may differ. The last one plans."""
    scope: Scope
    host: Host
    asked: Collection[str] = ()
    """The OpInfos that were named."""
    on_gpu: Validator | None = None
    """Plans the ops that run nowhere else."""
    own: OwnPlanner | None = None

    def _key(self, subject: str, device: Device) -> object:
        asked = sorted(self.asked) if self.scope.profile == "pytorch" else ()
        return "plan", [catalog.key for catalog in self.catalogs], self.scope, asked, subject, device

    def _calls(self, ops: list[str]) -> dict[str, list[Json]]:
        merged: dict[str, list[Json]] = {}
        for catalog in self.catalogs:
            for name, calls in catalog.calls(ops, [name for name in self.asked if name in catalog.opinfos]).items():
                known = merged.get(name, [])
                merged[name] = known + [call for call in calls if call not in known]
        return merged

    def plan(self, counts: Mapping[str, int], device: Device = "cpu") -> dict[str, Plan | TaskFailed]:
        """At least the first `counts[subject]` cases of each subject, or all that it has."""
        own = self.own.plan(counts) if self.own and device == "cpu" else {}
        return own | self._from_samples({subject: counts[subject] for subject in counts if subject not in own}, device)

    def _from_samples(self, counts: Mapping[str, int], device: Device) -> dict[str, Plan | TaskFailed]:
        cache = Cache(self.host.cache, PLANNING_CODE)
        stored = {subject: cache.get(self._key(subject, device)) for subject in counts}
        cached = {subject: parse(Plan, plan) for subject, plan in stored.items() if plan}
        plans: dict[str, Plan | TaskFailed] = {
            subject: plan
            for subject, plan in cached.items()
            if plan.is_whole or len(plan.cases.cases) >= counts[subject]
        }
        if not (missing := [subject for subject in counts if subject not in plans]):
            return plans
        calls = self._calls([subject for subject in missing if is_op(subject)])

        def plan(batch: list[str]) -> dict[str, Plan]:
            recorded = {subject: calls.get(family(subject), []) for subject in batch if is_op(subject)}
            task = PlanCases({subject: counts[subject] for subject in batch}, recorded, self.scope, device, [])
            if device == "cuda" and (gpu := self.on_gpu):
                return gpu.run(task, device)
            return surviving_crashes(lambda crashing: self.catalogs[-1].server().run(replace(task, crashing=crashing)))

        size = max(
            1, _CASES_PER_TASK * len(missing) // sum(min(counts[subject], _CASES_PER_TASK) for subject in missing)
        )
        plans |= self.catalogs[-1].in_batches(
            "Planning cases", missing, size * (1 + 15 * (self.scope.profile == "pytorch")), plan
        )
        for subject in missing if device == "cpu" else ():  # The GPU's server runs the tree's own code.
            if isinstance(plans[subject], Plan) and not any(catalog.failures for catalog in self.catalogs):
                cache.put(self._key(subject, device), plans[subject])
        return plans

    def mutate(self, near: Cases, count: int, seed: int) -> Cases:
        return self.catalogs[-1].server().run(Mutate(near, count, seed))
