"""The DBOS queues, and the three kinds of job on them. Each job is one step that can safely run twice."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn

import sqlalchemy as sa
import structlog
import tenacity
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, _serialization
from pydantic import TypeAdapter

from shardbot.errors import Outage
from shardbot.github.connection import GitHubError
from shardbot.github.events import PullEvent
from shardbot.github.records import Pull
from shardbot.service.records import Device, Review, pull_key

log = structlog.get_logger()

# Queued jobs outlast an upgrade, and the metrics show the queues, so an update is still stored as a `look`.
UPDATES, FETCHES = "looks", "fetches"
_UPDATE_JOB = "look"
_JOBS_VERSION = "1"
DEVICES: tuple[Device, ...] = ("cpu", "cuda")
"""Each is also the name of its workers' queue."""
ATTEMPTS = 4
"""For a job that fails in our own code, or kills its worker. An outage is waited out, however long."""

_APPLICATION = "shardbot"
_POLL_SECONDS = 0.2
_LONGEST_DELAY_SECONDS = 120
_KEEP_JOBS = timedelta(days=3)  # As long as GitHub can repeat a delivery.
_FAILED = ["ERROR", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"]
_BRIEF: dict[str, Any] = {"load_input": False, "load_output": False}

outlasting_the_database = tenacity.retry(
    retry=tenacity.retry_if_exception_type(sa.exc.OperationalError), wait=tenacity.wait_fixed(2)
)


@dataclass(frozen=True, kw_only=True)
class Update:
    event: PullEvent
    by_neighbour: bool = False
    """Asked for by a PR of its stack or at its commit, with no news from GitHub."""
    listed: Pull | None = None
    """The PR as the sweep found it."""


_UPDATE = TypeAdapter(Update)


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

    def _enqueue(
        self, job: str, key: str, queue: str, partition: str | None, *arguments: object, delay: float = 0
    ) -> None:
        options = EnqueueOptions(
            workflow_name=job, workflow_id=f"{job}-{key}", queue_name=queue, app_version=_JOBS_VERSION
        )
        if partition:
            options["queue_partition_key"] = partition
        if delay:
            options["delay_seconds"] = delay
        self._client.enqueue(options, *arguments)

    def update(self, update: Update, *, key: str | None = None) -> None:
        """At most once for a `key`, or for a comment."""
        event = update.event
        partition = pull_key(event.repository, event.name)
        key = event.requests[0].id if event.requests else key or uuid.uuid4().hex
        self._enqueue(_UPDATE_JOB, f"{partition}-{key}", UPDATES, partition, _UPDATE.dump_python(update, mode="json"))

    def update_pull(self, repository: str, name: str, *, key: str | None = None) -> None:
        self.update(Update(event=PullEvent(repository=repository, name=name)), key=key)

    def fetch(self, review: Review) -> None:
        self._enqueue("fetch", review.id, FETCHES, None, review.id, 0)

    def review(self, review: Review, part: int, device: Device) -> None:
        # Workers take turns among the partitions, so one user's many reviews do not starve another's.
        self._enqueue("review", f"{review.id}-{part}", device, review.user, review.id, part)

    def waiting_out_outages(self, job: str, queue: str, function: Callable[[str, int], None]) -> Callable[..., None]:
        """`function`, queued again after an outage, so that waiting holds up neither a worker nor another PR."""

        def attempt(review_id: str, part: int, failures: int = 0) -> None:
            try:
                function(review_id, part)
            except (Outage, GitHubError) as error:
                delay = min(2**failures, _LONGEST_DELAY_SECONDS)
                log.warning("job put off", job=job, run=review_id, seconds=delay, error=str(error))
                key, partition = f"{review_id}-{part}-again-{failures}", None if queue == FETCHES else "put off"
                self._enqueue(job, key, queue, partition, review_id, part, failures + 1, delay=delay)

        return attempt

    def lengths(self) -> dict[str, int]:
        """The jobs waiting or running, by queue. DBOS could only list them."""
        table = "workflow_status" if self._engine.dialect.name == "sqlite" else "dbos.workflow_status"
        unfinished = "status IN ('DELAYED', 'ENQUEUED', 'PENDING')"
        query = f"SELECT queue_name, count(*) FROM {table} WHERE {unfinished} GROUP BY queue_name"
        with self._engine.connect() as connection:
            counted = {row[0]: row[1] for row in connection.execute(sa.text(query))}
        return dict.fromkeys((UPDATES, FETCHES, *DEVICES), 0) | counted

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
        """Give `handle` the review and part of each job that has raised too often."""
        for job in self._client.list_workflows(status=_FAILED, name=["fetch", "review"], load_output=False):
            if job.input:
                handle(*job.input["args"][:2])
            self._client.delete_workflow(job.workflow_id)

    def prune(self, keep: timedelta = _KEEP_JOBS) -> None:
        before = (datetime.now(UTC) - keep).isoformat()
        while old := self._client.list_workflows(status=["SUCCESS", *_FAILED], end_time=before, limit=500, **_BRIEF):
            self._client.delete_workflows([job.workflow_id for job in old])


def start_jobs(
    database_url: str,
    executor_id: str,
    queues: Queues,
    *,
    update: Callable[[Update], None] | None = None,
    fetch: Callable[[str, int], None] | None = None,
    review: tuple[Device, Callable[[str, int], None]] | None = None,
) -> None:
    """Run the given kinds of job in this process, those that `executor_id` left unfinished first."""
    # DBOS unpickles any row that asks for it. That would let a worker run code where the App's key is.
    # Its public API cannot turn that off, so pyproject.toml pins the version that this line is tested on.
    _serialization.DBOSDefaultSerializer.deserialize = _refuse_pickle  # type: ignore[method-assign, assignment]
    DBOS(
        config={
            "name": _APPLICATION,
            "system_database_url": database_url,
            "application_version": _JOBS_VERSION,
            "executor_id": executor_id,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
            "sys_db_pool_size": 10,
        }
    )
    listened = []
    if update:
        _register(_UPDATE_JOB, lambda fields, *_: update(_read_update(fields)), restarts=20)
        listened.append(UPDATES)
    if fetch:
        _register("fetch", queues.waiting_out_outages("fetch", FETCHES, fetch), restarts=20)
        listened.append(FETCHES)
    if review:
        # DBOS cannot tell a crash from an orderly stop, so the worker counts crashes itself.
        _register("review", queues.waiting_out_outages("review", *review), restarts=10_000)
        listened.append(review[0])
    DBOS.listen_queues(listened)
    DBOS.launch()
    polled: dict[str, Any] = {"polling_interval_sec": _POLL_SECONDS, "on_conflict": "always_update"}
    DBOS.register_queue(UPDATES, worker_concurrency=4, partition_concurrency=1, **polled)
    DBOS.register_queue(FETCHES, worker_concurrency=1, **polled)
    for device in DEVICES:
        DBOS.register_queue(device, worker_concurrency=1, partition_worker_concurrency=1, **polled)


def _register(name: str, function: Callable[..., None], *, restarts: int) -> None:
    @DBOS.step(name=f"{name}_step", retries_allowed=True, max_attempts=ATTEMPTS)
    @outlasting_the_database  # Its absence is not the job's failure.
    def step(*arguments: Any) -> None:
        function(*arguments)

    @DBOS.workflow(name=name, max_recovery_attempts=restarts)
    def job(*arguments: Any) -> None:
        step(*arguments)


def _read_update(fields: dict[str, Any]) -> Update:
    if "subject" in fields:  # Queued under database format 1.
        fields = {"event": fields | {"name": fields["subject"]}}
    return _UPDATE.validate_python(fields)


def _refuse_pickle(serialized: str) -> NoReturn:
    raise ValueError("shardbot stores no pickles, so it loads none")
