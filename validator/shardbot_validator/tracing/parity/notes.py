"""What a rank writes down: a file for each step, and one for each distinct tensor, which all ranks and runs share."""

import hashlib
import os
import pickle
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.tracing.pieces import Piece, piece_of, why_not_copied

Kept = Piece | str | None
"""A piece whose local tensor is `Stored`; or why it was not kept; or None for a gradient that does not exist."""


@dataclass(frozen=True)
class Stored:
    digest: str
    shape: tuple[int, ...]
    dtype: Any


@dataclass(kw_only=True)
class Call:
    """Of a module. Its tensors are named by where they are in its arguments or result."""

    path: str
    """Empty for the first model itself."""
    kind: str
    """The module's class."""
    parent: "Call | None"
    is_training: bool
    source: SourceLine | None
    definition: SourceLine | None
    """Of its `forward`, if that is the user's."""
    inputs: dict[str, Kept]
    data: list[str]
    """The inputs of a model that no weight went into."""
    declared: list[Kept] = field(default_factory=list)
    """The DTensors that its `forward` got, once a parallel style had prepared them."""
    outputs: dict[str, Kept] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.path} ({self.kind})" if self.path else self.kind


@dataclass(frozen=True)
class Draw:
    """Of random numbers."""

    values: Stored
    """Only the digest is kept."""
    source: SourceLine | None
    within: Call | None
    calls_before: int
    """How many of the step's calls had ended."""
    is_in_place: bool
    """As for initial weights, and seldom for data."""


@dataclass
class Step:
    """From one update of the weights to the next. Parameters are named by their path."""

    initial: dict[str, Kept] = field(default_factory=dict)
    """The weights that were first seen in this step."""
    calls: list[Call] = field(default_factory=list)
    """In the order in which they ended."""
    draws: list[Draw] = field(default_factory=list)
    losses: list[Kept] = field(default_factory=list)
    after_backward: dict[str, Kept] = field(default_factory=dict)
    """Gradients, which the script may yet reduce or clip."""
    gradients: dict[str, Kept] = field(default_factory=dict)
    """As the optimizer got them."""
    updated: dict[str, Kept] = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    made_at: dict[str, SourceLine | None] = field(default_factory=dict)
    used_at: dict[str, SourceLine | None] = field(default_factory=dict)
    """In the order of first use."""
    backward_at: SourceLine | None = None
    updated_at: SourceLine | None = None
    epsilon: float = 0
    """Of the coarsest type in which a module gave a result, or ranks exchanged one."""


def _bytes_of(tensor: Any) -> Any:
    dense = tensor.resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy() if dense.numel() else b""


def fingerprint(tensor: Any) -> Stored:
    return Stored(hashlib.sha1(_bytes_of(tensor), usedforsecurity=False).hexdigest(), tuple(tensor.shape), tensor.dtype)


class Store:
    """Tensors by their content. Replicas, and an output that is the next module's input, are written once."""

    def __init__(self, folder: Path, max_elements: int) -> None:
        self._folder, self._max_elements, self._bytes = folder, max_elements, 0

    def keep(self, tensor: Any) -> Kept:
        if tensor is None:
            return None
        try:
            if why := why_not_copied([tensor], self._max_elements, self._bytes):
                return why
            piece = piece_of(tensor)
            stored = fingerprint(piece.held.local)
            if not (file := self._folder / stored.digest).exists():
                self._bytes += (draft := self._folder / str(os.getpid())).write_bytes(_bytes_of(piece.held.local))
                draft.replace(file)
            return replace(piece, held=replace(piece.held, local=stored))
        except Exception as error:  # Watching must not end the run.
            return f"a tensor could not be copied: {error}"[:200]

    def load(self, piece: Piece) -> Piece:
        stored: Stored = piece.held.local
        content = bytearray((self._folder / stored.digest).read_bytes())
        flat = torch.frombuffer(content, dtype=stored.dtype) if content else torch.empty(0, dtype=stored.dtype)
        return replace(piece, held=replace(piece.held, local=flat.reshape(stored.shape)))


def stored_of(kept: Kept) -> Stored | None:
    return kept.held.local if isinstance(kept, Piece) else None


def write_step(folder: Path, number: int, step: Step) -> None:
    (draft := folder / "draft").write_bytes(pickle.dumps(step))
    draft.replace(folder / f"{number:09}.step")  # A rank may be killed at any time.


def read_steps(folder: Path) -> list[Step]:
    """Of one rank."""
    return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("*.step"))]
