"""What one subject's cases have shown. Only the checker writes it."""

from dataclasses import dataclass, field

from shardbot.review.planning.spent import Spent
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
    """How much of the plan was run or decided. A glance is no part of it."""
    settled: int = 0
    """The cases that their decisions made it needless to run."""
    decided_alike: bool = False
    """Whether both trees accept some case, and make the same of it."""
    decides_differently: bool = False
    asked_lines: set[int] = field(default_factory=set)
    """The watched lines that deciding executed."""
    stands_for: dict[str, str] = field(default_factory=dict)
    """For a case that was not run, the one that redistributed its inputs in the same way."""
    why_empty: str | None = None
    why_incomplete: str | None = None
    """Why some planned work gave no result."""
    seconds: float = 0
    spent: Spent = field(default_factory=Spent)

    def lacking_a_rule(self, side: OnOneTree) -> list[str]:
        lacking = {name for name, result in side.results.items() if result.lacks_a_rule}
        return [*sorted(lacking), *(name for name, first in self.stands_for.items() if first in lacking)]
