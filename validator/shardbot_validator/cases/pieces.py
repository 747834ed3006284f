"""What each rank holds of a tensor under its placements, and the way back to the whole."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any, Literal

import torch

from shardbot_validator.cases.blocks import condensed, in_blocks
from shardbot_validator.cases.values import generator, magnitude, power_of_two
from shardbot_validator.protocol.placement import AVG, MAX, MIN, SUM, Placement, Placements, R

Shares = Literal["hostile", "gentle", "whole", "nan"]
"""How a pending reduction is split. Hostile shares change sign and cancel, and gentle ones keep it. Whole ones are
hostile integers, exact in half precision too. With `nan`, the last rank holds a NaN that max and min drop."""

# As gloo reduces: max and min drop a NaN that is not on the first rank, and integers have no average.
REDUCTIONS = {
    "sum": lambda shares: functools.reduce(torch.add, shares),
    "avg": lambda shares: functools.reduce(torch.add, shares).div_(len(shares)) if shares[1:] else shares[0],
    "max": lambda shares: functools.reduce(lambda a, b: torch.where(a < b, b, a), shares),
    "min": lambda shares: functools.reduce(lambda a, b: torch.where(b < a, b, a), shares),
    "product": lambda shares: functools.reduce(torch.mul, shares),
}
_LARGEST_AVERAGED_HALF = 4096  # gloo sums before it divides, so a larger one would overflow before any op ran.


def partials_for(tensor: Any) -> list[Placement]:
    if tensor.dtype == torch.float16 and magnitude(tensor) > _LARGEST_AVERAGED_HALF:
        return [SUM, MAX, MIN]
    if tensor.dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        return [SUM, AVG, MAX, MIN]
    if tensor.is_complex():
        return [SUM, AVG]
    return [SUM, MAX, MIN] if tensor.dtype in (torch.int64, torch.int32) else []


def _bounds(length: int, ranks: int) -> list[tuple[int, int]]:
    """As `torch.chunk`, with empty chunks for the ranks left over."""
    each = -(-length // ranks)
    return [(min(rank * each, length), min((rank + 1) * each, length)) for rank in range(ranks)]


def _chunks(tensor: Any, dim: int, ranks: int) -> list[Any]:
    return [tensor.narrow(dim, start, end - start) for start, end in _bounds(tensor.shape[dim], ranks)]


def _shares(tensor: Any, placement: Placement, ranks: int, shares: Shares, seed: int) -> list[Any]:
    """Shares that reduce to `tensor` exactly."""
    source = generator(seed)

    def draw(low: int, high: int) -> Any:
        drawn = torch.randint(low, high, (ranks, *tensor.shape), generator=source)
        return drawn if condensed(tensor) is None else torch.stack(list(map(in_blocks, drawn)))

    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    finite = tensor if is_integer else tensor.nan_to_num(0, 0, 0)
    position = torch.arange(ranks).reshape(ranks, *[1] * tensor.ndim)
    owner = draw(0, ranks)[0] == position
    if shares == "gentle":
        offsets = finite.abs() * draw(1, 4) // 4 if is_integer else finite.abs() / 16 * draw(1, 4)
    elif shares == "whole":
        offsets = draw(1, 5)
    else:
        # Odd sixteenths, so that rounding each share differs from rounding their sum.
        unit = power_of_two(magnitude(tensor))
        offsets = draw(1, 2 * int(unit) + 3) if is_integer else (2 * draw(0, 24) + 1) * min(unit / 16, 0.9375)
    offsets = offsets.to(tensor.dtype)
    if placement in (MAX, MIN):
        losing = finite - offsets if placement == MAX else finite + offsets
        if shares == "nan" and not is_integer:
            losing = losing.where((position < ranks - 1) | (position == 0), math.nan)
        return list(torch.where(owner | (finite != tensor), tensor, losing))
    if shares != "gentle":
        offsets = offsets * (1 - 2 * draw(0, 2))
    offsets = offsets.where(~owner, 0)
    offsets = offsets.where((finite - offsets.sum(0)).isfinite(), -offsets)  # Or the owner's share would overflow.
    others = offsets if placement == SUM else finite + offsets
    return list(torch.where(owner, tensor - offsets.sum(0).to(tensor.dtype), others))


def split(
    tensor: Any, placements: Placements, mesh: Sequence[int], shares: Shares = "hostile", seed: int = 0
) -> list[Any]:
    """What each rank of the mesh holds, in order."""
    pieces, rng = [tensor], None
    for placement, ranks in zip(placements, mesh, strict=True):
        dim = placement.dim
        if placement.kind == "SS":
            factor = placement.split_factor
            grids = [[_chunks(block, dim, ranks) for block in _chunks(piece, dim, factor)] for piece in pieces]
            pieces = [torch.cat(column, dim) for grid in grids for column in zip(*grid, strict=True)]
        elif placement.kind == "S":
            pieces = [chunk for piece in pieces for chunk in _chunks(piece, dim, ranks)]
        elif placement.is_partial:
            # Replicas of a piece must get the same shares, so each piece draws from the same state.
            state = (rng := rng or random.Random(seed)).getrandbits(48)
            pieces = [share for piece in pieces for share in _shares(piece, placement, ranks, shares, state)]
        else:
            pieces = [piece for piece in pieces for _ in range(ranks)]
    return pieces


@functools.cache
def indices(shape: tuple[int, ...], placements: Placements, mesh: tuple[int, ...]) -> list[list[list[int]]]:
    """For each rank and each dim, the indices that the rank holds."""
    by_dim = []
    for dim, size in enumerate(shape):
        own = tuple(p._replace(dim=0) if p.is_shard and p.dim % len(shape) == dim else R for p in placements)
        by_dim.append([piece.tolist() for piece in split(torch.arange(size), own, mesh)])
    return [[held[rank] for held in by_dim] for rank in range(math.prod(mesh))]


def local_shapes(shape: Sequence[int], placements: Placements, mesh: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [tuple(map(len, held)) for held in indices(tuple(shape), placements, mesh)]


def can_join(placements: Placements) -> bool:
    return all(p.kind in ("R", "S") or p.reduction in REDUCTIONS for p in placements)


def join(pieces: list[Any], placements: Placements, mesh: Sequence[int]) -> list[Any]:
    """The whole tensor that `pieces` stand for: one for each replica, since replicas may disagree."""
    if not placements:
        return pieces
    each, first = math.prod(mesh[1:]), placements[0]
    groups = [join(pieces[rank * each : (rank + 1) * each], placements[1:], mesh[1:]) for rank in range(mesh[0])]
    if first == R:
        return [whole for group in groups for whole in group]
    replicas = [list(parts) for parts in zip(*groups, strict=True)]
    if first.is_partial:
        return [REDUCTIONS[first.reduction](parts) for parts in replicas]
    return [torch.cat([part for part in parts if part.numel()] or parts[:1], first.dim) for parts in replicas]
