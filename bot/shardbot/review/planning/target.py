"""A subject to check, how it is tied to a change, and what its cases have shown of that tie."""

from dataclasses import dataclass

from shardbot.review.planning.subjects import Subject
from shardbot_validator.protocol.subjects import is_op

_PLANNING_MILLISECONDS = 200
_SHARE_OF_A_SCOUT, _SHARE_OF_A_DECISION = 0.5, 0.6
"""Of a case's cost on both trees, until the subject's own cases tell."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    subject: Subject
    why: str | None = None
    weight: float = 1
    group: tuple[object, ...] = ()
    required_by: str | None = None
    at_least_one_step: bool = False
    is_written_for_the_edit: bool = False
    needs_no_line: bool = False
    """It is affected whichever lines its cases execute."""
    runs_values: bool = True
    """If not, its cases run only where the trees decide differently, or where no decision tells."""
    trusts_decisions: bool = False
    """Cases that both trees decide alike cannot differ, so of those only enough for its row are run."""
    is_a_scout: bool = False
    """Nothing is known to tie it to the change. Only the cases that turn out to enter an edited function count."""
    like: str | None = None
    """Until it has run, it is taken to come as near to the change as that subject does."""

    @property
    def is_asked_first(self) -> bool:
        """For its decisions, which then pick the cases to run."""
        workload = self.subject.workload
        spares_nothing = self.is_a_scout or (self.runs_values and workload.is_derived)
        return is_op(self.subject.name) and not (spares_nothing or workload.needs_cuda)

    def milliseconds(self, start: int, seen: "Seen") -> float:
        """Roughly, for the step from `start`. The base runs only the cases in which it may differ."""
        workload = self.subject.workload
        expected = _SHARE_OF_A_SCOUT if self.is_a_scout else _SHARE_OF_A_DECISION if self.is_asked_first else 1
        begins_the_plan = is_op(self.subject.name) and start == workload.step  # The first step is a glance.
        return (
            seen.share or expected
        ) * workload.step * workload.milliseconds + _PLANNING_MILLISECONDS * begins_the_plan


@dataclass(frozen=True, kw_only=True)
class Seen:
    plan_length: int
    path: frozenset[int] = frozenset()
    """The watched lines that its cases and decisions executed."""
    executed_an_edit: bool = False
    decides_differently: bool = False
    share: float | None = None
    """What its cases have cost, against running each on both trees."""
