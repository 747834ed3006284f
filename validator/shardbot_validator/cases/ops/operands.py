"""Other shapes, dtypes and values for a call's tensors."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.values import distinct, generator, is_signed, magnitude, power_of_two, resized

Change = Callable[[Call, random.Random], Call]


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
    return call.with_tensors(tensor[(0,) * max(0, tensor.ndim - 2)].clone() for tensor in call.tensors)


def _sizes(call: Call) -> list[int]:
    return sorted({size for tensor in call.tensors for size in tensor.shape if size > 1})


def squared(call: Call, rng: random.Random) -> Call:
    for size in _sizes(call):
        call = with_size(call, size, 4, rng)
    return call


def _tiled(windows: int, call: Call, rng: random.Random) -> Call:
    """Windows that tile the input: only then can a shard of a spatial dim do without its neighbours."""
    kernel = call.given.get("kernel_size") or list(getattr(call.given.get("weight"), "shape", ())[2:])
    first, *others = call.tensors
    if not isinstance(kernel, list) or not 0 < len(kernel) < first.ndim:
        return call
    settings = {"stride": kernel, "padding": [0] * len(kernel), "dilation": [1] * len(kernel)}
    settings["output_padding"] = settings["padding"]
    tiled = call.with_values(**{name: value for name, value in settings.items() if name in call.parameters})
    shape = [*first.shape[: -len(kernel)], *(2 * size for size in kernel[:-1]), windows * kernel[-1]]
    return tiled.with_tensors([resized(first, shape, rng), *others])


def sizes(call: Call) -> dict[str, Change]:
    """Of all operands together: uneven, a single row, equal to one another."""

    def one(old: int, new: int) -> Change:
        return lambda call, rng: with_size(call, old, new, rng)

    changes = {f"{old} to {new}": one(old, new) for new in (5, 2, 1, 3) for old in _sizes(call)[-3:] if old != new}
    return {"square": squared, **changes}


def unbatched(call: Call) -> dict[str, Change]:
    """Many ops take one sample without a batch dim, and every other dim then stands one place earlier."""

    def without(has_a_batch: Callable[[int, Any, Any], bool]) -> Change:
        return lambda call, _: call.with_tensors(
            tensor[0].clone() if has_a_batch(at, tensor, call.tensors[0]) else tensor
            for at, tensor in enumerate(call.tensors)
        )

    if call.tensors[0].ndim < 3:
        return {}
    return {
        "all": without(lambda _, tensor, first: tensor.ndim > 0 and len(tensor) == len(first)),
        "first": without(lambda at, *_: at == 0),
    }


def indices(call: Call) -> dict[str, Change]:
    """The last of each repeats its first, so that two ranks meet in one place."""

    def repeating(tensor: Any) -> Any:
        return _one_is(tensor.flatten()[0])(tensor, random.Random(0)) if is_index(tensor) else tensor

    def is_index(tensor: Any) -> bool:
        return bool(tensor.dtype == torch.int64 and tensor.numel() > 1)

    has_some = len(call.tensors) > 1 and any(map(is_index, call.tensors))
    return {"repeated": lambda call, _: call.with_tensors(map(repeating, call.tensors))} if has_some else {}


def windows(call: Call) -> dict[str, Change]:
    """Two ranks share two windows, and cut one of three in half."""
    tilings: dict[str, Change] = {"tiled": partial(_tiled, 2), "tiled unevenly": partial(_tiled, 3)}
    return tilings if {"stride", "padding"} <= set(call.parameters) else {}


def _broadcast_in_a_square(call: Call, rng: random.Random) -> Call:
    """A piece of one row fits any other, so a rule that aligns the wrong dims raises nothing."""
    square = with_size(squared(call, rng), 4, 2, rng)
    return square.with_tensors(tensor[0].clone() if at == 1 else tensor for at, tensor in enumerate(square.tensors))


def shapes(call: Call, rng: random.Random) -> dict[str, Change]:
    """Of one operand alone: broadcasting, unequal lengths, a size-1 dim, another rank."""

    def one(index: int, shape: list[int]) -> Change:
        return lambda call, rng: call.with_tensors(
            resized(tensor, shape, rng) if at == index else tensor for at, tensor in enumerate(call.tensors)
        )

    options = []
    for index, tensor in enumerate(call.tensors[:4]):
        shape = list(tensor.shape)
        options += [(index, new) for new in (shape[1:], [2, *shape], [1, *shape], [*shape, 1], [])]
        for dim, size in enumerate(shape):
            options += [(index, [*shape[:dim], new, *shape[dim + 1 :]]) for new in (1, 2, size + 2) if new != size]
    changes = {f"{index} as {shape}": one(index, shape) for index, shape in rng.sample(options, len(options))}
    can_broadcast = len(call.tensors) > 1 and call.tensors[1].ndim > 1
    return ({"square, and 1 broadcast": _broadcast_in_a_square} if can_broadcast else {}) | changes


def optional_tensor(call: Call, name: str) -> dict[str, Change]:
    """Left out if it is given. Otherwise given, as a weight or bias is: one value for each index of some dim."""
    if call.value(name) is not None:
        return {"none": lambda call, rng: call.with_values(**{name: None})}

    def along(dim: int) -> Change:
        return lambda call, rng: call.with_values(
            **{name: distinct([call.tensors[0].shape[dim]], torch.float32, rng, signed=False)}
        )

    return {f"along {dim}": along(dim) for dim in (1, -1)}


def index_list(call: Call, name: str) -> dict[str, Change]:
    """Which dims a list of optional indices indexes. An operand written there takes, or broadcasts to, their shape."""

    def pattern(indexed: tuple[int, ...], index_shape: list[int], dropped: int) -> Change:
        def change(call: Call, rng: random.Random) -> Call:
            whole, count = call.tensors[0], math.prod(index_shape)
            whole = resized(whole, [4] * max(whole.ndim, max(indexed) + 1 + (len(indexed) > 1)), rng)
            picked = [torch.tensor(rng.sample(range(4), count)).reshape(index_shape) for _ in indexed]
            indices = [picked[indexed.index(dim)] if dim in indexed else None for dim in range(max(indexed) + 1)]
            shape = torch.ops.aten.index.Tensor(whole, indices).shape
            first, *others = (key for key, value in call.given.items() if torch.is_tensor(value))
            written = {key: resized(call.given[key], shape[dropped:], rng) for key in others}
            return call.with_values(**{first: whole, name: indices}, **written)

        return change

    patterns = [((1,), [2]), ((0,), [2]), ((0, 2), [4]), ((1, 2), [2]), ((1,), [2, 2]), ((2,), [2]), ((1,), [4])]
    return {
        f"dims {indexed} by {shape}, less {dropped}": pattern(indexed, shape, dropped)
        for indexed, shape in patterns
        for dropped in (0, 1)
    }


def _floats(change: Callable[[Any, random.Random], Any], *, only: int | None = None) -> Change:
    def changed(call: Call, rng: random.Random) -> Call:
        floats = [at for at, tensor in enumerate(call.tensors) if tensor.dtype in (torch.float32, torch.float64)]
        chosen = floats if only is None else floats[only:][:1]
        return call.with_tensors(change(t, rng) if at in chosen else t for at, t in enumerate(call.tensors))

    return changed


def _near_overflow(root: float) -> Callable[[Any, random.Random], Any]:
    """Half precision, so large that a sum of the values, or of their squares, may not fit."""
    limit = torch.finfo(torch.float16).max ** (1 / root)
    return lambda tensor, _: (tensor * power_of_two(limit / (magnitude(tensor) or 1))).half()


def dtypes(call: Call) -> dict[str, Change]:
    def drawn(dtype: Any, *, signed: bool | None = None) -> Callable[[Any, random.Random], Any]:
        return lambda t, rng: distinct(t.shape, dtype, rng, signed=is_signed(t) if signed is None else signed)

    if not any(tensor.is_floating_point() for tensor in call.tensors):
        return {"bool": lambda call, rng: call.with_tensors(drawn(torch.bool)(t, rng) for t in call.tensors)}
    return {
        "int64": _floats(drawn(torch.int64)),
        "bool": _floats(drawn(torch.bool)),
        "large squares": _floats(_near_overflow(2)),
        "first bool": _floats(drawn(torch.bool), only=0),
        "first int64": _floats(drawn(torch.int64), only=0),
        "positive int64": _floats(drawn(torch.int64, signed=False)),
        "large sums": _floats(_near_overflow(1)),
        "last float64": _floats(lambda tensor, _: tensor.double(), only=-1),
    }


def _sprinkled(tensor: Any, value: Any, share: float, rng: random.Random) -> Any:
    return torch.where(torch.rand(tensor.shape, generator=generator(rng)) < share, value, tensor)


def _tied(tensor: Any, rng: random.Random) -> Any:
    if tensor.numel() < 2:
        return tensor
    return _sprinkled(_sprinkled(tensor, tensor.min(), 0.4, rng), tensor.max(), 0.3, rng)


def with_ties_in_the_middle(call: Call, sign: int, rng: random.Random) -> Call:
    """The largest values, or the smallest, lie on both sides of each dim's middle, and the first rank holds none."""

    def peak(tensor: Any, _: random.Random) -> Any:
        offsets = [(torch.arange(size) - (size - 1) / 2).abs() for size in tensor.shape]
        return torch.zeros_like(tensor) - sign * sum(torch.meshgrid(*offsets, indexing="ij") if offsets else ())

    return _floats(peak, only=0)(squared(call, rng), rng)


def _one_is(value: float) -> Callable[[Any, random.Random], Any]:
    """So that one rank alone holds it."""
    return lambda t, _: torch.where(torch.arange(t.numel()).reshape(t.shape) == t.numel() - 1, value, t)


def _equal_operands(call: Call, rng: random.Random) -> Call:
    lead = call.tensors[0]
    return _floats(lambda t, rng: _sprinkled(t, lead.to(t.dtype), 0.5, rng) if t.shape == lead.shape else t)(call, rng)


def values(call: Call) -> dict[str, Change]:
    return {
        "zeros": _floats(lambda tensor, rng: _sprinkled(tensor, 0, 0.6, rng)),
        "nan": _floats(_one_is(math.nan), only=0),
        "ties": _floats(_tied),
        "negative": _floats(lambda tensor, _: -tensor.abs()),
        "first all zero": _floats(lambda tensor, _: torch.zeros_like(tensor), only=0),
        "equal operands": _equal_operands,
        "infinity": _floats(_one_is(math.inf), only=0),
        "small": _floats(lambda tensor, _: tensor / 8),
        "positive": _floats(lambda tensor, _: tensor.abs()),
        "last minus infinity": _floats(_one_is(-math.inf), only=-1),
    }
