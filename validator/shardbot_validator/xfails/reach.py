"""Records which ops each OpInfo would send to DTensor.

It runs plain tensors, and expands every decomposition whether or not DTensor would use it. The result therefore
holds for any DTensor, and one recording serves every base with the same OpInfos.
"""

import contextlib
import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from shardbot_validator.xfails import loading

MAX_SAMPLES = 100
EXPANSIONS_PER_OP = 4


def _signature(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value) if isinstance(value, int | float | str | torch.dtype | None) else type(value).__name__


def _kind(value: object) -> object:
    """As much of an argument as a decomposition is likely to branch on."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim == 0, value.numel() == 0
    return _signature(value) if not isinstance(value, int | float) or value in (0, 1, 2) else type(value)


class _Decompositions:
    def __init__(self) -> None:
        self.parts: defaultdict[str, set[str]] = defaultdict(set)
        self.expansions: Counter[object] = Counter()
        self._seen: set[object] = set()

    def expand(self, op: Any, args: Any, kwargs: Any) -> None:
        """Trace `op`'s decomposition on meta tensors, as DTensor does, once for each kind of call."""
        decompose = decomposition_table.get(op) or (op.decompose if op._can_decompose() else None)
        if decompose is None or self.expansions[op] >= EXPANSIONS_PER_OP:
            return
        leaves = pytree.tree_leaves((args, kwargs))
        kind = (op, *map(_kind, leaves))
        if kind in self._seen:
            return
        self._seen.add(kind)
        self.expansions[op] += 1
        with contextlib.suppress(Exception):
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), (args, kwargs)
            )
            with _Recorder(self.parts[str(op)], self):
                decompose(*args, **kwargs)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, calls: set[str], decompositions: _Decompositions) -> None:
        super().__init__()
        self._calls, self._decompositions = calls, decompositions

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls.add(str(func))
        self._decompositions.expand(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def record(tests: Sequence[str]) -> dict[str, Any]:
    """The reach of these tests' OpInfos, and the ops in each decomposition that was met."""
    decompositions = _Decompositions()
    opinfos = {}
    for name in tests:
        parameters = loading.tests[name].parameters
        decompositions.expansions.clear()
        opinfos[parameters["op"].full_name] = _record(
            parameters["op"], parameters.get("dtype") or torch.float32, decompositions
        )
    return {"opinfos": opinfos, "decompositions": {op: sorted(parts) for op, parts in decompositions.parts.items()}}


def _record(op: Any, dtype: Any, decompositions: _Decompositions) -> dict[str, Any]:
    def calls_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> frozenset[str]:
        calls: set[str] = set()
        with contextlib.suppress(Exception), _Recorder(calls, decompositions):
            function(*args, **kwargs)
        return frozenset(calls)

    paths: set[frozenset[str]] = set()
    compiled: set[str] = set()
    backward: set[str] = set()
    samples: list[object] = []
    torch.manual_seed(0)
    with contextlib.suppress(Exception):  # The file's sample sizes break some generators part of the way through.
        for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=True), MAX_SAMPLES):
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            samples.append([*map(_signature, pytree.tree_leaves((args, kwargs))), *kwargs])
            if (path := calls_of(op.op, *args, **kwargs)) in paths:
                continue
            paths.add(path)
            with contextlib.suppress(Exception):
                outputs = [x for x in pytree.tree_leaves(op.op(*args, **kwargs)) if getattr(x, "requires_grad", False)]
                backward |= calls_of(torch.autograd.backward, outputs, [torch.ones_like(x) for x in outputs])
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            with enable_python_dispatcher():  # As Dynamo runs an op; AOTAutograd then functionalizes it.
                compiled |= calls_of(op.op, *args, **kwargs) | calls_of(dispatch_functionalize(op.op), *args, **kwargs)
    calls = {"eager": set().union(*paths), "compiled": compiled, "backward": backward}
    return {
        "calls": {mode: sorted(ops) for mode, ops in calls.items()},
        "sample_count": len(samples),
        "sample_digest": hashlib.sha256(repr(samples).encode()).hexdigest()[:16],
    }
