"""Varies the cases that came nearest to an edited statement that none has executed."""

import contextlib
from collections.abc import Iterator

from shardbot.review.planning.target import Target
from shardbot.review.running.checking import Checker
from shardbot.runner.server import TaskFailed
from shardbot_validator.protocol.results import Cases

_ROUNDS = _SUBJECTS = 3
_MILLISECONDS_FOR_A_SUBJECT = 1000


def _has_unreached_edits(checker: Checker) -> bool:
    coverage, executed = checker.coverage, (checker.executed_at_head, checker.executed_at_base)
    return any(coverage.why_without_effect(edit, *executed) for edit in coverage.by_cases if edit.at_head)


def _mutants(checker: Checker, target: Target, seed: int) -> Iterator[Cases]:
    own = checker.by_subject[target.subject.name]
    parents = Cases.with_others(*(cases for _, cases in own.nearest))
    count = max(1, _MILLISECONDS_FOR_A_SUBJECT // target.subject.workload.milliseconds)
    with contextlib.suppress(TaskFailed):  # A plain op crashed on a mutant. No planned work is lost.
        mutants = checker.planner.mutate(parents, count, seed)
        if fresh := [case for case in mutants.cases if case["id"] not in own.head.results]:
            yield mutants.only(fresh)


def mutate_toward_the_unreached(checker: Checker, targets: list[Target]) -> Iterator[None]:
    """Yields after each round."""
    results = ((target, checker.by_subject.get(target.subject.name)) for target in targets)
    nearness = {target: own.nearest[0][0] for target, own in results if own and own.nearest}
    nearest, first_seed = sorted(nearness, key=lambda own: -nearness[own])[:_SUBJECTS], checker.planner.scope.seed
    for seed in range(first_seed, first_seed + _ROUNDS):
        if nearest and _has_unreached_edits(checker):
            checker.run_these([(target, cases) for target in nearest for cases in _mutants(checker, target, seed)])
            yield
