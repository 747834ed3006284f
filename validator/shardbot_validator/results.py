"""What the validator's tasks reply. Standard library only: the bot validates replies against these."""

from dataclasses import dataclass, field
from typing import Any, Literal

from shardbot_validator.report.rules import Counterexample, Needs, Status

SOME_RANKS = "raises on some ranks only, which hangs a real job"

Confirmation = Literal["mismatch", "right", "raises", "unknown"]


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    id: str
    status: Status
    inputs: list[str]
    outputs: str
    compared: bool
    problem: str
    needs: Needs | None
    size: int
    case: dict[str, Any] | None
    """An incorrect case in full, to shrink and replay."""

    @property
    def rule(self) -> str:
        return f"{', '.join(self.inputs)} -> {self.outputs}"


@dataclass(frozen=True, kw_only=True)
class Survey:
    """One op on one tree."""

    results: list[CaseResult] = field(default_factory=list)
    no_cases: str | None = None
    missing: dict[str, str] = field(default_factory=dict)
    """From input placements to the output placements that would hold."""
    executed: dict[str, list[int]] = field(default_factory=dict)
    """The first lines of the statements that ran, by file."""
    seconds: float = 0
    crashes: int = 0
    """Calls left out because they killed the process."""


@dataclass(frozen=True, kw_only=True)
class Witness:
    """An incorrect case, written up."""

    case: dict[str, Any]
    detail: str
    symptom: str
    """The part of `detail` that all cases with one cause share."""
    needs: Needs | None
    example: Counterexample
    repro: str


@dataclass(frozen=True, kw_only=True)
class Definition:
    """A function, class or table that DTensor's behaviour depends on."""

    name: str
    digest: str
    path: str = ""
    line: int = 0
    entry: int = 0
    """The line of a function's first statement."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    kind: str | None
    """The registry that holds the op's rule. None for an op that only appears in other tables."""
    own: str
    """A digest of the op's entries in the dispatcher's tables, with their functions."""
    function: int | None
    uses: list[int]
    """Indices into `Registry.definitions`."""


@dataclass(frozen=True, kw_only=True)
class Registry:
    torch: str
    gpu: str | None
    overloads: list[str]
    """Every overload that torch knows, with or without a rule."""
    decomposed: list[str]
    composite: list[str]
    """Decomposed before DTensor sees them."""
    views: list[str]
    definitions: list[Definition]
    rules: dict[str, Rule]
    core: list[int]
    """The definitions that any op may execute."""
    modules: list[str]
    """The files of torch that are loaded."""
