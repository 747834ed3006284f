"""Placements as text (`R`, `S(0)`, `P(sum)`, `SS(0,2)`), and the pieces that each rank holds under them."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardbot_validator.cases.values import generator, magnitude, power_of_two

Placements = tuple[str, ...]
"""One tensor's placement on each mesh dim."""

# Max and min compare as gloo does, which drops a NaN that is not on the first rank.
_REDUCE = {
    "P(sum)": lambda stacked: stacked.sum(0).to(stacked.dtype),
    "P(avg)": lambda stacked: (stacked.sum(0) / len(stacked)).to(stacked.dtype),
    "P(max)": lambda stacked: functools.reduce(lambda a, b: torch.where(a < b, b, a), stacked),
    "P(min)": lambda stacked: functools.reduce(lambda a, b: torch.where(b < a, b, a), stacked),
    "P(product)": lambda stacked: stacked.prod(0).to(stacked.dtype),
}


def partials_for(tensor: Any) -> list[str]:
    if tensor.dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        return ["P(sum)", "P(avg)", "P(max)", "P(min)"]
    if tensor.is_complex():
        return ["P(sum)", "P(avg)"]
    return ["P(sum)", "P(max)", "P(min)"] if tensor.dtype in (torch.int64, torch.int32) else []


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text[text.index("(") + 1 : -1].split(",")]


def shard_dim(text: str) -> int | None:
    return _numbers(text)[0] if text.startswith("S") else None


def parse(text: str) -> Any:
    if text.startswith("SS"):
        return _StridedShard(_numbers(text)[0], split_factor=_numbers(text)[1])
    return Replicate() if text == "R" else Shard(shard_dim(text)) if text[0] == "S" else Partial(text[2:-1])


def as_source(text: str) -> str:
    if text.startswith("SS"):
        return "_StridedShard({}, split_factor={})".format(*_numbers(text))
    return "Replicate()" if text == "R" else f"Shard{text[1:]}" if text[0] == "S" else f'Partial("{text[2:-1]}")'


def describe(placement: Any) -> str:
    if isinstance(placement, _StridedShard):
        return f"SS({placement.dim},{placement.split_factor})"
    if isinstance(placement, Shard):
        return f"S({placement.dim})"
    if not isinstance(placement, Partial):
        return "R"
    if type(placement) is Partial:
        return f"P({placement.reduce_op})"
    return f"P({type(placement).__name__.strip('_').removesuffix('Partial').lower()})"


def label(placements: Sequence[str]) -> str:
    return placements[0] if len(placements) == 1 else f"[{', '.join(placements)}]"


def _chunks(tensor: Any, dim: int, ranks: int) -> list[Any]:
    length = tensor.shape[dim]
    each = -(-length // ranks)
    starts = [min(rank * each, length) for rank in range(ranks)]
    return [tensor.narrow(dim, start, min(each, length - start)) for start in starts]


def _shares(tensor: Any, text: str, ranks: int, gentle: bool, rng: random.Random) -> list[Any]:
    """Shares that reduce to `tensor` exactly. Hostile ones change sign and cancel; gentle ones keep it."""

    def draw(low: int, high: int) -> Any:
        return torch.randint(low, high, (ranks, *tensor.shape), generator=generator(rng))

    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    finite = tensor if is_integer else tensor.where(tensor.isfinite(), 0)
    owner = draw(0, ranks)[0] == torch.arange(ranks).reshape(ranks, *[1] * tensor.ndim)
    if gentle:
        offsets = finite.abs() * draw(1, 4) // 4 if is_integer else finite.abs() * draw(1, 4) / 16
    else:
        # Odd sixteenths, so that rounding each share differs from rounding their sum.
        unit = power_of_two(magnitude(tensor))
        offsets = draw(1, 2 * int(unit) + 3) if is_integer else (2 * draw(0, 24) + 1) * min(unit / 16, 0.9375)
    offsets = offsets.to(tensor.dtype)
    if text in ("P(max)", "P(min)"):
        losing = finite - offsets if text == "P(max)" else finite + offsets
        return list(torch.where(owner | (finite != tensor), tensor, losing))
    if not gentle:
        offsets = offsets * (1 - 2 * draw(0, 2))
    offsets = offsets.where(~owner, 0)
    others = offsets if text == "P(sum)" else finite + offsets
    return list(torch.where(owner, tensor - offsets.sum(0).to(tensor.dtype), others))


def split(tensor: Any, placements: Placements, mesh: Sequence[int], gentle: bool, rng: random.Random) -> list[Any]:
    """What each rank holds, in rank order."""
    pieces = [tensor]
    for text, ranks in zip(placements, mesh, strict=True):
        if text == "R":
            pieces = [piece for piece in pieces for _ in range(ranks)]
        elif text.startswith("SS"):
            dim, factor = _numbers(text)
            grids = [[_chunks(block, dim, ranks) for block in _chunks(piece, dim, factor)] for piece in pieces]
            pieces = [torch.cat(column, dim) for grid in grids for column in zip(*grid, strict=True)]
        elif text.startswith("S"):
            pieces = [chunk for piece in pieces for chunk in _chunks(piece, _numbers(text)[0], ranks)]
        else:
            # Replicas of a piece must get the same shares, so each piece draws from the same state.
            seed = rng.getrandbits(48)
            pieces = [share for piece in pieces for share in _shares(piece, text, ranks, gentle, random.Random(seed))]
    return pieces


def can_join(placements: Placements) -> bool:
    return all(text == "R" or text.startswith("S(") or text in _REDUCE for text in placements)


def local_shapes(shape: Sequence[int], placements: Placements, mesh: Sequence[int]) -> list[tuple[int, ...]]:
    shards = tuple(text if text.startswith("S") else "R" for text in placements)
    whole = torch.empty(()).expand(tuple(shape))
    return [tuple(piece.shape) for piece in split(whole, shards, mesh, False, random.Random(0))]


def join(pieces: list[Any], placements: Placements, mesh: Sequence[int]) -> list[Any]:
    """The whole tensor that `pieces` stand for: one for each replica, since replicas may disagree."""
    if not placements:
        return pieces
    each = math.prod(mesh[1:])
    groups = [join(pieces[rank * each : (rank + 1) * each], placements[1:], mesh[1:]) for rank in range(mesh[0])]
    if placements[0] == "R":
        return [whole for group in groups for whole in group]
    replicas = [list(parts) for parts in zip(*groups, strict=True)]
    if placements[0] in _REDUCE:
        return [_REDUCE[placements[0]](torch.stack(parts)) for parts in replicas]
    dim = _numbers(placements[0])[0]
    return [torch.cat([part for part in parts if part.numel()] or parts[:1], dim) for parts in replicas]
