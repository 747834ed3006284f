"""What one subject's cases have shown. Only the checker writes it."""

from dataclasses import dataclass, field

from shardbot_validator.protocol.results import CaseResult, Cases


@dataclass
class OnOneTree:
    results: dict[str, CaseResult] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """Each missing rule, with its condition."""


@dataclass
class SubjectResults:
    head: OnOneTree = field(default_factory=OnOneTree)
    base: OnOneTree = field(default_factory=OnOneTree)
    wrong: dict[str, Cases] = field(default_factory=dict)
    """By id, the cases that are incorrect on either tree."""
    cases: dict[str, Cases] = field(default_factory=dict)
    """By id, the cases that both trees ran. A rule change takes its repro and its condition from them."""
    nearest: list[tuple[int, Cases]] = field(default_factory=list)
    """The cases that executed most of the edited functions."""
    input_names: list[str] = field(default_factory=list)
    planned: int = 0
    ran: int = 0
    why_empty: str | None = None
    why_incomplete: str | None = None
    """Why some planned work gave no result."""
    seconds: float = 0
