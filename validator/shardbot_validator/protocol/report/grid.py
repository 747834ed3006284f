"""A subject's outcomes, by the placements of its inputs."""

from dataclasses import dataclass
from typing import Literal

CellStatus = Literal["correct", "incorrect", "missing", "communicates", "refuses"]


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The worst outcome of one choice of input placements, over all the calls of an op."""

    inputs: list[str]
    """One placement per tensor: `S(0)`, or `[S(0), P(sum)]` on a 2-D mesh."""
    outputs: str
    status: CellStatus
    base_status: CellStatus | None = None
