"""Choices and pieces of source that several recipes share."""

import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import torch

from shardbot_validator.cases.pieces import indices, partials_for
from shardbot_validator.cases.values import generator
from shardbot_validator.protocol.placement import PLAIN, Mesh, Placements, R, as_source, can_mix, parse

LINES = (Mesh((2,)), Mesh((3,)), Mesh((4,)))
SMALL_MESHES = (*LINES[:2], Mesh((2, 2)), Mesh((2, 2), "flattened"), Mesh((2,), "inner"), Mesh((2,), "outer"))
MESHES = (
    *SMALL_MESHES,
    LINES[2],
    Mesh((2, 3), "flattened"),
    Mesh((1, 2)),
    Mesh((2, 2, 2), "flattened"),
    Mesh((2, 2), "inner"),
)
SHAPES = ((4,), (4, 4), (5, 3), (6,), (1, 2), (8, 8), (7, 6), (4, 3, 4))
"""Over two to eight ranks, these give even, uneven and empty shards."""

# A pattern's last placements are used, as many as the mesh has dims.
SHARDED = ("S(0) S(0) S(0)", "R R R", "R R S(0)", "R S(0) R", "S(1) S(0) S(1)", "S(0) S(1) S(0)", "S(0) S(1) S(1)")
PENDING = (
    *("R R P(sum)", "P(sum) P(sum) P(sum)", "S(1) S(0) P(sum)", "R P(sum) S(0)", "P(sum) P(sum) P(avg)"),
    *("R P(avg) P(avg)", "S(0) P(max) P(max)", "R S(1) P(min)"),
)
STRIDED = ("R SS(0,2) S(0)", "R R SS(0,2)", "R SS(1,2) S(1)", "R S(1) SS(0,2)")


@functools.cache
def numbers(shape: tuple[int, ...], dtype: Any = torch.float32, seed: int = 0) -> Any:
    """Small whole numbers, shuffled: exact in half precision too, and easy to read."""
    order = torch.randperm(math.prod(shape), generator=generator(random.Random(f"{shape} {seed}"))).reshape(shape)
    return order % 2 == 0 if dtype == torch.bool else (order % 47 + 1).to(dtype)


def placed(pattern: str, mesh: Mesh, tensor: Any) -> Placements | None:
    """None if the pattern does not fit the tensor."""
    placements = parse(pattern)[-mesh.ndim :]
    fits = all(
        p.dim < tensor.ndim if p.is_shard else p in partials_for(tensor) if p.is_partial else True for p in placements
    )
    return placements if fits and can_mix(placements) else None


def plain(mesh: Mesh) -> Placements:
    return (PLAIN,) * mesh.ndim


def reduced(placements: Placements) -> Placements:
    """Where the gradient of a tensor lies by default."""
    return tuple(R if placement.is_partial else placement for placement in placements)


def is_even(shape: Sequence[int], placements: Placements, mesh: Mesh) -> bool:
    chunks = [1] * len(shape)
    for placement, ranks in zip(placements, mesh.shape, strict=True):
        if placement.is_shard:
            chunks[placement.dim] *= ranks * placement.split_factor
    return all(size % count == 0 for size, count in zip(shape, chunks, strict=True))


def has_pieces(shape: Sequence[int], placements: Placements, mesh: Mesh) -> bool:
    """Whether the placements fix what each rank holds."""
    is_strided = any(placement.kind == "SS" for placement in placements)
    return not any(p.is_partial for p in placements) and (not is_strided or is_even(shape, placements, mesh))


def _subscript(held: list[list[int]], shape: Sequence[int]) -> str:
    text = ""
    for dim, (own, size) in enumerate(zip(held, shape, strict=True)):
        is_run = own == list(range(own[0], own[-1] + 1)) if own else True
        index = str(own) if not is_run else f"{own[0]}:{own[-1] + 1}" if own else ":0"
        text += "" if len(own) == size else f"[{':, ' * dim}{index}]"
    return text


def piece(name: str, shape: Sequence[int], placements: Placements, mesh: Mesh) -> str:
    """Source for this rank's piece of a plain tensor. It owes nothing to DTensor."""
    pieces = [name + _subscript(held, shape) for held in indices(tuple(shape), placements, mesh.shape)]
    return pieces[0] if len(set(pieces)) == 1 else f"[{', '.join(pieces)}][rank]"


def wrapped(local: str, placements: Placements, like: str, more: str = "") -> str:
    return (
        f"DTensor.from_local({local}, mesh, {as_source(placements)}, shape={like}.shape, stride={like}.stride(){more})"
    )


def from_the_end(placements: Placements, ndim: int) -> Placements:
    return tuple(p._replace(dim=p.dim - ndim) if p.is_shard else p for p in placements)


def keywords(**given: object) -> str:
    """Those that are set, as the end of a call's arguments."""
    return "".join(f", {name}={value}" for name, value in given.items() if value is not None)
