"""Sends cases to a tree in batches. What fails to come back is lost, and is never taken for a result."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.results import Cases, Checked, Decided
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.protocol.subjects import OPERATIONS, is_op
from shardbot_validator.protocol.tasks import Check, Decide, Task

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")
CASES_PER_TASK = 400  # A fork costs as much as twenty cases.
_DECISIONS_PER_TASK = 1200
_MILLISECONDS_PER_TASK = 30_000
_MOST_TIMEOUTS = 6
_GAVE_UP = f"not run, since {_MOST_TIMEOUTS} other subjects had timed out"


def batches(work: Sequence[Cases], per_task: int) -> Iterator[list[int]]:
    """Positions in `work`. Ops share a process; any other subject needs one to itself."""
    open_batches: dict[object, tuple[list[int], float]] = {}
    for position, cases in enumerate(work):
        kind = cases.device, is_op(cases.subject) or cases.subject
        each = (
            OPERATIONS[cases.subject].milliseconds / _MILLISECONDS_PER_TASK
            if cases.subject in OPERATIONS
            else 1 / per_task
        )
        batch, share = open_batches.pop(kind, ([], 0))
        if batch and share + each * len(cases.cases) > 1:
            yield batch
            batch, share = [], 0
        open_batches[kind] = [*batch, position], share + each * len(cases.cases)
    yield from (batch for batch, _ in open_batches.values())


class _Runner(Generic[Answer]):
    def __init__(self, validator: Validator, task: Callable[[list[Cases]], Task[list[Answer]]]) -> None:
        self._validator, self._task = validator, task
        self._failed: dict[str, TaskFailed] = {}
        """A subject of which one step fails is lost, so its other steps are not tried."""

    def _why_not(self, cases: Cases) -> TaskFailed | None:
        timeouts = sum(failure.kind in ("out of CPU", "stalled") for failure in list(self._failed.values()))
        return self._failed.get(cases.subject) or (TaskFailed(_GAVE_UP) if timeouts >= _MOST_TIMEOUTS else None)

    def _together(self, batch: list[Cases]) -> list[Answer]:
        answers = self._validator.run(self._task(batch), batch[0].device)
        if len(answers) != len(batch):
            raise TaskFailed("the validator's reply is malformed")
        return answers

    def _alone(self, cases: Cases) -> Answer | TaskFailed:
        try:
            return self._why_not(cases) or self._together([cases])[0]
        except TaskFailed as failure:
            return self._failed.setdefault(cases.subject, failure)

    def _batch(self, batch: list[Cases]) -> list[Answer | TaskFailed]:
        if len(batch) > 1 and not any(map(self._why_not, batch)):
            try:
                return list(self._together(batch))
            except TaskFailed as failure:
                log.info("%s failed together: %r", [cases.subject for cases in batch], str(failure))
        return list(map(self._alone, batch))

    def run(self, work: Sequence[Cases], per_task: int, stage: str, host: Host) -> list[Answer | TaskFailed]:
        tasks, results = [tuple(batch) for batch in batches(work, per_task)], dict[int, Answer | TaskFailed]()
        for batch, answers in each_done(lambda batch: self._batch([work[at] for at in batch]), tasks, stage, host):
            results |= dict(zip(batch, answers, strict=True))
        return [results[position] for position in range(len(work))]


def check_all(
    validator: Validator, work: Sequence[Cases], scope: Scope, watched: list[str], host: Host, stage: str
) -> list[Checked | TaskFailed]:
    runner = _Runner(validator, lambda batch: Check(batch, scope, watched, validator.speed_ups))
    return runner.run(work, CASES_PER_TASK, stage, host)


def decide_all(
    validator: Validator, work: Sequence[Cases], watched: list[str], infers_shapes: bool, host: Host, stage: str
) -> list[Decided | TaskFailed]:
    runner = _Runner(validator, lambda batch: Decide(batch, watched, validator.speed_ups, infers_shapes))
    return runner.run(work, _DECISIONS_PER_TASK, stage, host)
