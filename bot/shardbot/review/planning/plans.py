"""Each subject's cases, planned once from the build's plain ops and cached, for both trees to run unchanged."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from shardbot.review.planning.library import OwnPlanner
from shardbot.review.planning.samples import Samples
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed, parse
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.names import family
from shardbot_validator.protocol.results import Cases, Json, Plan
from shardbot_validator.protocol.scope import Device, Scope
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import Mutate, PlanCases, Record

_CASES_PER_TASK = 720
_UNVARIED_OPS_PER_TASK = 16


@dataclass(frozen=True, kw_only=True)
class Planner:
    samples: Sequence[Samples]
    """The base's, then the head's if they may differ. The last one's server plans."""
    scope: Scope
    host: Host
    asked: Collection[str]
    """The OpInfos that were named."""
    head: Validator
    """Plans the ops that run only on a GPU."""
    own: OwnPlanner

    def _key(self, subject: str, device: Device) -> object:
        asked = () if self.scope.profile.varies_samples else sorted(self.asked)
        return "plan", [samples.key for samples in self.samples], self.scope, asked, subject, device

    def _calls(self, ops: list[str]) -> dict[str, list[Json]]:
        merged: dict[str, list[Json]] = {}
        for samples in self.samples:
            asked = [name for name in self.asked if name in samples.opinfos]
            for name, calls in samples.calls(ops, asked, at_a_glance=self.scope.at_a_glance).items():
                known = merged.get(name, [])
                merged[name] = known + [call for call in calls if call not in known]
        return merged

    def _subjects_per_task(self, counts: Collection[int]) -> int:
        if not self.scope.profile.varies_samples:
            return _UNVARIED_OPS_PER_TASK
        return _CASES_PER_TASK * len(counts) // sum(min(count, _CASES_PER_TASK) for count in counts)

    def plan(self, counts: Mapping[str, int], device: Device = "cpu") -> dict[str, Plan | TaskFailed]:
        """At least the first `counts[subject]` cases of each subject, or all that it has."""
        own = self.own.plan(counts) if device == "cpu" else {}
        return own | self._from_samples({subject: counts[subject] for subject in counts if subject not in own}, device)

    def _from_samples(self, counts: Mapping[str, int], device: Device) -> dict[str, Plan | TaskFailed]:
        cache = Cache(self.host.cache, Record, PlanCases)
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
            task = PlanCases({subject: counts[subject] for subject in batch}, recorded, self.scope, device)
            return self.head.run(task, device) if device == "cuda" else self.samples[-1].server().run(task)

        size = self._subjects_per_task([counts[subject] for subject in missing])
        plans |= self.samples[-1].in_batches("Planning cases", missing, size, plan)
        for subject in missing if device == "cpu" else ():  # The GPU's server runs the tree's own code.
            if isinstance(plans[subject], Plan) and not any(samples.failures for samples in self.samples):
                cache.put(self._key(subject, device), plans[subject])
        return plans

    def glance(self, counts: Mapping[str, int]) -> dict[str, Plan | TaskFailed]:
        """A few cases of each op. They are not the start of its plan, which would cost ten times as much."""
        return replace(self, scope=replace(self.scope, at_a_glance=True)).plan(counts)

    def mutate(self, near: Cases, count: int, seed: int) -> Cases:
        return self.samples[-1].server().run(Mutate(near, count, seed))
