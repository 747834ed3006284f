"""One PR's place in its stack, as the database has it."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardbot.gate.stacks import Below, Lower
from shardbot.service.coordinator import Coordinator
from shardbot.service.records import TrackedPull


@dataclass(frozen=True)
class Stack:
    coordinator: Coordinator
    tracked: TrackedPull

    def below(self) -> Below:
        """A lower PR that is new to us is sent for, and is pending until then."""
        known = self._lower_pulls()
        for number in self.tracked.lower or ():
            if number not in known:
                self.coordinator.nudge(TrackedPull(repository=self.tracked.repository, name=str(number)))
        return _below(self.tracked.lower, known)

    def is_in_doubt(self) -> bool:
        """Whether the list of lower PRs is worth reading again. One can be put in with no push to those above."""
        return self.tracked.lower is None or any(_disagree(self.tracked, it) for it in self._lower_pulls().values())

    def tell_those_above(self) -> None:
        """Only those for which it makes a difference, or a stack would cost its square."""
        store, tracked = self.coordinator.store, self.tracked
        uppers = store.pulls_above(tracked)
        known = store.pulls_numbered(tracked.repository, {number for it in uppers for number in it.lower or ()})
        for upper in uppers:
            is_behind = upper.own != "pending" and upper.below != _below(upper.lower, known)
            if is_behind or not upper.settled or _disagree(upper, tracked):
                self.coordinator.nudge(upper)

    def _lower_pulls(self) -> dict[int, TrackedPull]:
        return self.coordinator.store.pulls_numbered(self.tracked.repository, self.tracked.lower or ())


def _below(lower: Lower, known: Mapping[int, TrackedPull]) -> Below:
    if lower is None:
        return Below(pending=True)
    return Below().plus((number, known[number].own if number in known else "pending") for number in lower)


def _disagree(upper: TrackedPull, lower: TrackedPull) -> bool:
    return bool(lower.landing) and lower.landing[-1] not in upper.landing
