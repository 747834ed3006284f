"""Spends a budget on the subjects that a change may affect. It counts cases and never reads a clock.

First each subject gets the step that it is owed. The rest goes, round by round, to those that the steps so far show to
be nearest to the change. Subjects that take the same path through it queue together, so one case for each path runs
before a second of any.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from shardbot.review.planning.target import Seen, Target
from shardbot_validator.protocol.subjects import is_op

# Closeness: what a subject's weight is multiplied by, once its cases have run.
_STANDS_OUT = 4
_MISSES_THE_EDIT = 0.4
_MISSES_THE_FUNCTION = 0.05
_SEARCHING = {"op": 0.25, "other": 2}
"""For scouts, while some edited function has had no effect. The later cases of an op seldom reach other code."""
_FEW_SUBJECTS = 12
_EARNS_ITS_OWN_QUEUE = 0.4
"""Subjects of less weight share one, whatever paths they take."""
_SLOW_STEP_MILLISECONDS = 500
"""A slower subject would get no turn at all in proportion to its cost."""
_ROUND_SHARES = (0.125, 0.125, 0.25, 0.5, 0, 0)
"""Early rounds are short, so that a fault is shown soon. The last two give any rest to those that came near late."""
_SHARES_WHILE_UNCOVERED = (0.25,) * 4
"""Beyond the budget, for the subjects written for the edited code: an author would rather wait than get no verdict."""
_MOST_FOR_ONE_SUBJECT, _MOST_FOR_THE_ONLY_SUBJECT = 0.125, 0.5
"""Of the budget, at weight 1."""
_KEPT_FOR_THE_NEAREST = 0.25
"""Of the budget, however many first steps are owed."""

ENOUGH_FOR_A_REPORT = 192
"""Of an op's plan. More would seldom change its row, only find a rarer fault."""

Round = dict[Target, range]
"""For each target, positions in its plan."""


class Progress(Protocol):
    def seen(self, subject: str) -> Seen | None: ...

    @property
    def covers_the_change(self) -> bool: ...


class _Turns:
    """One target's place in the schedule."""

    def __init__(self, target: Target) -> None:
        self.target, self.taken, self.spent = target, 0, 0.0
        self.seen, self.closeness = Seen(plan_length=target.subject.workload.cases), 1.0
        self.plan_length = self.seen.plan_length

    @property
    def are_left(self) -> bool:
        return self.taken < self.plan_length

    @property
    def milliseconds(self) -> float:
        """Of its next step."""
        return self.target.milliseconds(self.taken, self.seen)

    def take(self, chosen: Round) -> float:
        start = chosen[self.target].start if self.target in chosen else self.taken
        cost = self.milliseconds
        self.taken, self.spent = self.taken + self.target.subject.workload.step, self.spent + cost
        chosen[self.target] = range(start, self.taken)
        return cost

    def due_at(self, weight: float) -> float:
        return (self.spent + self.milliseconds) / weight

    def closeness_from(self, *, is_rare: bool, is_covered: bool) -> float:
        target, seen = self.target, self.seen
        if seen.decides_differently or (seen.executed_an_edit and is_rare):
            return _STANDS_OUT
        if seen.executed_an_edit or target.needs_no_line:
            return 1
        if seen.path:
            return _MISSES_THE_EDIT if is_covered else _STANDS_OUT
        if target.is_a_scout and not is_covered:
            return _SEARCHING["op" if is_op(target.subject.name) else "other"]
        return _MISSES_THE_FUNCTION


def _learn(everyone: list[_Turns], progress: Progress) -> None:
    own = {turns: seen for turns in everyone if (seen := progress.seen(turns.target.subject.name))}
    is_rare = sum(seen.executed_an_edit for seen in own.values()) <= _FEW_SUBJECTS < len(own)
    by_name = {turns.target.subject.name: seen for turns, seen in own.items()}
    is_covered = progress.covers_the_change
    for turns in everyone:
        turns.seen = own.get(turns) or by_name.get(turns.target.like or "") or turns.seen
        turns.plan_length = own[turns].plan_length if turns in own else turns.plan_length
        if turns in own or turns.target.is_a_scout:
            turns.closeness = turns.closeness_from(is_rare=is_rare, is_covered=is_covered)


