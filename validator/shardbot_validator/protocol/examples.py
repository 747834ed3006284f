"""What a library's own calls of its ops come to."""

from dataclasses import dataclass, field

from shardbot_validator.protocol.results import Json


@dataclass(frozen=True, kw_only=True)
class Differentiated:
    """A small call whose backward runs on plain tensors."""

    call: Json
    requiring_grad: list[int]
    """Positions among its tensors."""


@dataclass(frozen=True, kw_only=True)
class RaisingBackward:
    rule: str
    """Of the forward call, which DTensor runs."""
    error: str

    @property
    def detail(self) -> str:
        return f"its backward raises on DTensors: {self.error}"


@dataclass(kw_only=True)
class Examples:
    """Of one op."""

    forms: list[list[Json]] = field(default_factory=list)
    """Each call, in several small forms."""
    differentiated: list[Differentiated] = field(default_factory=list)
    backward_ops: list[str] = field(default_factory=list)
    """Those that its backward calls, and that have a rule of the library's."""
    too_large: str | None = None
    """Why a call is not among `forms`."""
    backward_fails: str | None = None
    """How a call's backward raises on plain tensors."""
    raising: RaisingBackward | None = None
    """In a `torch.autograd.Function` that calls it, which can be tried only while it is recorded."""

    @property
    def why_incomplete(self) -> str | None:
        return self.too_large or self.backward_fails
