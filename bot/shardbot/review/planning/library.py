"""The ops of the library that `--load` names: which were asked for, and their cases.

They are planned in the head, which alone has imported the library, and never cached: it may import any other file.
"""

import fnmatch
import functools
from collections.abc import Iterable, Mapping

from shardbot.errors import UsageError
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.examples import Examples, RaisingBackward
from shardbot_validator.protocol.names import packet
from shardbot_validator.protocol.results import Library, Plan
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.protocol.tasks import PlanOwnCases, RecordExamples, TryBackward


def own_ops(typed: str, load: str, library: Library) -> dict[str, str]:
    """The library's overloads that a name stands for, each with the name that requires it. `load` is all its rules."""
    if typed == load:
        if not library.rules:
            raise UsageError(f"importing {load} registers no sharding rule")
        return {op: op for op in library.rules}
    name = typed.removeprefix("torch.ops.").replace("::", ".")
    spellings = {op: (op, packet(op), op.partition(".")[2], op.split(".")[1]) for op in library.ops}
    found = [op for op, own in spellings.items() if fnmatch.filter(own, name)]
    return dict.fromkeys([op for op in found if op in library.rules] or found, typed)


class OwnPlanner:
    def __init__(self, head: Validator, library: Library, scope: Scope, host: Host) -> None:
        self._head, self._library, self._scope, self._host = head, library, scope, host
        self._plan = functools.cache(self._plan_anew)

    @functools.cached_property
    def examples(self) -> dict[str, Examples]:
        try:
            return self._head.run(RecordExamples())
        except TaskFailed as failure:
            raise TaskFailed(f"the library has no samples: {failure}") from failure

    def of(self, ops: Iterable[str]) -> dict[str, Examples]:
        return {op: self.examples[op] for op in ops if op in self._library.ops and op in self.examples}

    def with_backward_ops(self, asked: dict[str, str]) -> dict[str, str]:
        """Each op with the name that requires it. Those that a backward calls are required by their own."""
        return {op: op for own in self.of(asked).values() for op in own.backward_ops} | asked

    def raising_backward(self, op: str) -> RaisingBackward | None:
        own = self.examples[op]
        return own.raising or (self._head.run(TryBackward(own.differentiated)) if own.differentiated else None)

    def _plan_anew(self, op: str, count: int) -> Plan | TaskFailed:
        try:
            return self._head.run(PlanOwnCases(op, self.examples.get(op, Examples()), count, self._scope))
        except TaskFailed as failure:
            return failure

    def plan(self, counts: Mapping[str, int]) -> dict[str, Plan | TaskFailed]:
        """Leaves out the ops of others, and an aten op that it has no call for: OpInfo has."""
        if not (own := [op for op in counts if op in self._library.ops]):
            return {}
        _ = self.examples  # Once, and not in each thread.
        plans = each_done(lambda op: self._plan(op, counts[op]), own, "Planning cases", self._host)
        return {
            op: plan
            for op, plan in plans
            if not op.startswith("aten.") or (isinstance(plan, Plan) and plan.cases.cases)
        }
