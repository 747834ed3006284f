"""What `trace` and `parity` ask of a script's launcher, and what it replies."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot_validator.protocol.report.findings import OpResult, SourceLine
from shardbot_validator.protocol.results import Witness

MAX_TRACED_ELEMENTS = 1 << 24
_TRY_PARITY = "`shardbot parity` compares such a run with one rank"


@dataclass(frozen=True, kw_only=True)
class Launch:
    command: Literal["trace", "parity"]
    script: list[str]
    """With its arguments."""
    world_size: int
    max_elements: int
    timeout: int
    """How long all ranks may go without an op."""
    steps: int = 0
    """How many `parity` compares."""


@dataclass(frozen=True, kw_only=True)
class TracedFault:
    """A call, or a parameter, that was wrong in a real run."""

    op: str
    rule: str
    """For `parity`, which tensor of it: `gradient in step 2`."""
    detail: str
    source: SourceLine | None
    witness: Witness | None = None
    """A small case that real ranks get wrong in the same way."""


@dataclass(frozen=True, kw_only=True)
class Traced:
    ops: list[OpResult] = field(default_factory=list)
    faults: list[TracedFault] = field(default_factory=list)
    """In the order of the run."""
    not_compared: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each reason, the number of calls or tensors of each row."""
    failure: str | None = None
    """Why the script, or the comparison, did not get to its end."""
    gap: str | None = None
    """Why what was compared says too little of the run."""
    notes: list[str] = field(default_factory=list)
    is_plain: bool = False
    """The model's layers compute on plain tensors."""

    @property
    def why_undecided(self) -> str | None:
        if self.failure or self.gap:
            return self.failure or self.gap
        if not self.ops:
            return f"no op ran on a DTensor; {_TRY_PARITY}"
        if self.is_plain:
            return f"the model computes on plain tensors, as under FSDP or DDP alone; {_TRY_PARITY}"
        if not any(row.cases for row in self.ops):
            return f"no call was compared: {'; '.join(self.not_compared)}"
        return next((f"{row.op} gave {row.lost}" for row in self.ops if row.lost), None)
