"""Sees what DTensor does with the inputs of one op, as a case runs."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.internals import attribute, private
from shardbot_validator.internals.dtensor import placements_of
from shardbot_validator.internals.ops import tree_leaves
from shardbot_validator.internals.running import Watching
from shardbot_validator.protocol.placement import PLAIN, Placements, R
from shardbot_validator.server.marks import PACKAGE

_REDISTRIBUTE = f"{PACKAGE}._redistribute:redistribute_local_tensor"


@dataclass
class Observed:
    """One call. Each list has an entry for each tensor."""

    given: list[Placements]
    ran_on: list[Placements]
    gave: list[Placements]


class Observer:
    """Notes the last call of `op` on the first rank. `last` stays None where a name has moved, or the call raises."""

    def __init__(self, op: Any) -> None:
        self._op, self._on_this_rank = op, threading.local()
        self.last: Observed | None = None

    def _call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op != self._op or torch.distributed.get_rank() != 0:
            return op(*args, **kwargs)
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        given = [placements_of(tensor) if isinstance(tensor, DTensor) else (PLAIN,) for tensor in tensors]
        pieces = [attribute(tensor, "_local_tensor") if isinstance(tensor, DTensor) else tensor for tensor in tensors]
        moves: list[tuple[Any, Any, list[Any]]] = []
        self.last, self._on_this_rank.moves = None, moves
        result = op(*args, **kwargs)
        ran_on = list(given)
        for source, result_of_move, (*_, target) in moves:
            for at in (at for at, piece in enumerate(pieces) if piece is source):
                pieces[at], ran_on[at] = result_of_move, placements_of(target)
        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        self.last = Observed(given, ran_on, [placements_of(o) if isinstance(o, DTensor) else (R,) for o in outputs])
        return result

    def _noting(self, redistribute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(redistribute)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result, given = redistribute(*args, **kwargs), [*args, *kwargs.values()]
            specs = [own for own in given if hasattr(own, "placements")]
            getattr(self._on_this_rank, "moves", []).append((next(filter(torch.is_tensor, given)), result, specs))
            return result

        return noted

    def on_a_rank(self) -> contextlib.AbstractContextManager[Any]:
        return Watching(
            lambda op, args, kwargs, on_dtensors: self._call(op, args, kwargs) if on_dtensors else op(*args, **kwargs)
        )

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Around the run of all ranks. Raises Moved."""
        original = private(_REDISTRIBUTE)
        scopes = [vars(module) for name, module in list(sys.modules.items()) if name.startswith(PACKAGE)]
        holders = [(scope, name) for scope in scopes for name, value in scope.items() if value is original]
        for scope, name in holders:
            scope[name] = self._noting(original)
        try:
            yield
        finally:
            for scope, name in holders:
                scope[name] = original
