"""Puts the ranks' notes of one call together, into whole tensors."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.pieces import can_join, join, split
from shardbot_validator.cases.values import identical, magnitude
from shardbot_validator.internals.ops import overload
from shardbot_validator.protocol.placement import PLAIN, SUM, Placement, Placements, R, label, partial, shard
from shardbot_validator.tracing.recording import Note, Piece

_AS_A_SUM = (partial("mask"), partial("norm"))


class NotCompared(Exception):
    """The message says why, of the call."""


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


def _agree(left: Any, right: Any) -> bool:
    if identical(left, right) or left.shape != right.shape or not left.is_floating_point():
        return identical(left, right)
    return magnitude(left.double() - right.double()) <= 2 * float(torch.finfo(left.dtype).eps) * magnitude(left)


@dataclass(frozen=True)
class Joined:
    """A call, as the first rank to have made it and the other ranks of its meshes saw it."""

    note: Note
    call: Call
    """On whole tensors."""
    inputs: list[Spread]
    outputs: list[Spread]

    @property
    def labels(self) -> list[str]:
        return [label(spread.placements or (PLAIN,)) for spread in self.inputs]

    @property
    def output_labels(self) -> str:
        labels = [label(own.placements or (R,)) for own in self.outputs if own.pieces[0].held.local is not None]
        return _listed(labels) or "()"

    @property
    def rule(self) -> str:
        return f"{_listed(self.labels)} -> {self.output_labels}"


def _listed(labels: list[str]) -> str:
    """An optimizer's step takes every parameter at once."""
    return ", ".join(labels if len(labels) <= 8 else [*dict.fromkeys(labels), "..."])


def _arguments(note: Note) -> str:
    return repr([note.given, len(note.inputs), len(note.outputs)])


def joined(notes: dict[int, Note]) -> Joined:
    first = notes[min(notes)]
    ranks = next((piece.ranks for piece in first.inputs if piece.ranks), ())
    needed = {rank for piece in [*first.inputs, *first.outputs] for rank in piece.ranks}
    if skipped := next((note.skipped for note in notes.values() if note.skipped), None):
        raise NotCompared(skipped)
    if not needed <= notes.keys():
        raise NotCompared("not every rank of its mesh made the call")
    if any(_arguments(notes[rank]) != _arguments(first) for rank in needed):
        raise NotCompared("the ranks pass it different arguments")
    inputs, outputs = (
        [
            Spread([getattr(notes[rank], side)[at] for rank in piece.ranks or ranks])
            for at, piece in enumerate(getattr(first, side))
        ]
        for side in ("inputs", "outputs")
    )
    tensors = []
    for spread in inputs:
        whole, *replicas = spread.wholes()
        if not all(_agree(whole, replica) for replica in replicas):
            raise NotCompared("a replicated input already differs between ranks")
        if spread.placements and whole.shape != spread.pieces[0].held.claims[0]:
            raise NotCompared("an input's pieces already contradict its shape")
        tensors.append(whole)
    try:
        op = overload(first.op)
    except AttributeError as error:
        raise NotCompared("the script defines the op, and its first rank did not survive") from error
    return Joined(first, Call(op, first.given).with_tensors(tensors), inputs, outputs)


def read_notes(folder: Path) -> Iterator[dict[int, Note]]:
    """Each call's notes by rank, from a folder for each rank."""
    files: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in sorted(folder.glob("*/*.note")):
        files[file.name][int(file.parent.name)] = file
    for by_rank in files.values():
        yield {rank: pickle.loads(file.read_bytes()) for rank, file in by_rank.items()}
