"""Records the aten calls that OpInfo's samples make, forward and backward."""

import contextlib
import functools
import inspect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.values import distinct, on_grid
from shardbot_validator.internals import ops
from shardbot_validator.protocol.names import family, is_backward
from shardbot_validator.protocol.scope import Scope

# The default sizes split evenly over 2 ranks; over 3 or 4 they give uneven, size-1 and empty shards.
_UNSAFE_TO_RESIZE = ("_segment_reduce",)  # Its samples hard-code lengths, and its kernel trusts them.
_MAX_SAMPLES = 150
_GLANCED_AT = (0, 1, 2, 4, 7, 12, 20)
_MAX_BACKWARD_SAMPLES = 30
_MAX_ELEMENTS = 3000
_CALLS_OF_CENTRAL_OP = 24
_CALLS_OF_OTHER_OP = 3
_NOT_STORED = ("device", "generator", "pin_memory")


def prove_backward_is_recorded() -> None:
    """Recording leaves out samples that raise, so it would not notice that every backward pass does."""
    weight = torch.ones(2, requires_grad=True)
    recorder = _Recorder()
    result = weight.tanh().sum()
    with recorder.mode:
        result.backward()
    if not any(is_backward(str(call.op)) for call in recorder.calls):
        raise RuntimeError("no backward op was recorded")


def load() -> dict[str, list[str]]:
    """Imports once, in the server, what each recording would import lazily."""
    prove_backward_is_recorded()
    families: dict[str, set[str]] = defaultdict(set)
    for info in ops.opinfos():
        families[info.name] |= _own_families(info)
    return {name: sorted(families[name]) for name in sorted(families)}


def _own_families(info: Any) -> set[str]:
    return {family(f"aten.{name}") for name in (info.name.rpartition(".")[2], info.aten_name or info.name)}


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.mode = ops.Intercepting(self._note)

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = dict(zip(ops.parameters(op), args, strict=False)) | kwargs
        call = Call(op, {name: value for name, value in given.items() if name not in _NOT_STORED})
        if call.tensors and all(tensor.layout == torch.strided for tensor in call.tensors):
            self.calls.append(
                call.with_tensors(t.detach().clone() for t in call.tensors) if ops.is_mutable(op) else call
            )
        return op(*args, **kwargs)


def calls_made_by(function: Callable[[], Any], *, backward: bool = False) -> tuple[list[Call], list[Call]]:
    """The calls of `function`, and of its gradient. None if it raises."""
    forward, reverse = _Recorder(), _Recorder()
    try:
        with forward.mode:
            result = function()
    except Exception:
        return [], []
    outputs = [out for out in ops.tree_leaves(result) if torch.is_tensor(out) and out.requires_grad]
    if backward and outputs:
        with contextlib.suppress(Exception):
            cotangents = [_cotangent(out.shape, out.dtype).to(out.device) for out in outputs]
            with reverse.mode:
                torch.autograd.backward(outputs, cotangents)
    return [call for call in forward.calls if call.op != torch.ops.aten.detach.default], reverse.calls


@functools.lru_cache
def _cotangent(shape: tuple[int, ...], dtype: Any) -> Any:
    return distinct(shape, dtype, random.Random(0))


def _bound(info: Any, sample: Any) -> Callable[[], Any]:
    return functools.partial(info.op, sample.input, *sample.args, **sample.kwargs)


def _features(call: Call) -> set[str]:
    described = {name: ops.map_tensors(lambda t: (t.ndim, 1 in t.shape), value) for name, value in call.given.items()}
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
            stored.append(call.with_tensors(on_grid(tensor.detach()).contiguous() for tensor in call.tensors).json)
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


def _record(infos: list[Any], *, at_a_glance: bool) -> dict[str, Any]:
    calls: dict[str, dict[str, Call]] = defaultdict(dict)
    named = set()
    for info in infos:
        most = max(_GLANCED_AT) + 1 if at_a_glance else _MAX_SAMPLES
        for index, sample in enumerate(itertools.islice(_samples(info, None, True), most)):
            if at_a_glance and index not in _GLANCED_AT:
                continue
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
        count = math.isqrt(count) if at_a_glance else count
        recorded[op] = {"calls": _stored(most_varied(list(made.values()), count)), "named": op in named}
    return recorded


def record(names: list[str], scope: Scope, allow_composite: bool) -> dict[str, Any]:
    """A name selects its forward and backward ops, and not the ordinary ops that compute its gradient."""
    prove_backward_is_recorded()
    # OpInfo seeds every sample, and seeding a GPU that is not there takes longer than making one.
    torch.manual_seed = torch.default_generator.manual_seed
    inspect.stack = lambda context=1: []  # It also looks for the running test, and would read each caller's source.
    ops.resize_opinfo_samples(dict(zip(("L", "M", "S", "XS"), scope.profile.sample_sizes, strict=True)))
    usable = [info for info in ops.opinfos() if info.name not in _UNSAFE_TO_RESIZE]
    infos = {name: [info for info in usable if info.name == name] for name in names}
    if not scope.profile.varies_samples:
        return {name: _record_for_peer(infos[name], scope.dtype, scope.max_samples, allow_composite) for name in names}
    return {name: _record(infos[name], at_a_glance=scope.at_a_glance) if infos[name] else {} for name in names}
