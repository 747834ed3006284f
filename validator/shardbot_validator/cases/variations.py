"""Varies one thing about a call at a time, guided by its schema. The plain op decides which results are valid."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from shardbot_validator.cases.calls import Call
from shardbot_validator.cases.deriving import promotes_nothing, type_of
from shardbot_validator.cases.values import distinct, generator, is_signed, resized
from shardbot_validator.names import is_backward

Focus = Literal["shards", "partials", "both", "everything"]
_DTYPES = (torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
_NEVER_VARIED = ("non_blocking", "sparse", "sparse_grad", "unsafe", "implicit", "dropout_p", "return_debug_mask")
_STRINGS = {"rounding_mode": (None, "floor", "trunc"), "approximate": ("none", "tanh")}


@dataclass(frozen=True)
class Variant:
    call: Call
    focus: Focus = "both"
    """Which placements the change is likely to matter for."""
    before: Call | None = None
    """The same tensors with one other argument: a call to warm the sharding cache with."""


def _is_dim(name: str) -> bool:
    return name.startswith(("dim", "axis")) or name.endswith(("_dim", "_dims"))


def vary_dims(call: Call, rng: random.Random) -> Iterator[Variant]:
    ndim = max((tensor.ndim for tensor in call.tensors), default=0)
    for name, parameter in call.parameters.items():
        if not _is_dim(name) or type_of(parameter) not in ("int", "List[int]"):
            continue
        value = call.value(name)
        if is_backward(str(call.op)):
            # Only the spelling may change: another dim would not fit the saved tensors.
            sizes = call.given.get("input_sizes")
            rank = len(sizes) if sizes else ndim
            options: list[Any] = (
                [value - rank if value >= 0 else value + rank] if isinstance(value, int) and rank else []
            )
        elif type_of(parameter) == "int":
            options = [-1, 0, 1, -ndim, -2, ndim - 1, ndim, -ndim - 1]
        else:
            negated = [dim - ndim if dim >= 0 else dim + ndim for dim in value or ()]
            options = [[-1], [], [0], negated, [1], [0, -1], [-2], rng.sample(range(ndim), ndim)]
        if "Optional" in str(parameter.type) and not is_backward(str(call.op)):
            options.insert(2, None)
        yield from (Variant(call.with_values(**{name: o}), "shards", call) for o in options if o != value)


def _flags(call: Call, rng: random.Random) -> Iterator[Variant]:
    backward = is_backward(str(call.op))
    for name, parameter in call.parameters.items():
        value, kind = call.value(name), type_of(parameter)
        options: tuple[Any, ...] = ()
        if kind == "List[bool]":
            options = tuple([flag and index != off for index, flag in enumerate(value)] for off in range(len(value)))
        elif kind == "str":
            options = _STRINGS.get(name, ())
        elif name == "reduction" and kind == "int":
            options = (3 - value,) if backward and value else () if backward else (0, 1, 2)
        elif backward or name in _NEVER_VARIED or parameter.is_out:
            continue
        elif kind == "bool":
            options = (not value,)
        elif kind == "Tensor" and "Optional" in str(parameter.type) and value is not None:
            yield Variant(call.with_values(**{name: None}))
        elif kind == "Tensor" and value is None and call.tensors:
            # A weight or bias that the sample leaves out: one value for each index of some dim.
            for size in dict.fromkeys(call.tensors[0].shape[1:2] + call.tensors[0].shape[-1:]):
                yield Variant(call.with_values(**{name: distinct([size], torch.float32, rng, signed=False)}))
        yield from (Variant(call.with_values(**{name: o}), "both", call) for o in options if o != value)


def _numbers(call: Call, rng: random.Random) -> Iterator[Variant]:
    scalars = [
        name
        for name, parameter in call.parameters.items()
        if name not in _NEVER_VARIED
        and (
            type_of(parameter) in ("number", "float")
            or (isinstance(call.value(name), int | float) and type_of(parameter) == "Tensor")
        )
    ]
    if len(scalars) > 1:
        yield Variant(call.with_values(**dict.fromkeys(scalars, 1)), "both", call)
        for order in (1, -1):
            yield Variant(call.with_values(**dict(zip(scalars[::order], range(0, 99, 9), strict=False))), "both", call)
    for number in (-2, 0, math.inf, -math.inf, 1, 0.5, 3):
        for name in scalars:
            if number != call.value(name) and (math.isfinite(number) or name in ("ord", "p")):
                yield Variant(call.with_values(**{name: number}), "both", call)


def _counts(call: Call, rng: random.Random) -> Iterator[Variant]:
    if is_backward(str(call.op)):
        return
    for step in (1, -1, 2):
        for name, parameter in call.parameters.items():
            value = call.value(name)
            if _is_dim(name) or name == "reduction" or "stride" in name or ("offset" in name and "storage" in name):
                continue
            if type_of(parameter) == "int" and abs(value or 0) < 99:
                yield Variant(call.with_values(**{name: (value or 0) + step}), "shards", call)
            elif type_of(parameter) == "List[int]" and value and step == 1:
                options = [value[::-1], [*value[:-1], value[-1] + 1]]
                if name in ("size", "shape"):
                    own = list(call.tensors[0].shape) if call.tensors else value
                    # A result of the input's own shape may inherit its placements.
                    yield Variant(call.with_values(**{name: own}), "everything")
                    options += [own[::-1], [-1], [math.prod(own[:2]), *own[2:]], [2, *own], [2, -1, *own[1:]]]
                yield from (Variant(call.with_values(**{name: o}), "both", call) for o in options if o != value)


def _dtype_arguments(call: Call, rng: random.Random) -> Iterator[Variant]:
    for name, parameter in call.parameters.items():
        if type_of(parameter) == "ScalarType" and not is_backward(str(call.op)):
            yield from (Variant(call.with_values(**{name: d}), "both", call) for d in _DTYPES if d != call.value(name))


def _map_floats(call: Call, change: Callable[[Any], Any], *, first_only: bool = False) -> Call:
    floats = [tensor for tensor in call.tensors if tensor.dtype in (torch.float32, torch.float64)]
    chosen = {id(tensor) for tensor in (floats[:1] if first_only else floats)}
    return call.with_tensors(change(tensor) if id(tensor) in chosen else tensor for tensor in call.tensors)


def _input_dtypes(call: Call, rng: random.Random) -> Iterator[Variant]:
    if promotes_nothing(call.op):
        return
    integers = _map_floats(call, lambda t: distinct(t.shape, torch.int64, rng, signed=is_signed(t)))
    yield Variant(integers)
    yield Variant(_map_floats(call, lambda t: distinct(t.shape, torch.bool, rng)))
    for dtype in (torch.bool, torch.int64):
        yield Variant(_map_floats(call, lambda t: distinct(t.shape, dtype, rng), first_only=True), "partials")  # noqa: B023
    positive = _map_floats(call, lambda t: distinct(t.shape, torch.int64, rng, signed=False))
    yield from (Variant(variant.call, "partials") for variant in _dtype_arguments(positive, rng))
    if all(not tensor.is_floating_point() for tensor in call.tensors):
        yield Variant(call.with_tensors(distinct(tensor.shape, torch.bool, rng) for tensor in call.tensors))


def vary_ties(call: Call, rng: random.Random) -> Iterator[Variant]:
    def tied(tensor: Any) -> Any:
        # Each extreme lies late in one row and early in the next, so the first is on a later rank.
        index, row = torch.arange(tensor.numel()).reshape(tensor.shape), tensor.shape[-1]
        high, low = (index == row - 1) | (index == row), (index == row - 2) | (index == row + 1)
        return torch.where(high, tensor.max(), torch.where(low, tensor.min(), tensor))

    yield Variant(_map_floats(call, lambda t: tied(t) if t.numel() > 1 else t), "shards")


def vary_values(call: Call, rng: random.Random) -> Iterator[Variant]:
    def sprinkle(tensor: Any, value: Any, share: float) -> Any:
        return torch.where(torch.rand(tensor.shape, generator=generator(rng)) < share, value, tensor)

    def last_is(tensor: Any, value: float) -> Any:
        return torch.where(torch.arange(tensor.numel()).reshape(tensor.shape) == tensor.numel() - 1, value, tensor)

    if "ignore_index" in call.parameters and torch.is_tensor(target := call.given.get("target")):
        ignored = call.with_values(target=last_is(target, call.value("ignore_index")))
        yield from (
            Variant(ignored.with_values(**values))
            for values in ({}, {"reduction": 1})
            if not is_backward(str(call.op)) or not values
        )
    yield Variant(_map_floats(call, lambda t: sprinkle(t, 0, 0.6)))
    yield Variant(_map_floats(call, lambda t: last_is(t, math.nan), first_only=True))
    yield from vary_ties(call, rng)
    yield Variant(_map_floats(call, torch.zeros_like, first_only=True), "partials")
    yield Variant(_map_floats(call, lambda t: -t.abs()), "partials")
    if len(call.tensors) > 1:
        lead = call.tensors[0]
        yield Variant(_map_floats(call, lambda t: sprinkle(t, lead.to(t.dtype), 0.5) if t.shape == lead.shape else t))
    yield Variant(_map_floats(call, lambda t: last_is(t, math.inf), first_only=True), "partials")
    yield Variant(_map_floats(call, lambda t: t / 8), "partials")


def with_size(call: Call, old: int, new: int, rng: random.Random) -> Call:
    """Every dim of size `old` at size `new`, with the size arguments and indices that refer to it."""

    def change(tensor: Any) -> Any:
        tensor = resized(tensor, [new if size == old else size for size in tensor.shape], rng)
        is_index = tensor.dtype == torch.int64 and len(call.tensors) > 1
        return tensor.where(tensor < 0, tensor % new) if is_index and new < old else tensor

    sizes = {
        name: [new if size == old else size for size in value]
        for name, value in call.given.items()
        if isinstance(value, list) and name.endswith(("size", "sizes", "shape")) and name != "kernel_size"
    }
    return call.with_values(**sizes).with_tensors(map(change, call.tensors))


def as_matrices(call: Call) -> Call:
    """The call without its tensors' leading dims, where those may be batch dims."""
    extra = max(tensor.ndim for tensor in call.tensors) - 2
    if extra <= 0 or is_backward(str(call.op)) or not all(tensor.numel() for tensor in call.tensors):
        return call
    return call.with_tensors(tensor[(0,) * max(0, tensor.ndim - 2)].clone() for tensor in call.tensors)


