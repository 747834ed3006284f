"""Finds how the ranks' plain tensors make up the one rank's. Each may be the whole, a piece, or a share of a sum."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardbot_validator.cases.pieces import join
from shardbot_validator.cases.values import generator, identical
from shardbot_validator.protocol.placement import AVG, SUM, Placements, R, shard

_AS_INFINITY = 1e30
"""Masks hold a type's lowest number, beside which any error would vanish."""
_MOST_MESH_DIMS = 3
_MOST_SLICES = 8192
_FEATURES = 32


@dataclass(frozen=True)
class Fit:
    placements: Placements
    whole: Any
    """The replica that is furthest off."""
    error: float

    @property
    def is_of_shares(self) -> bool:
        return any(placement.is_partial for placement in self.placements)


def comparable(tensor: Any) -> Any:
    """Real, and wide enough that shares add up with no rounding of our own."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor.double()


def finite(tensor: Any) -> Any:
    return tensor.where(tensor.abs() < _AS_INFINITY, 0)


def size(tensor: Any) -> float:
    return float(torch.linalg.vector_norm(finite(tensor), dtype=torch.float64))


def distance(left: Any, right: Any) -> float:
    if left.shape != right.shape:
        return math.inf
    if (apart := float(torch.linalg.vector_norm(left - right, dtype=torch.float64))) < _AS_INFINITY:
        return apart
    left, right = (own.where(~(own.abs() >= _AS_INFINITY), own.sign() * math.inf) for own in (left, right))
    is_alike = (left == right) | (left.isnan() & right.isnan())
    apart = float(torch.linalg.vector_norm((left - right).where(~is_alike, 0), dtype=torch.float64))
    return math.inf if math.isnan(apart) else apart


def distinct(tensors: Sequence[Any]) -> list[Any]:
    kept: list[Any] = []
    for tensor in tensors:
        if not any(tensor is other or identical(tensor, other) for other in kept):
            kept.append(tensor)
    return kept


@functools.cache
def _meshes(ranks: int, dims: int = _MOST_MESH_DIMS) -> list[tuple[int, ...]]:
    outer = [first for first in range(2, ranks) if ranks % first == 0 and dims > 1]
    return [(ranks,), *((first, *rest) for first in outer for rest in _meshes(ranks // first, dims - 1))]


def _joined(shape: Sequence[int], pieces: list[Any], *, shares: bool) -> Iterator[tuple[Placements, list[Any]]]:
    """Each way to join the pieces along every dim in which one differs from `shape`, with its replicas."""
    if any(piece.ndim != len(shape) for piece in pieces):
        return
    split = {shard(dim) for dim, length in enumerate(shape) if any(own.shape[dim] != length for own in pieces)}
    choices = [R, *sorted(split), *([SUM, AVG] if shares and pieces[1:] else [])]
    for mesh in _meshes(len(pieces)):
        for placements in itertools.product(choices, repeat=len(mesh)):
            if split <= set(placements) and all(outer != inner for outer, inner in itertools.pairwise(placements)):
                try:
                    yield placements, join(pieces, placements, mesh)
                except RuntimeError:  # The pieces' shapes do not go together in that way.
                    continue


def assemblies(shape: Sequence[int], tensors: list[Any], *, shares: bool) -> Iterator[tuple[Placements, list[Any]]]:
    """Equal tensors are replicas, unless they are pieces that happen to be equal. They are never taken for shares."""
    pieces = distinct(tensors)
    yield from _joined(shape, pieces, shares=shares)
    if len(pieces) < len(tensors) and any(piece.shape != shape for piece in pieces):
        yield from _joined(shape, tensors, shares=False)


def fits(expected: Any, tensors: list[Any], *, shares: bool, ignored: Any = None) -> Iterator[Fit]:
    """Those that give the right shape, with the whole on every rank first. `ignored` is a mask of elements."""
    for placements, wholes in assemblies(expected.shape, tensors, shares=shares):
        if all(whole.shape == expected.shape for whole in wholes):
            wholes = wholes if ignored is None else [expected.where(ignored, whole) for whole in wholes]
            errors = [distance(expected, whole) for whole in wholes]
            yield Fit(placements, wholes[errors.index(max(errors))], max(errors))


def _error_in_any_order(expected: Any, actual: Any, dim: int) -> float:
    """Each slice along `dim` is held to the nearest of the other tensor. `actual` may have more, as padding."""
    wanted, held = (finite(own).movedim(dim, 0).reshape(own.shape[dim], -1).double() for own in (expected, actual))
    if (padded := distance(wanted, held[: len(wanted)])) == 0 or len(held) > _MOST_SLICES:
        return padded
    if wanted.shape[1] == 1 and len(wanted) == len(held):  # Among many numbers, any has a near one.
        return distance(wanted.sort(0).values, held.sort(0).values)
    sketch = torch.randn(wanted.shape[1], _FEATURES, generator=generator(0), dtype=torch.float64)
    apart = torch.cdist(wanted @ sketch, held @ sketch)
    errors = [distance(wanted, held[apart.argmin(1)])]
    if len(wanted) == len(held):
        errors.append(distance(held, wanted[apart.argmin(0)]))
    return min(padded, max(errors))


def reordered_dim(expected: Any, tensors: list[Any], allowed: float, *, padding: bool) -> int | None:
    """The dim along which the ranks hold the same slices in another order, as a strided sampler leaves a batch."""
    for _, (whole, *replicas) in assemblies(expected.shape, tensors, shares=False) if expected.numel() else ():
        if any(distance(whole, replica) > allowed for replica in replicas) or whole.isnan().any():
            continue
        longer = [dim for dim, length in enumerate(expected.shape) if whole.shape[dim] != length]
        if longer and not (padding and len(longer) == 1 and whole.numel() > expected.numel()):
            continue
        for dim in longer or range(expected.ndim):
            if _error_in_any_order(expected, whole, dim) <= allowed:
                return dim
    return None
