"""Finds the ops that an op's decomposition calls, step by step. Which of them have rules is for the bot to know."""

import contextlib
import itertools
from collections import defaultdict
from typing import Any

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.selection import Selector
from shardbot_validator.internals import ops
from shardbot_validator.protocol.results import Json
from shardbot_validator.protocol.scope import Scope

_MAX_DEPTH = 6
_SAMPLES = _VARIED_CALLS = 3


class _Tracer:
    def __init__(self) -> None:
        self.calls: dict[str, set[str]] = defaultdict(set)
        self._open: list[Any] = []
        self._traced: set[str] = set()

    def decompose(self, op: Any, args: Any, kwargs: Any) -> None:
        form = repr((op, ops.map_tensors(lambda tensor: (tensor.ndim, tensor.dtype), (args, kwargs))))
        if form in self._traced or op in self._open or len(self._open) == _MAX_DEPTH:
            return
        self._traced.add(form)
        self._open.append(op)
        for decomposition in (ops.decompositions().get(op), op.decompose if ops.is_composite(op) else None):
            copies = ops.map_tensors(lambda tensor: tensor.clone(), args)
            with contextlib.suppress(Exception), ops.Intercepting(self._note):  # DTensor would get no further either.
                if decomposition:
                    decomposition(*copies, **kwargs)
        self._open.pop()

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.calls[str(self._open[-1])].add(str(op))
        if op.namespace == "aten":
            self.decompose(op, args, kwargs)
        return op(*args, **kwargs)


def trace(recorded: dict[str, list[Json]]) -> dict[str, dict[str, list[str]]]:
    traced = {}
    for op, calls in recorded.items():
        tracer, selector = (
            _Tracer(),
            Selector(ops.overload(op), list(map(Call.from_json, calls)), Scope(max_samples=_SAMPLES), "cpu"),
        )
        for chosen in [*selector.samples, *itertools.islice(selector.pairs(), _VARIED_CALLS)]:
            call = chosen.program.call
            tracer.decompose(call.op, *call.arguments(call.tensors))
        traced[op] = {caller: sorted(called) for caller, called in tracer.calls.items()}
    return traced
