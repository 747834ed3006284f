"""What one rank holds of a tensor, and the way from all the ranks' pieces back to the whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.cases.pieces import can_join, join, split
from shardbot_validator.checks.rank import Held
from shardbot_validator.internals import dtensor, running
from shardbot_validator.protocol.placement import SUM, Placement, Placements, R, label, partial, shard

MOST_BYTES = 4 << 30
"""Of one rank's notes."""
_AS_A_SUM = (partial("mask"), partial("norm"))


class NotCompared(Exception):
    """The message says why, of the call or tensor."""


@dataclass(frozen=True)
class Piece:
    """What a rank holds of a tensor, or of a number."""

    held: Held
    ranks: tuple[int, ...] = ()
    """Of its mesh, in order. Empty for what is no DTensor."""
    mesh: tuple[int, ...] = ()
    norm_order: float | None = None


def ranks_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.device_mesh.mesh.flatten().tolist())


def piece_of(value: Any) -> Piece:
    if not isinstance(value, DTensor):
        return Piece(Held(dtensor.waited_for(value).detach().to("cpu", copy=True) if torch.is_tensor(value) else value))
    claims = (value.shape, value.dtype, *dtensor.spec_claims(value))
    placements, is_in_order = dtensor.placements_of(value), dtensor.has_default_shard_order(value)
    held = Held(running.copy_of_local(value), placements, claims, is_in_order)
    return Piece(held, ranks_of(value), tuple(value.device_mesh.shape), running.norm_order(value))


def why_not_copied(tensors: list[Any], max_elements: int, bytes_so_far: int) -> str | None:
    if any(tensor.numel() > max_elements for tensor in tensors):
        return f"a tensor has more than {max_elements:,} elements"
    held = map(running.held_by_this_rank, tensors)
    if any(t.is_meta or t.layout != torch.strided or type(t.detach()) is not torch.Tensor for t in held):
        return "a tensor is not an ordinary dense one"
    return f"the rank's notes are over {MOST_BYTES >> 30} GiB" if bytes_so_far > MOST_BYTES else None


@dataclass(frozen=True)
class Spread:
    """One tensor, or number, as all the ranks of its mesh hold it."""

    pieces: list[Piece]

    @property
    def placements(self) -> Placements:
        return self.pieces[0].held.placements

    @property
    def locals(self) -> list[Any]:
        return [torch.as_tensor(piece.held.local) for piece in self.pieces]

    def _in_order(self, whole: Any, as_shards: Placements) -> Any:
        """Strided shards were joined as ordinary ones, which shuffles their dims."""
        mesh = self.pieces[0].mesh
        for dim in {placement.dim for placement in self.placements if placement.kind == "SS"}:

            def along(placements: Placements, dim: int = dim) -> Placements:
                return tuple(p._replace(dim=0) if p.is_shard and p.dim == dim else R for p in placements)

            indices = split(torch.arange(whole.shape[dim]), along(self.placements), mesh)
            if [len(own) for own in indices] != [local.shape[dim] for local in self.locals]:
                raise NotCompared("its strided shards are uneven")
            whole = whole.index_select(dim, join(indices, along(as_shards), mesh)[0].argsort())
        return whole

    def wholes(self, change: Callable[[list[Any]], list[Any]] = list) -> list[Any]:
        """One for each replica. `change` is applied to the pieces first."""
        first, pieces = self.pieces[0], change(self.locals)
        if not self.placements:
            return pieces

        def ordinary(placement: Placement) -> Placement:
            return SUM if placement in _AS_A_SUM else shard(placement.dim) if placement.is_shard else placement

        placements, order = tuple(map(ordinary, self.placements)), first.norm_order
        if not (first.held.is_in_order and can_join(placements)):
            raise NotCompared(f"pieces placed as {label(self.placements)} cannot be joined")
        try:
            wholes = join([piece**order for piece in pieces] if order else pieces, placements, first.mesh)
        except RuntimeError as error:
            raise NotCompared(f"pieces placed as {label(self.placements)} do not fit together") from error
        return [self._in_order(whole ** (1 / order) if order else whole, placements) for whole in wholes]
