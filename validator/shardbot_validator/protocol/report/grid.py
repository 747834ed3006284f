"""A subject's outcomes, by the placements of its inputs."""

from dataclasses import dataclass, field
from typing import Literal

CellStatus = Literal["correct", "incorrect", "missing", "communicates", "refuses"]
Outcome = Literal["incorrect", "unconfirmed", "correct", "communicates", "refuses"]
"""Of one case. `unconfirmed` is wrong in the simulation, by a rule that real ranks did not confirm."""


@dataclass(frozen=True, kw_only=True)
class Cell:
    """What one choice of input placements gives, over all the calls of an op."""

    inputs: list[str]
    """One placement per tensor: `S(0)`, or `[S(0), P(sum)]` on a 2-D mesh."""
    outputs: str
    status: CellStatus
    """The first that some case shows, of incorrect, missing, correct, communicates and refuses."""
    base_status: CellStatus | None = None
    cases: dict[Outcome, int] = field(default_factory=dict)
    collectives: list[str] = field(default_factory=list)
    """Their kinds, in the plainest of its cases that communicate."""
    error: str = ""
    """Of the plainest of its cases that raise."""
