"""Tensor values on a binary grid, so that splitting one into shares and summing them again is exact."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch


def generator(seed: int | random.Random) -> Any:
    return torch.Generator().manual_seed(seed if isinstance(seed, int) else seed.getrandbits(48))


def identical(left: Any, right: Any) -> bool:
    """A NaN equals a NaN."""
    if not torch.is_tensor(left):
        return bool(left == right or left != left)
    if not torch.is_tensor(right) or left.shape != right.shape:
        return False
    return torch.equal(left, right) or bool(((left == right) | (left != left) & (right != right)).all())


def magnitude(tensor: Any) -> float:
    """The largest finite absolute value."""
    if not tensor.numel():
        return 0.0
    wide = tensor.abs() if tensor.is_complex() else tensor.double().abs()
    return float(wide.nan_to_num(0, 0, 0).max())


def is_signed(tensor: Any) -> bool:
    return bool(tensor.is_complex() or (tensor.double() < 0).any())


def power_of_two(near: float) -> float:
    return float(2.0 ** math.floor(math.log2(near))) if near else 1.0


def on_grid(tensor: Any) -> Any:
    """Nearby values with few digits. Order, signs, zeros and equalities stay, and so does the op's domain."""
    if tensor.dtype not in (torch.float32, torch.float64) or not tensor.numel():
        return tensor
    finite = tensor.isfinite()
    step = power_of_two(magnitude(tensor) / (8 * max(tensor.numel(), 4)))
    sizes, position = tensor.double().where(finite, 0).abs().unique(return_inverse=True)
    rank = torch.arange(len(sizes))
    steps = (sizes / step).floor().maximum((sizes > 0).double())
    distinct_steps = (steps - rank).cummax(0).values + rank
    return (distinct_steps[position] * step * tensor.sign()).to(tensor.dtype).where(finite, tensor)


def distinct(shape: Sequence[int], dtype: Any, rng: random.Random, *, signed: bool = True) -> Any:
    """Shuffled values, none of them zero: within ±8 for floats, or between 0 and 1 if not `signed`."""
    count = math.prod(shape)
    order = torch.randperm(count, generator=generator(rng)).reshape(shape)
    if dtype == torch.bool:
        return order % 2 == 0
    values = order + 1
    if signed and dtype != torch.uint8:
        values = values * (1 - 2 * torch.randint(2, shape, generator=generator(rng)))
    if dtype.is_floating_point or dtype.is_complex:
        values = values * (4 if signed else 0.5) / power_of_two(count)
    return values.to(dtype)


def resized(tensor: Any, shape: Sequence[int], rng: random.Random) -> Any:
    """A tensor of another shape whose values look like this one's."""
    count = math.prod(shape)
    if len(shape) == tensor.ndim and all(new <= old for new, old in zip(shape, tensor.shape, strict=True)):
        return tensor[tuple(map(slice, shape))].contiguous()
    if tensor.is_floating_point() or tensor.is_complex() or not tensor.numel():
        return distinct(shape, tensor.dtype, rng, signed=is_signed(tensor))
    return tensor.flatten()[torch.arange(count) % tensor.numel()].reshape(shape)
