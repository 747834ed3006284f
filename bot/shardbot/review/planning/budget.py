"""Spends a budget on the subjects that a change may affect. It counts cases and never reads a clock.

Subjects that take the same path through the change form a group. Every group gets its turn, its first member the
most, so one case for each path runs before a second of any. What a round shows to be far from the change gets less.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardbot.review.planning.subjects import Subject

MISSES_THE_EDIT = 0.4
"""The share of its turns that a subject keeps if its cases enter an edited function and miss the edit."""
_MISSES_THE_FUNCTION = 0.05
_EARNS_ITS_OWN_QUEUE = 0.4
"""Subjects of less weight share one, whatever paths they take."""
_SLOW_STEP_MILLISECONDS = 500
"""A slower subject would get no turn at all in proportion to its cost."""
_ROUND_SHARES = (0.125, 0.125, 0.25, 0.5)
"""Early rounds are short, so that a fault is shown soon."""
_MOST_FOR_ONE_SUBJECT = 0.125
"""Of the budget, at weight 1. So a narrow change leaves most of the budget unspent."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """A subject to check, and how it is tied to the change."""

    subject: Subject
    why: str | None = None
    weight: float = 1
    closeness: float = 1
    group: tuple[object, ...] = ()
    required_by: str | None = None
    at_least_one_step: bool = False
    needs_no_line: bool = False
    """It is affected whichever lines its cases execute."""
    order: list[int] | None = None
    """Which steps of its plan to run, if not all in turn."""

    @property
    def every_step(self) -> list[int]:
        return list(range(math.ceil(self.subject.workload.cases / self.subject.workload.step)))

    @property
    def step_milliseconds(self) -> int:
        return self.subject.workload.step * self.subject.workload.milliseconds


@dataclass(frozen=True, kw_only=True)
class Seen:
    """What a subject's cases have done so far."""

    plan_length: int
    path: frozenset[int] = frozenset()
    """The watched lines that they executed."""
    missed_every_edit: bool = False


Round = dict[Target, list[int]]


class _Turns:
    """One target's place in the schedule."""

    def __init__(self, target: Target) -> None:
        self.target, self.closeness = target, target.closeness
        self.steps = target.every_step if target.order is None else target.order
        self.taken, self.path = 0, frozenset[int]()

    @property
    def are_left(self) -> bool:
        return self.taken < len(self.steps)

    def take(self) -> int:
        self.taken += 1
        return self.steps[self.taken - 1]

    def due_at(self, weight: float) -> float:
        is_owed = self.target.at_least_one_step and not self.taken
        return 0 if is_owed else (self.taken + 1) * self.target.step_milliseconds / weight

    def learn(self, seen: Seen) -> None:
        self.steps = [step for step in self.steps if step * self.target.subject.workload.step < seen.plan_length]
        self.path, self.closeness = seen.path, 1
        if seen.missed_every_edit and not self.target.needs_no_line:
            self.closeness = MISSES_THE_EDIT if seen.path else _MISSES_THE_FUNCTION


def _weights(everyone: list[_Turns]) -> Iterator[float]:
    queued: Counter[object] = Counter()
    for turns in everyone:
        target = turns.target
        has_own_queue = target.weight >= _EARNS_ITS_OWN_QUEUE
        queue = target.group, turns.path if has_own_queue else frozenset()
        queued[queue] += 1
        place = queued[queue] if has_own_queue else math.sqrt(queued[queue])
        slowness = math.sqrt(max(1, target.step_milliseconds / _SLOW_STEP_MILLISECONDS))
        yield target.weight * turns.closeness * slowness / place


def _round(everyone: list[_Turns], milliseconds: float, most_for_one: float) -> Round:
    weights, chosen = list(_weights(everyone)), Round()
    queue = [(turns.due_at(weights[at]), at) for at, turns in enumerate(everyone) if turns.are_left]
    heapq.heapify(queue)
    while queue:
        due, at = heapq.heappop(queue)
        is_worth_it = due <= most_for_one or not any(turns.taken for turns in everyone)
        if due > 0 and not (milliseconds > 0 and is_worth_it):
            break
        turns = everyone[at]
        chosen.setdefault(turns.target, []).append(turns.take())
        milliseconds -= turns.target.step_milliseconds
        if turns.are_left:
            heapq.heappush(queue, (turns.due_at(weights[at]), at))
    return chosen


def within_budget(
    targets: list[Target], seconds: float, seen: Callable[[Target], Seen] | None = None
) -> Iterator[Round]:
    """Each round is chosen by what is `seen` once the one before has run."""
    everyone, allowed, spent = list(map(_Turns, targets)), 0.0, 0.0
    for share in _ROUND_SHARES:
        allowed += share * seconds * 1000
        if chosen := _round(everyone, allowed - spent, _MOST_FOR_ONE_SUBJECT * seconds * 1000):
            spent += sum(len(steps) * target.step_milliseconds for target, steps in chosen.items())
            yield chosen
        for turns in everyone:
            if seen and turns.target in chosen:
                turns.learn(seen(turns.target))


def spread_evenly(targets: list[Target], seconds: float) -> Round:
    return _round(list(map(_Turns, targets)), seconds * 1000, math.inf)


def whole(targets: list[Target]) -> Round:
    return {target: target.every_step for target in targets}


def in_part(targets: list[Target], part: tuple[int, int]) -> list[Target]:
    index, parts = part
    mine = set(sorted(target.subject.name for target in targets)[index::parts])
    return [target for target in targets if target.subject.name in mine]
