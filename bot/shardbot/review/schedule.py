"""Spends a budget on the subjects that a change may affect. It counts cases and never reads a clock.

Subjects that take the same path through the change form a group. Every group gets its turn, its first member the
most, so one case for each path runs before a second of any. What a round shows to be far from the change gets less.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shardbot.review.subjects import Subject

NEAR = 0.4
"""The closeness of cases that enter an edited function and miss the edit."""
_FAR = 0.05
_ROUNDS = (0.125, 0.125, 0.25, 0.5)
"""Shares of the budget. Early rounds are short, so that a fault is shown soon."""
_MOST_FOR_ONE = 0.125
"""Of the budget, for a subject of weight 1. So a narrow change leaves most of the budget unspent."""


@dataclass(kw_only=True, eq=False)
class Target:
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
    steps_taken: int = 0
    path: frozenset[int] = frozenset()
    """The watched lines that its cases have executed."""

    @property
    def steps(self) -> list[int]:
        workload = self.subject.workload
        return list(range(math.ceil(workload.cases / workload.step))) if self.order is None else self.order

    @property
    def step_milliseconds(self) -> int:
        return self.subject.workload.step * self.subject.workload.milliseconds

    def observe(self, watched: Iterable[int], edited: int) -> None:
        """The first `edited` of the watched lines are the edited ones."""
        self.path = self.path.union(watched)
        if not self.needs_no_line and edited:
            self.closeness = 1 if any(line < edited for line in self.path) else NEAR if self.path else _FAR


Round = dict[Target, list[int]]


def _weights(targets: list[Target]) -> Iterator[float]:
    ahead: Counter[object] = Counter()
    for target in targets:
        is_weak = target.weight < NEAR  # These share one queue, whatever paths they take.
        ahead[key := (target.group, frozenset() if is_weak else target.path)] += 1
        # A slow subject would get no turn at all in proportion to its cost.
        slowness = math.sqrt(max(1, target.step_milliseconds / 500))
        yield target.weight * target.closeness * slowness / (math.sqrt(ahead[key]) if is_weak else ahead[key])


def _round(targets: list[Target], milliseconds: float, most_for_one: float) -> Round:
    weights, chosen = list(_weights(targets)), Round()

    def due(position: int) -> tuple[float, int]:
        target = targets[position]
        is_owed = target.at_least_one_step and not target.steps_taken
        return 0 if is_owed else (target.steps_taken + 1) * target.step_milliseconds / weights[position], position

    queue = [due(position) for position, target in enumerate(targets) if target.steps_taken < len(target.steps)]
    heapq.heapify(queue)
    while queue and (
        queue[0][0] == 0
        or (milliseconds > 0 and (queue[0][0] <= most_for_one or not any(t.steps_taken for t in targets)))
    ):
        target = targets[position := heapq.heappop(queue)[1]]
        chosen.setdefault(target, []).append(target.steps[target.steps_taken])
        target.steps_taken += 1
        milliseconds -= target.step_milliseconds
        if target.steps_taken < len(target.steps):
            heapq.heappush(queue, due(position))
    return chosen


def within_budget(targets: list[Target], seconds: float, *, evenly: bool = False) -> Iterator[Round]:
    """Each round is chosen once the one before has been observed. `evenly` spends it all, in one round."""
    allowed = spent = 0.0
    for share in (1.0,) if evenly else _ROUNDS:
        allowed += share * seconds * 1000
        if chosen := _round(targets, allowed - spent, math.inf if evenly else _MOST_FOR_ONE * seconds * 1000):
            spent += sum(len(steps) * target.step_milliseconds for target, steps in chosen.items())
            yield chosen


def whole(targets: list[Target]) -> Round:
    for target in targets:
        target.order = None
    return {target: target.steps for target in targets}


def in_part(targets: list[Target], part: tuple[int, int]) -> list[Target]:
    index, parts = part
    mine = set(sorted(target.subject.name for target in targets)[index::parts])
    return [target for target in targets if target.subject.name in mine]
