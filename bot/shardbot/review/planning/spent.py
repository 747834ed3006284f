"""What a subject's cases have cost so far. It is counted and not timed, so that a seed still fixes the report."""

from dataclasses import dataclass

_DECISION = 0.5
"""Of the cost of running the case on the same tree."""
_FEWEST_TO_GO_BY = 12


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
        return self.cases < _FEWEST_TO_GO_BY or self.run_at_base < (1 - _DECISION) * self.cases
