"""Records about xfail entries."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class XfailFlip:
    test: str
    kind: Literal["unexpected_success", "unbacked_failure", "failure"]
    change: Literal["new", "existing"]


@dataclass(frozen=True, kw_only=True)
class XfailDetails:
    """What the xfail stage found besides flips."""
