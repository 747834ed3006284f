"""Records the aten calls that OpInfo's samples make, forward and backward."""

import contextlib
import functools
import itertools
import pkgutil
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shardbot_validator.cases.calls import Call, leaves, map_tensors
from shardbot_validator.cases.values import distinct, on_grid
from shardbot_validator.names import family, is_backward

# The default sizes split evenly over 2 ranks; over 3 or 4 they give uneven, size-1 and empty shards.
_SIZES = {"default": {"L": 8, "M": 6, "S": 4, "XS": 2}, "pytorch": {"L": 24, "M": 12, "S": 4, "XS": 2}}
_SIZED_MODULES = ("torch.testing._internal.opinfo.core", "torch.testing._internal.common_methods_invocations")
_UNSAFE_TO_RESIZE = ("_segment_reduce",)  # Its samples hard-code lengths, and its kernel trusts them.
_MAX_SAMPLES = 150
_MAX_BACKWARD_SAMPLES = 30
_MAX_ELEMENTS = 3000
_CALLS_OF_CENTRAL_OP = 24
_CALLS_OF_OTHER_OP = 3
_NOT_STORED = ("device", "generator", "pin_memory")


def _op_db() -> Any:
    return pkgutil.resolve_name(f"{_SIZED_MODULES[1]}:op_db")


def load() -> None:
    """Import once, in the server, what each recording would import lazily."""
    torch.set_num_threads(1)
    _op_db()
    calls_made_by(lambda: torch.ones(2, requires_grad=True).sin(), backward=True)


def opinfo_families() -> dict[str, list[str]]:
    """Each OpInfo name, with the families of ops that it is written for."""
    families: dict[str, set[str]] = defaultdict(set)
    for info in _op_db():
        families[info.name] |= _own_families(info)
    return {name: sorted(families[name]) for name in sorted(families)}


