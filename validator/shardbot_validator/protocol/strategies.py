"""Rules that were found to hold, as the Python that a strategy states them in.

The search evaluates the same expressions that `suggest` prints, so the two cannot disagree.
"""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Argument:
    """One parameter of an op's schema."""

    name: str
    variable: str
    """What the expressions call it. A tensor has only `shape` and `dtype` there."""
    kind: Literal["tensor", "tensors", "other"]
    is_keyword: bool
    default: str | None


@dataclass(frozen=True, kw_only=True)
class GeneralRule:
    """If the `guards` hold, then after `setup` the placements hold for each dim `d` that passes the `dim_guards`."""

    guards: list[str]
    setup: list[str]
    """Empty for a rule with no `d`. Otherwise it defines `ndim`, the number of dims to try."""
    dim_guards: list[str]
    inputs: list[str]
    outputs: list[str]
    condition: str
    """In words. Empty if it always holds."""
    needs_finite_values: bool
    instances: list[str]
    """The concrete rules that were seen to hold, such as `S(0), R -> S(0)`."""


@dataclass(frozen=True, kw_only=True)
class FoundRules:
    arguments: list[Argument] = field(default_factory=list)
    rules: list[GeneralRule] = field(default_factory=list)
    calls: int = 0
    """How many calls could be judged."""