def vary_windows(call: Call, rng: random.Random) -> Iterator[Variant]:
    """Windows that tile the input: only then can a shard of a spatial dim do without its neighbours."""
    if is_backward(str(call.op)) or not {"stride", "padding"} <= set(call.parameters):
        return
    kernel = call.given.get("kernel_size") or list(getattr(call.given.get("weight"), "shape", ())[2:])
    first, *others = call.tensors
    if not isinstance(kernel, list) or not 0 < len(kernel) < first.ndim:
        return
    settings = {"stride": kernel, "padding": [0] * len(kernel), "dilation": [1] * len(kernel)}
    settings["output_padding"] = settings["padding"]
    tiled = call.with_values(**{name: value for name, value in settings.items() if name in call.parameters})
    shape = [*first.shape[: -len(kernel)], *(2 * size for size in kernel)]
    yield Variant(tiled.with_tensors([resized(first, shape, rng), *others]), "everything")


def vary_sizes(call: Call, rng: random.Random) -> Iterator[Variant]:
    if is_backward(str(call.op)):
        return
    sizes = sorted({size for tensor in call.tensors for size in tensor.shape if size > 1})
    square = call
    for size in sizes:
        square = with_size(square, size, 4, rng)
    yield Variant(square, "shards")
    for new in (5, 2, 1, 3):
        for size in rng.sample(sizes, min(2, len(sizes))):
            yield Variant(with_size(call, size, new, rng), "shards")