def _own_families(info: Any) -> set[str]:
    return {family(f"aten.{name}") for name in (info.name.rpartition(".")[2], info.aten_name or info.name)}


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = (parameter.name for parameter in op._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        call = Call(op, {name: value for name, value in given.items() if name not in _NOT_STORED})
        if call.tensors and all(tensor.layout == torch.strided for tensor in call.tensors):
            self.calls.append(
                call.with_tensors(t.detach().clone() for t in call.tensors) if op._schema.is_mutable else call
            )
        return op(*args, **(kwargs or {}))


def calls_made_by(function: Callable[[], Any], *, backward: bool = False) -> tuple[list[Call], list[Call]]:
    """The calls of `function`, and of its gradient. None if it raises."""
    forward, reverse = _Recorder(), _Recorder()
    try:
        with forward:
            result = function()
    except Exception:
        return [], []
    outputs = [out for out in leaves(result) if torch.is_tensor(out) and out.requires_grad]
    if backward and outputs:
        with contextlib.suppress(Exception):
            cotangents = [_cotangent(out.shape, out.dtype).to(out.device) for out in outputs]
            with reverse:
                torch.autograd.backward(outputs, cotangents)
    return [call for call in forward.calls if call.op != torch.ops.aten.detach.default], reverse.calls


@functools.lru_cache
def _cotangent(shape: tuple[int, ...], dtype: Any) -> Any:
    return distinct(shape, dtype, random.Random(0))


def _bound(info: Any, sample: Any) -> Callable[[], Any]:
    return functools.partial(info.op, sample.input, *sample.args, **sample.kwargs)


def _features(call: Call) -> set[str]:
    described = {name: map_tensors(lambda t: (t.ndim, 1 in t.shape), value) for name, value in call.given.items()}
    same_shape = len({tensor.shape for tensor in call.tensors}) == 1
    return {f"{name}={value}" for name, value in described.items()} | {f"same shape: {same_shape}"}


def most_varied(calls: list[Call], count: int) -> list[Call]:
    """Greedily, the calls that add the most unseen argument values and ranks; shardable ones first."""
    left = {call: _features(call) for call in calls}
    shardable = {call: min(3, sum(size > 1 for size in max(call.tensors, key=torch.numel).shape)) for call in calls}
    chosen: list[Call] = []
    seen: set[str] = set()
    while left and len(chosen) < count:
        best = max(left, key=lambda call: len(left[call] - seen) + shardable[call] - call.elements / 500)
        seen |= left.pop(best)
        chosen.append(best)
    return chosen


def _samples(info: Any, dtype: str | None, backward: bool) -> Any:
    supported = info.supported_dtypes("cpu") or info.supported_dtypes("cuda")
    preferred = [getattr(torch, dtype)] if dtype else [torch.float32, torch.int64, torch.complex64, torch.bool]
    for choice in preferred:
        if choice in supported:
            torch.manual_seed(0)
            differentiable = backward and info.supports_autograd and choice.is_floating_point
            with contextlib.suppress(Exception):  # Some generators assume OpInfo's usual sizes, part way through.
                yield from info.sample_inputs("cpu", choice, requires_grad=differentiable)
            return


def _stored(calls: list[Call]) -> list[dict[str, Any]]:
    stored = []
    for call in calls:
        with contextlib.suppress(TypeError, RuntimeError):
            stored.append(call.with_tensors(on_grid(tensor.detach()) for tensor in call.tensors).to_json())
    return stored


def _record_for_peer(infos: list[Any], dtype: str | None, max_samples: int | None, composite: bool) -> dict[str, Any]:
    calls = defaultdict(list)
    for info in infos:
        for sample in itertools.islice(_samples(info, dtype or "float32", False), max_samples):
            forward, _ = calls_made_by(_bound(info, sample))
            for call in forward if composite or len(forward) == 1 else ():
                if all(tensor.numel() for tensor in call.tensors):
                    calls[str(call.op)].append(call)
    return {op: {"calls": _stored(made), "named": True} for op, made in calls.items()}


def _record(infos: list[Any]) -> dict[str, Any]:
    calls: dict[str, dict[str, Call]] = defaultdict(dict)
    named = set()
    for info in infos:
        for index, sample in enumerate(itertools.islice(_samples(info, None, True), _MAX_SAMPLES)):
            backward = index < _MAX_BACKWARD_SAMPLES or index % 5 == 0
            forward, reverse = calls_made_by(_bound(info, sample), backward=backward)
            named |= {str(call.op) for call in forward} | {str(c.op) for c in reverse if is_backward(str(c.op))}
            for call in forward + reverse:
                made = calls[str(call.op)]
                if len(made) < _MAX_SAMPLES and 0 < call.elements <= _MAX_ELEMENTS:
                    made.setdefault(call.signature, call)
    recorded = {}
    for op, made in calls.items():
        central = family(op) in _own_families(infos[0]) or is_backward(op) or (len(named) <= 4 and op in named)
        count = _CALLS_OF_CENTRAL_OP if central else _CALLS_OF_OTHER_OP
        recorded[op] = {"calls": _stored(most_varied(list(made.values()), count)), "named": op in named}
    return recorded


def record(
    names: list[str], profile: str, dtype: str | None, max_samples: int | None, allow_composite: bool
) -> dict[str, Any]:
    """For each OpInfo name and each op that it reaches: its `calls`, and whether it is `named`.

    A name selects its forward and backward ops, and not the ordinary ops that compute its gradient.
    """
    for module in _SIZED_MODULES:
        vars(pkgutil.resolve_name(module)).update(_SIZES[profile])
    infos = {name: [info for info in _op_db() if info.name == name and name not in _UNSAFE_TO_RESIZE] for name in names}
    if profile == "pytorch":
        return {name: _record_for_peer(infos[name], dtype, max_samples, allow_composite) for name in names}
    return {name: _record(infos[name]) for name in names}
