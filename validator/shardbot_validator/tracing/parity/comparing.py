"""Compares one tensor of the one rank with what the several ranks hold of it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardbot_validator.protocol.placement import R
from shardbot_validator.tracing.parity import fitting
from shardbot_validator.tracing.parity.fitting import Fit, comparable, distance, size
from shardbot_validator.tracing.parity.notes import Kept, Store, stored_of
from shardbot_validator.tracing.pieces import NotCompared, Piece, Spread

_MARGIN = 4
_FINEST = 256 * float(torch.finfo(torch.float32).eps)
"""Of a tensor's norm. Less than this is never a departure."""
_FEW_ELEMENTS = 64
"""So few that a nudge may leave them all in place by chance."""
_TOO_LOOSE = 0.25
"""Of a tensor's norm. Agreeing within more than this says little."""
_UNSTEADY = 0.1
_SHARP = 1e-3
MOSTLY_ROUNDING = "rounding alone could change the values by a quarter"

OnRanks = dict[int, list[Kept]]
"""For each rank, one tensor, or the micro-batches that make it up."""


@dataclass(frozen=True)
class Holding:
    """A tensor of a run, as plain tensors."""

    tensors: list[Any]
    """By rank. For a DTensor, the whole that the rank's replica stands for."""
    is_placed: bool
    """It is a DTensor over all the ranks, so it says itself what the whole is."""
    replica_gap: float
    """How far apart the replicas of a DTensor are."""
    epsilon: float


def _replica_of(rank: int, piece: Piece) -> int:
    position, replica, replicas = piece.ranks.index(rank), 0, 1
    for placement, ranks in zip(reversed(piece.held.placements), reversed(piece.mesh), strict=True):
        position, coordinate = divmod(position, ranks)
        if placement == R:
            replica, replicas = replica + coordinate * replicas, replicas * ranks
    return replica


def _holding_of_one(store: Store, kept: dict[int, Kept]) -> Holding:
    if why := next((own for own in kept.values() if not isinstance(own, Piece)), ""):
        raise NotCompared(why)
    pieces = {rank: store.load(own) for rank, own in kept.items() if isinstance(own, Piece)}
    pieces = {rank: piece for rank, piece in pieces.items() if not piece.ranks or rank in piece.ranks}
    wholes: dict[tuple[int, ...], list[Any]] = {}
    for ranks in {piece.ranks for piece in pieces.values()} - {()}:
        if any(rank not in pieces or pieces[rank].ranks != ranks for rank in ranks):
            raise NotCompared("not every rank of its mesh holds it")
        wholes[ranks] = list(map(comparable, Spread([pieces[rank] for rank in ranks]).wholes()))
    dtypes = {piece.held.local.dtype for piece in pieces.values()}
    return Holding(
        [wholes[p.ranks][_replica_of(rank, p)] if p.ranks else comparable(p.held.local) for rank, p in pieces.items()],
        is_placed=[len(ranks) for ranks in wholes] == [len(pieces)],
        replica_gap=max((distance(first, other) for first, *rest in wholes.values() for other in rest), default=0),
        epsilon=max((float(torch.finfo(d).eps) for d in dtypes if d.is_floating_point or d.is_complex), default=0),
    )


def holding_of(store: Store, kept: OnRanks) -> Holding:
    """Raises NotCompared."""
    if len({len(own) for own in kept.values()}) != 1:
        raise NotCompared("the ranks call the module a different number of times")
    parts = [_holding_of_one(store, dict(zip(kept, each, strict=True))) for each in zip(*kept.values(), strict=True)]
    if not all(part.tensors for part in parts):
        raise NotCompared("no rank holds it")
    if len(parts) == 1:
        return parts[0]
    try:
        tensors = [torch.cat(batches) for batches in zip(*(part.tensors for part in parts), strict=True)]
    except (RuntimeError, ValueError) as error:
        raise NotCompared("the two runs call the module a different number of times") from error
    gap = max(part.replica_gap for part in parts)
    return Holding(tensors, all(part.is_placed for part in parts), gap, parts[0].epsilon)


@dataclass(frozen=True)
class Rounding:
    """What is known of a step's rounding, apart from any one tensor's."""

    epsilon: float = 0
    """Of a type that only the several ranks compute in."""
    typical: float = 0
    """The share of its norm by which a nudge moves a tensor."""