def _operand_shapes(call: Call, rng: random.Random) -> Iterator[Variant]:
    """One tensor's shape alone: broadcasting, unequal lengths, a size-1 dim, another rank."""
    # Fused kernels trust that their operands agree, and the functional ones overrun their own copies unseen.
    if is_backward(str(call.op)) or "_fused_" in str(call.op):
        return
    options = []
    for index, tensor in enumerate(call.tensors[:4]):
        shape = list(tensor.shape)
        options += [(index, shape[1:]), (index, [2, *shape]), (index, [1, *shape]), (index, [*shape, 1])]
        for dim, size in enumerate(shape):
            options += [(index, [*shape[:dim], new, *shape[dim + 1 :]]) for new in (1, 2, size + 2) if new != size]
    for index, shape in rng.sample(options, len(options)):
        tensors = [resized(tensor, shape, rng) if at == index else tensor for at, tensor in enumerate(call.tensors)]
        yield Variant(call.with_tensors(tensors), "shards")


Variation = Callable[[Call, random.Random], Iterator[Variant]]
ARGUMENT_VARIATIONS: tuple[Variation, ...] = (vary_dims, _flags, _numbers, _counts, _dtype_arguments)
TENSOR_VARIATIONS: tuple[Variation, ...] = (vary_sizes, vary_windows, _operand_shapes, _input_dtypes, vary_values)