def _weights(everyone: list[_Turns]) -> Iterator[float]:
    queued: Counter[object] = Counter()
    for turns in everyone:
        target = turns.target
        has_own_queue = target.weight >= _EARNS_ITS_OWN_QUEUE
        queue = target.group, turns.seen.path if has_own_queue else frozenset(), turns.closeness
        queued[queue] += 1
        place = queued[queue] if has_own_queue else math.sqrt(queued[queue])
        slowness = math.sqrt(max(1, turns.milliseconds / _SLOW_STEP_MILLISECONDS))
        yield target.weight * turns.closeness * slowness / place


def _round(everyone: list[_Turns], milliseconds: float, most_for_one: float) -> Round:
    weights, chosen = list(_weights(everyone)), Round()
    queue = [(turns.due_at(weights[at]), at) for at, turns in enumerate(everyone) if turns.are_left]
    heapq.heapify(queue)
    while queue and milliseconds > 0:
        due, at = heapq.heappop(queue)
        if due > most_for_one and any(turns.taken for turns in everyone):
            break
        milliseconds -= everyone[at].take(chosen)
        if everyone[at].are_left:
            heapq.heappush(queue, (everyone[at].due_at(weights[at]), at))
    return chosen


def _owed(everyone: list[_Turns], milliseconds: float) -> Iterator[Round]:
    """The weightiest come first, in rounds that double."""
    chosen, left = Round(), milliseconds
    for turns in sorted(everyone, key=lambda turns: -turns.target.weight):
        left -= turns.take(chosen) if turns.target.at_least_one_step else 0
        if left <= 0:
            yield chosen
            milliseconds *= 2
            chosen, left = Round(), milliseconds
    yield from [chosen] if chosen else ()


def within_budget(targets: list[Target], seconds: float, progress: Progress | None = None) -> Iterator[Round]:
    """Each round is chosen by the `progress` that the one before has made."""
    everyone, budget = list(map(_Turns, targets)), seconds * 1000
    yield from _owed(everyone, _ROUND_SHARES[0] * budget)
    allowed = sum(turns.spent for turns in everyone)
    rest = max(budget - allowed, _KEPT_FOR_THE_NEAREST * budget)
    most_for_one = budget * max(_MOST_FOR_ONE_SUBJECT, _MOST_FOR_THE_ONLY_SUBJECT / max(1, len(everyone)))
    for share in _ROUND_SHARES:
        if progress:
            _learn(everyone, progress)
        allowed += share * rest
        if chosen := _round(everyone, allowed - sum(turns.spent for turns in everyone), most_for_one):
            yield chosen
    written_for_it = [turns for turns in everyone if turns.target.is_written_for_the_edit]
    for share in _SHARES_WHILE_UNCOVERED:
        if progress and not progress.covers_the_change and (chosen := _round(written_for_it, share * budget, math.inf)):
            yield chosen


def spread_evenly(targets: list[Target], seconds: float) -> Round:
    """Each gets at least one step."""
    everyone, first = list(map(_Turns, targets)), Round()
    spent = sum(turns.take(first) for turns in everyone)
    _round(everyone, seconds * 1000 - spent, math.inf)
    return {turns.target: range(turns.taken) for turns in everyone}


def whole(targets: list[Target]) -> Round:
    return {target: range(target.subject.workload.cases) for target in targets}


def whole_in_two(targets: list[Target], progress: Progress | None = None) -> Iterator[Round]:
    """The start of each plan, so that a fault is shown soon, and then what `progress` says is left of it."""
    yield {target: range(min(ENOUGH_FOR_A_REPORT, target.subject.workload.cases)) for target in targets}
    for_each = {own: progress and progress.seen(own.subject.name) for own in targets}
    lengths = {own: seen.plan_length if seen else own.subject.workload.cases for own, seen in for_each.items()}
    if rest := {
        own: range(ENOUGH_FOR_A_REPORT, length) for own, length in lengths.items() if length > ENOUGH_FOR_A_REPORT
    }:
        yield rest


def in_part(targets: list[Target], part: tuple[int, int]) -> list[Target]:
    """A scout stays with the one whose findings it follows."""
    index, parts = part
    names = {own: own.like if own.is_a_scout and own.like else own.subject.name for own in targets}
    mine = set(sorted(set(names.values()))[index::parts])
    return [target for target in targets if names[target] in mine]
