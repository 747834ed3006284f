"""Sends cases to a tree in batches. What fails to come back is lost, and is never taken for a result."""

import logging
from collections.abc import Iterator, Sequence

from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.results import Cases, Checked
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.protocol.subjects import OPERATIONS, is_op
from shardbot_validator.protocol.tasks import Check

log = logging.getLogger(__name__)

_CASES_PER_TASK = 400  # A fork costs as much as twenty cases.
_MILLISECONDS_PER_TASK = 30_000
_MOST_TIMEOUTS = 6
_GAVE_UP = f"not run, since {_MOST_TIMEOUTS} other subjects had timed out"


def batches(work: Sequence[Cases]) -> Iterator[list[int]]:
    """Positions in `work`. Ops share a process; any other subject needs one to itself."""
    open_batches: dict[object, tuple[list[int], float]] = {}
    for position, cases in enumerate(work):
        kind = cases.device, is_op(cases.subject) or cases.subject
        each = (
            OPERATIONS[cases.subject].milliseconds / _MILLISECONDS_PER_TASK
            if cases.subject in OPERATIONS
            else 1 / _CASES_PER_TASK
        )
        batch, share = open_batches.pop(kind, ([], 0))
        if batch and share + each * len(cases.cases) > 1:
            yield batch
            batch, share = [], 0
        open_batches[kind] = [*batch, position], share + each * len(cases.cases)
    yield from (batch for batch, _ in open_batches.values())


class _Runner:
    def __init__(self, validator: Validator, scope: Scope, watched: list[str]) -> None:
        self._validator, self._scope, self._watched = validator, scope, watched
        self._failed: dict[str, TaskFailed] = {}
        """A subject of which one step fails is lost, so its other steps are not tried."""

    def _why_not(self, cases: Cases) -> TaskFailed | None:
        timeouts = sum(failure.kind in ("out of CPU", "stalled") for failure in list(self._failed.values()))
        return self._failed.get(cases.subject) or (TaskFailed(_GAVE_UP) if timeouts >= _MOST_TIMEOUTS else None)

    def _check(self, batch: list[Cases]) -> list[Checked]:
        task = Check(batch, self._scope, self._watched, self._validator.speed_ups)
        checked = self._validator.run(task, batch[0].device)
        if len(checked) != len(batch):
            raise TaskFailed("the validator's reply is malformed")
        return checked

    def _alone(self, cases: Cases) -> Checked | TaskFailed:
        try:
            return self._why_not(cases) or self._check([cases])[0]
        except TaskFailed as failure:
            return self._failed.setdefault(cases.subject, failure)

    def run(self, batch: list[Cases]) -> list[Checked | TaskFailed]:
        if len(batch) > 1 and not any(map(self._why_not, batch)):
            try:
                return list(self._check(batch))
            except TaskFailed as failure:
                log.info("checking %s failed: %r", [cases.subject for cases in batch], str(failure))
        return list(map(self._alone, batch))


def check_all(
    validator: Validator, work: Sequence[Cases], scope: Scope, watched: list[str], host: Host, stage: str
) -> list[Checked | TaskFailed]:
    runner, results = _Runner(validator, scope, watched), dict[int, Checked | TaskFailed]()
    tasks = [tuple(batch) for batch in batches(work)]
    for batch, checked in each_done(lambda batch: runner.run([work[at] for at in batch]), tasks, stage, host):
        results |= dict(zip(batch, checked, strict=True))
    return [results[position] for position in range(len(work))]
