"""The cases of a round, out of each subject's plan."""

from collections.abc import Iterator

from shardbot.review.planning.budget import Round
from shardbot.review.planning.plans import Planner
from shardbot.review.planning.target import Target
from shardbot.review.running.batches import CASES_PER_TASK
from shardbot.review.running.results import SubjectResults
from shardbot.runner.server import TaskFailed
from shardbot_validator.protocol.report.findings import NEEDS_CUDA
from shardbot_validator.protocol.results import Cases, Plan
from shardbot_validator.protocol.subjects import is_op

_PLAN_LENGTHS = (48, 192, 768)
"""An op's plan is made, and cached, at these lengths or whole."""


def _plan_length(target: Target, needed: int) -> int:
    name, workload = target.subject.name, target.subject.workload
    return min([workload.cases, *(length for length in _PLAN_LENGTHS if needed <= length and is_op(name))])


def _is_a_glance(target: Target, span: range, planner: Planner) -> bool:
    workload = target.subject.workload
    is_a_varied_op = is_op(target.subject.name) and planner.scope.profile.varies_samples
    return is_a_varied_op and span.stop <= workload.step and not workload.needs_cuda


def plans_of(chosen: Round, planner: Planner) -> dict[str, Plan | TaskFailed]:
    counts = {target.subject.name: _plan_length(target, span.stop) for target, span in chosen.items()}
    on_cuda = {t.subject.name: counts.pop(t.subject.name) for t in chosen if t.subject.workload.needs_cuda}
    if planner.head.gpu:
        return planner.plan(counts) | planner.plan(on_cuda, "cuda")
    return planner.plan(counts) | {name: Plan(cases=Cases(subject=name), why_empty=NEEDS_CUDA) for name in on_cuda}


def cases_of(chosen: Round, planner: Planner, by_subject: dict[str, SubjectResults]) -> Iterator[tuple[Target, Cases]]:
    """Also notes in `by_subject` how far each plan has been taken."""
    glances = {own.subject.name: span.stop for own, span in chosen.items() if _is_a_glance(own, span, planner)}
    plans = plans_of({own: span for own, span in chosen.items() if own.subject.name not in glances}, planner)
    plans |= planner.glance(glances)
    for target, span in chosen.items():
        workload, plan = target.subject.workload, plans[target.subject.name]
        own = by_subject.setdefault(target.subject.name, SubjectResults())
        if isinstance(plan, TaskFailed):
            own.why_incomplete, own.planned = f"its cases could not be planned: {plan}", own.ran
            continue
        cases = plan.cases.cases[: workload.cases]
        own.why_empty, own.input_names = plan.why_empty, plan.input_names
        if target.subject.name in glances:
            own.planned, cases = workload.cases, cases[: span.stop]
        else:
            own.planned, cases = len(cases) if plan.is_whole else workload.cases, cases[own.ran : span.stop]
            own.ran += len(cases)
        size = max(workload.step, CASES_PER_TASK) if target.is_asked_first else workload.step
        yield from ((target, plan.cases.only(cases[at : at + size])) for at in range(0, len(cases), size))
