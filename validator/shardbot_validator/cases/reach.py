"""Finds the ops whose rules an op depends on through its decomposition."""

import contextlib
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from shardbot_validator.cases.calls import Call, map_tensors, overload
from shardbot_validator.cases.selection import Selector
from shardbot_validator.registry import is_composite
from shardbot_validator.scope import Scope


class _Tracer(TorchDispatchMode):  # type: ignore[misc]
    """Follows decompositions as DTensor does: down to the first op that has a rule."""

    def __init__(self, ruled: set[str]) -> None:
        super().__init__()
        self.reached: set[str] = set()
        self._ruled = ruled
        self._depth = 0

    def decompose(self, op: Any, args: Any, kwargs: Any) -> None:
        decompositions = [decomposition_table.get(op), op.decompose if is_composite(op) else None]
        self._depth += 1
        for decomposition in filter(None, decompositions if self._depth < 8 else ()):
            with contextlib.suppress(Exception), self:
                decomposition(*map_tensors(_copy, args), **kwargs)
        self._depth -= 1

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reached.add(str(op))
        if str(op) not in self._ruled:
            self.decompose(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def _copy(tensor: Any) -> Any:
    with torch._C._DisableTorchDispatch():
        return tensor.clone()


def reach(
    recorded: dict[str, list[dict[str, Any]]], ruled: list[str], scope: dict[str, Any], crashing: list[str]
) -> dict[str, list[str]]:
    """For each op, given its family's calls, the ops that its decomposition reaches on the calls it is checked on."""
    reached = {}
    for op, calls in recorded.items():
        tracer, shapes = _Tracer(set(ruled)), set()
        for chosen in Selector(overload(op), Scope(**scope), crashing).choose([Call.from_json(call) for call in calls]):
            call = chosen.program.call
            if call.signature not in shapes:
                shapes.add(call.signature)
                tracer.decompose(call.op, *call.arguments(call.tensors))
        reached[op] = sorted(tracer.reached - {op})
    return reached
