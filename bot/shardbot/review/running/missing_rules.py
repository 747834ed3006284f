"""Looks for the rules that an op lacks, starting from the cases in which it communicated or had none."""

import functools

from shardbot.review.planning.budget import ENOUGH_FOR_A_REPORT, whole
from shardbot.review.planning.target import Target
from shardbot.review.running.checking import Checker
from shardbot.review.running.results import SubjectResults
from shardbot.review.running.rounds import plans_of
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot_validator.protocol.results import Cases, Plan
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import FindMissing

_MOST_PLANNED_FOR_IT = 3
"""Of the ops whose whole plan has not been made yet."""


def _has_run_enough(target: Target, own: SubjectResults | None) -> bool:
    is_long_enough = own and not own.why_incomplete and 0 < min(own.planned, ENOUGH_FOR_A_REPORT) <= own.ran
    return bool(is_op(target.subject.name) and target.runs_values and is_long_enough)


def _search(checker: Checker, plan: Cases) -> None:
    @functools.cache
    def missing(lacking: tuple[str, ...]) -> dict[str, str]:
        task = FindMissing(plan, list(lacking), checker.planner.scope)
        return checker.trees.head.run(task, plan.device) if lacking else {}

    own = checker.by_subject[plan.subject]
    try:
        own.head.missing, own.base.missing = (missing(tuple(own.lacking_a_rule(side))) for side in (own.head, own.base))
    except TaskFailed as failure:
        checker.notes.append(f"The search for missing rules of {plan.subject} failed: {failure}")


def find_missing_rules(checker: Checker, targets: list[Target]) -> None:
    """A rule must hold on every call of the whole plan, though less of it may have run."""
    chosen = [target for target in targets if _has_run_enough(target, checker.by_subject.get(target.subject.name))]
    samples = [own for own in chosen if (it := checker.by_subject[own.subject.name]).ran < it.planned]
    chosen = [own for own in chosen if own not in samples[_MOST_PLANNED_FOR_IT:]]
    plans = plans_of(whole(chosen), checker.planner)
    longer = [t.subject for t in chosen if t.subject.cases_once_registered > t.subject.workload.cases]
    plans |= checker.planner.plan({subject.name: subject.cases_once_registered for subject in longer})
    made = {name: plan.cases for name, plan in plans.items() if isinstance(plan, Plan)}
    searches = each_done(
        lambda name: _search(checker, made[name]), list(made), "Looking for missing rules", checker.planner.host
    )
    list(searches)
