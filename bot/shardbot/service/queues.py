"""The DBOS queues, and the three kinds of job on them. Each job is one step that can safely run twice."""

import uuid
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn

import sqlalchemy as sa
import tenacity
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, _serialization

from shardbot.github.events import PullEvent, Request
from shardbot.service.database import FORMAT
from shardbot.service.records import Device, Run, subject_key

LOOKS, FETCHES = "looks", "fetches"
DEVICES: tuple[Device, ...] = ("cpu", "cuda")
"""Each is also the name of its workers' queue."""
ATTEMPTS = 4

_APPLICATION = "shardbot"
_POLL_SECONDS = 0.2
_KEEP_JOBS = timedelta(days=3)  # As long as GitHub can repeat a delivery.
_FAILED = ["ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_BRIEF: dict[str, Any] = {"load_input": False, "load_output": False}


class Queues:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        # With the database down, the listener must answer 503 rather than wait.
        self._client = DBOSClient(
            system_database_engine=engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APPLICATION,
            retry_connection_errors=False,
            lazy=True,
        )

    def _enqueue(self, job: str, key: str, queue: str, partition: str | None, *arguments: object) -> None:
        options = EnqueueOptions(workflow_name=job, workflow_id=f"{job}-{key}", queue_name=queue, app_version=FORMAT)
        if partition:
            options["queue_partition_key"] = partition
        self._client.enqueue(options, *arguments)

    def look(self, event: PullEvent, *, key: str | None = None, asked_at: float | None = None) -> None:
        """At most once for a `key`. With `asked_at`, any look that starts after that time will do instead."""
        partition = subject_key(event.repository, event.subject)
        key = event.requests[0].id if event.requests else key or uuid.uuid4().hex
        self._enqueue("look", f"{partition}-{key}", LOOKS, partition, asdict(event), asked_at)

    def look_at(self, repository: str, subject: str | int) -> None:
        self.look(PullEvent(repository=repository, subject=str(subject)))

    def fetch(self, run: Run) -> None:
        self._enqueue("fetch", run.id, FETCHES, None, run.id, 0)

    def review(self, run: Run, part: int, device: Device) -> None:
        # Workers take turns among the partitions, so one user's many runs do not starve another's.
        self._enqueue("review", f"{run.id}-{part}", device, run.user, run.id, part)

    def lengths(self) -> dict[str, int]:
        """The jobs waiting or running, by queue. DBOS could only list them."""
        table = "workflow_status" if self._engine.dialect.name == "sqlite" else "dbos.workflow_status"
        query = f"SELECT queue_name, count(*) FROM {table} WHERE status IN ('ENQUEUED', 'PENDING') GROUP BY queue_name"
        with self._engine.connect() as connection:
            counted = {row[0]: row[1] for row in connection.execute(sa.text(query))}
        return dict.fromkeys((LOOKS, FETCHES, *DEVICES), 0) | counted

    def busy_workers(self) -> set[str]:
        running = self._client.list_workflows(status="PENDING", queue_name=list(DEVICES), **_BRIEF)
        return {job.executor_id for job in running if job.executor_id}

    def take_over(self, worker_id: str) -> None:
        DBOS.recover_workflows([worker_id])

    def move_waiting_reviews(self, *, to: Device) -> None:
        others: list[str] = [device for device in DEVICES if device != to]
        if waiting := self._client.list_workflows(status="ENQUEUED", queue_name=others, **_BRIEF):
            self._client.resume_workflows([job.workflow_id for job in waiting], queue_name=to)

    def clear_failures(self, handle: Callable[[str, int], None]) -> None:
        """Give `handle` the run and part of each job that has raised, or lost its worker, too often."""
        for job in self._client.list_workflows(status=_FAILED, name=["fetch", "review"], load_output=False):
            if job.input:
                handle(*job.input["args"])
            self._client.delete_workflow(job.workflow_id)

    def prune(self, keep: timedelta = _KEEP_JOBS) -> None:
        before = (datetime.now(UTC) - keep).isoformat()
        while old := self._client.list_workflows(status=["SUCCESS", *_FAILED], end_time=before, limit=500, **_BRIEF):
            self._client.delete_workflows([job.workflow_id for job in old])


def start_jobs(
    database_url: str,
    executor_id: str,
    *,
    look: Callable[[PullEvent, float | None], None] | None = None,
    fetch: Callable[[str], None] | None = None,
    review: tuple[Device, Callable[[str, int], None]] | None = None,
) -> None:
    """Run the given kinds of job in this process, those that `executor_id` left unfinished first."""
    # DBOS unpickles any row that asks for it. That would let a worker run code where the App's key is.
    _serialization.DBOSDefaultSerializer.deserialize = _refuse_pickle  # type: ignore[method-assign, assignment]
    DBOS(
        config={
            "name": _APPLICATION,
            "system_database_url": database_url,
            "application_version": FORMAT,
            "executor_id": executor_id,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
            "sys_db_pool_size": 10,
        }
    )
    queues = []
    if look:
        _register("look", lambda event, asked_at: look(_event(**event), asked_at), crashes=20)
        queues.append(LOOKS)
    if fetch:
        _register("fetch", lambda run_id, part: fetch(run_id), crashes=20)
        queues.append(FETCHES)
    if review:
        _register("review", review[1], crashes=ATTEMPTS - 1)
        queues.append(review[0])
    DBOS.listen_queues(queues)
    DBOS.launch()
    polled: dict[str, Any] = {"polling_interval_sec": _POLL_SECONDS, "on_conflict": "always_update"}
    DBOS.register_queue(LOOKS, worker_concurrency=4, partition_concurrency=1, **polled)
    DBOS.register_queue(FETCHES, worker_concurrency=1, **polled)
    for device in DEVICES:
        DBOS.register_queue(device, worker_concurrency=1, partition_worker_concurrency=1, **polled)


def _register(name: str, function: Callable[..., None], *, crashes: int) -> None:
    @DBOS.step(name=f"{name}_step", retries_allowed=True, max_attempts=ATTEMPTS)
    # An absent database is not the job's failure.
    @tenacity.retry(retry=tenacity.retry_if_exception_type(sa.exc.OperationalError), wait=tenacity.wait_fixed(2))
    def step(*arguments: Any) -> None:
        function(*arguments)

    @DBOS.workflow(name=name, max_recovery_attempts=crashes)
    def job(*arguments: Any) -> None:
        step(*arguments)


def _event(*, repository: str, subject: str, requests: list[dict[str, Any]]) -> PullEvent:
    return PullEvent(repository=repository, subject=subject, requests=tuple(Request(**fields) for fields in requests))


def _refuse_pickle(serialized: str) -> NoReturn:
    raise ValueError("shardbot stores no pickles, so it loads none")
