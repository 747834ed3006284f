"""What is suggested for one overload, or why nothing is."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.strategies import Argument, GeneralRule

Form = Literal["strategy", "more rows", "register_sharding"]
"""A single-dim strategy, rows to add to the one that the op has, or the public form for a library's op."""


@dataclass(frozen=True, kw_only=True)
class Strategy:
    op: str
    form: Form
    arguments: list[Argument]
    rules: list[GeneralRule]
    variants: list[str] = field(default_factory=list)
    """The in-place and `out=` overloads to which DTensor may pass the strategy on."""
    has_rule: bool = False
    existing: SourceLine | None = None
    correct_before: list[str] = field(default_factory=list)
    """The rules that the op has now."""
    remarks: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Refusal:
    op: str
    why: str
    kind: Literal["lacks nothing", "no rule", "undecided"] = "no rule"
    remarks: list[str] = field(default_factory=list)


def left_out(rules: list[GeneralRule], why: str) -> list[str]:
    """A remark, unless there is no such rule."""
    named = "; ".join(dict.fromkeys(rule.instances[0] for rule in rules))
    return [f"Left out, since {why}: {named}."] if rules else []
