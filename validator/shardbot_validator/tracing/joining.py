"""Puts the ranks' notes of one call together, into whole tensors."""

import pickle
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.values import identical, magnitude
from shardbot_validator.checks.witnesses import evidence
from shardbot_validator.internals.ops import overload
from shardbot_validator.protocol.placement import PLAIN, R, label
from shardbot_validator.tracing.pieces import NotCompared, Spread
from shardbot_validator.tracing.recording import Note, Tally
from shardbot_validator.tracing.views import LostWrite, is_a_view

_GROSS = 1e-3
"""Of a tensor's magnitude. Replicas may drift apart by less where a kernel's order of summation is not fixed."""
_OUT_OF_STEP = "the ranks may not have made such calls in step"
_NEVER_READ = re.compile(r"_like$|^new_|^(clone|_to_copy|resize_|set_)$")
_OVERWRITE = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")


class ReplicasDiffer(NotCompared):
    """The call computes on a DTensor whose replicas hold different values."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__("a replicated input already differs between ranks")
        self.rule, self.detail = rule, detail


def _agree(left: Any, right: Any) -> bool:
    if identical(left, right) or left.shape != right.shape or not left.is_floating_point():
        return identical(left, right)
    return magnitude(left.double() - right.double()) <= 2 * float(torch.finfo(left.dtype).eps) * magnitude(left)


def _is_read(call: Call, name: str) -> bool:
    """Memory that is about to be filled differs between ranks, and is viewed and copied meanwhile."""
    op, alias = str(call.op).split(".")[1], call.parameters[name].alias_info
    if is_a_view(call.op) or _NEVER_READ.search(op) or name.startswith(("philox", "rng_state")):
        return False
    is_overwritten = op in _OVERWRITE or name == "out" or torch.Tag.nondeterministic_seeded in call.op.tags
    return not (alias and alias.is_write and is_overwritten)


def _is_far(left: Any, right: Any) -> bool:
    if left.shape != right.shape or not left.is_floating_point():
        return not _agree(left, right)
    allowed = max(_GROSS, 4 * float(torch.finfo(left.dtype).eps)) * magnitude(left)
    return not torch.allclose(left.double(), right.double(), rtol=0, atol=allowed, equal_nan=True)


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


def _of_differing_replicas(call: Joined) -> NotCompared:
    for (name, _), spread in zip(call.call.named_tensors, call.inputs, strict=True):
        whole, *replicas = spread.wholes()
        other = next((replica for replica in replicas if _is_far(whole, replica)), None)
        if other is not None and spread.placements and _is_read(call.call, name):
            values = "{} against {}".format(*evidence(whole, other))
            placed = label(spread.placements)
            return ReplicasDiffer(
                call.rule, f"replicas that differ: its input `{name}` is {placed}, yet holds {values}"
            )
    return NotCompared("a replicated input already differs between ranks")


def _is_in_step(notes: dict[int, Note], ranks: set[int], tallies: dict[int, Tally]) -> bool:
    """Whether the notes are surely of one call. A rank that makes one more of the kind has shifted the later ones."""
    made = {tallies[rank].kinds[notes[rank].kind].made if rank in tallies else None for rank in ranks}
    return None not in made and len(made) == len({notes[rank].source for rank in ranks}) == 1


def joined(notes: dict[int, Note], tallies: dict[int, Tally]) -> Joined:
    first = notes[min(notes)]
    ranks = next((piece.ranks for piece in first.inputs if piece.ranks), ())
    needed = {rank for piece in [*first.inputs, *first.outputs] for rank in piece.ranks}
    if skipped := next((note.skipped for note in notes.values() if note.skipped), None):
        raise NotCompared(skipped)
    if not needed <= notes.keys():
        raise NotCompared("not every rank of its mesh made the call")
    if not (is_in_step := _is_in_step(notes, needed, tallies)) and first.repeat:
        raise NotCompared(_OUT_OF_STEP)
    if any(_arguments(notes[rank]) != _arguments(first) for rank in needed):
        raise NotCompared("the ranks pass it different arguments")
    inputs, outputs = (
        [
            Spread([getattr(notes[rank], side)[at] for rank in piece.ranks or ranks])
            for at, piece in enumerate(getattr(first, side))
        ]
        for side in ("inputs", "outputs")
    )
    wholes = [spread.wholes() for spread in inputs]
    for spread, (whole, *_) in zip(inputs, wholes, strict=True):
        if spread.placements and whole.shape != spread.pieces[0].held.claims[0]:
            raise NotCompared("an input's pieces already contradict its shape")
    try:
        op = overload(first.op)
    except AttributeError as error:
        raise NotCompared("the script defines the op, and its first rank did not survive") from error
    call = Joined(first, Call(op, first.given).with_tensors(whole for whole, *_ in wholes), inputs, outputs)
    if not all(_agree(whole, replica) for whole, *replicas in wholes for replica in replicas):
        raise _of_differing_replicas(call) if is_in_step else NotCompared(_OUT_OF_STEP)
    return call


def read_notes(folder: Path) -> Iterator[dict[int, Note]]:
    """Each call's notes by rank, from a folder for each rank."""
    files: dict[str, dict[int, Path]] = defaultdict(dict)
    for file in sorted(folder.glob("*/*.note")):
        files[file.name][int(file.parent.name)] = file
    for by_rank in files.values():
        yield {rank: pickle.loads(file.read_bytes()) for rank, file in by_rank.items()}


def read_tallies(folder: Path) -> dict[int, Tally]:
    """A rank that was killed has none."""
    return {int(file.parent.name): pickle.loads(file.read_bytes()) for file in sorted(folder.glob("*/tally"))}


def read_lost_writes(folder: Path) -> list[LostWrite]:
    files = {file.name: file for file in sorted(folder.glob("*/*.lost"), reverse=True)}
    return [pickle.loads(file.read_bytes()) for file in files.values()]
