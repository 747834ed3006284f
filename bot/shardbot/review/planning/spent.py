"""What a subject's cases have cost so far. It is counted and not timed, so that a seed still fixes the report."""

from dataclasses import dataclass

_DECISION = 0.5
"""Of the cost of running the case on the same tree."""
_ALLOWANCE = 24
"""The first cases are the likeliest to differ, and several run on both trees whatever is decided."""


@dataclass
class Spent:
    cases: int = 0
    decisions: int = 0
    """On either tree."""
    run_at_head: int = 0
    run_at_base: int = 0

    @property
    def share(self) -> float:
        """Of what running each case on both trees costs."""
        return (_DECISION * self.decisions + self.run_at_head + self.run_at_base) / (2 * self.cases)

    @property
    def is_worth_asking(self) -> bool:
        """Not where so many cases run on both trees anyway that their decisions cost more than they save."""
        return self.run_at_base - _ALLOWANCE < (1 - _DECISION) * self.cases