@dataclass(frozen=True)
class Comparison:
    """Its properties raise NotCompared."""

    store: Store
    one: list[Kept]
    several: OnRanks
    nudged: Sequence[list[Kept]] = ()
    rounding: Rounding = Rounding()
    before: Kept = None
    """For an updated weight, its last value: an error is then measured against the update."""
    ignored: Any = None
    """A mask of the elements that may be anything."""

    def _on_one_rank(self, kept: list[Kept]) -> Holding:
        return holding_of(self.store, {0: kept})

    @functools.cached_property
    def _reference(self) -> Holding:
        return self._on_one_rank(self.one)

    @property
    def expected(self) -> Any:
        return self._reference.tensors[0]

    @functools.cached_property
    def start(self) -> Any:
        """What `expected` is a change from."""
        before = self._on_one_rank([self.before]).tensors[0] if self.before else None
        return before if before is not None and before.shape == self.expected.shape else torch.zeros(())

    @functools.cached_property
    def scale(self) -> float:
        return size(self.expected - self.start)

    @functools.cached_property
    def held(self) -> Holding:
        return holding_of(self.store, self.several)

    @functools.cached_property
    def noise(self) -> float:
        kept = (own for own in self.nudged if own and all(isinstance(part, Piece) for part in own))
        moved = (distance(self.expected, self._on_one_rank(own).tensors[0]) for own in kept)
        return max(filter(math.isfinite, moved), default=0)

    @functools.cached_property
    def allowed(self) -> float:
        stored_in = max(self._reference.epsilon, self.held.epsilon)
        if not stored_in:
            return _MARGIN * self.noise
        by_chance = self.rounding.typical * self.scale if self.expected.numel() < _FEW_ELEMENTS else 0
        floor = max(_FINEST, self.rounding.epsilon) * self.scale + stored_in * size(self.expected)
        return floor + _MARGIN * max(self.noise, by_chance)

    @property
    def _is_identical(self) -> bool:
        """Known from the digests alone."""

        def digests(kept: list[Kept]) -> list[object]:
            is_whole = all(isinstance(own, Piece) and set(own.held.placements) <= {R} for own in kept)
            return list(map(stored_of, kept)) if is_whole else []

        one = list(map(stored_of, self.one))
        return all(one) and all(digests(own) == one for own in self.several.values())

    @property
    def is_sharp(self) -> bool:
        """The tolerance is like float32's, and unlike bfloat16's."""
        return self.allowed <= _SHARP * self.scale

    @property
    def replicas_differ(self) -> bool:
        """Of a DTensor, which says that they do not."""
        return self.held.replica_gap > self.allowed

    def fits(self, *, shares: bool) -> list[Fit]:
        """Up to the first that is right."""
        found = []
        for fit in fitting.fits(self.expected, self.held.tensors, shares=shares, ignored=self.ignored):
            found.append(fit)
            if fit.error <= self.allowed:
                break
        return found

    def agrees(self, *, shares: bool) -> bool:
        """`shares` lets a plain tensor be a share of a sum or of a mean."""
        if self._is_identical:
            return True
        found = self.fits(shares=shares and not self.held.is_placed)
        if self.replicas_differ or not any(fit.error <= self.allowed for fit in found):
            return False
        if found[-1].error and self.allowed > _TOO_LOOSE * self.scale and not self.before:
            raise NotCompared(MOSTLY_ROUNDING)
        return True

    def unsteady(self) -> Any:
        """For a tensor that agrees, a mask of the elements so near zero that rounding changed them by much, or None."""
        if self._is_identical or None in self.one or any(None in own for own in self.several.values()):
            return None
        fit = min(self.fits(shares=True), key=lambda fit: fit.error, default=None)
        if fit is None or fit.error > self.allowed:
            return None
        return (fit.whole - self.expected).abs() > _UNSTEADY * self.expected.abs()

    @property
    def has_a_fitting_shape(self) -> bool:
        return next(fitting.fits(self.expected, self.held.tensors, shares=False), None) is not None

    @property
    def is_one_whole(self) -> bool:
        """The ranks leave no doubt of what they hold: there is no layout that we could have failed to think of."""
        tensors = self.held.tensors
        return self.held.is_placed or (len(fitting.distinct(tensors)) == 1 and tensors[0].shape == self.expected.shape)

    def reordered_dim(self, *, padding: bool) -> int | None:
        if self.replicas_differ:
            return None
        return fitting.reordered_dim(self.expected, self.held.tensors, self.allowed, padding=padding)
