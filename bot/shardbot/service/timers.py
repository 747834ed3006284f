"""The coordinator's timers, which make up for lost deliveries, dead workers and jobs that will never end."""

import functools
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

import structlog

from shardbot.github.connection import GitHubError
from shardbot.github.events import PullEvent, requests_in
from shardbot.service.coordinator import Coordinator
from shardbot.service.decisions import fingerprint
from shardbot.service.queues import ATTEMPTS

log = structlog.get_logger()

_OVERLAP_SECONDS = 120  # GitHub's lists lag, and its clock is not ours.
_MAX_LOOK_BACK_SECONDS = 3 * 86400  # Requests are remembered for longer, so none is followed twice.


def every(seconds: float, task: Callable[[], None]) -> None:
    def loop() -> None:
        while True:
            try:
                task()
            except Exception:
                log.exception("a timer failed, and will try again")
            time.sleep(seconds)

    threading.Thread(target=loop, daemon=True).start()


def start_timers(coordinator: Coordinator) -> None:
    settings = coordinator.settings
    every(min(settings.worker_timeout_seconds / 4, 5), functools.partial(supervise, coordinator))
    every(3600, coordinator.store.prune)
    every(3600, coordinator.queues.prune)
    for repository in settings.repositories:
        every(settings.sweep_seconds, functools.partial(sweep, coordinator, repository))


def supervise(coordinator: Coordinator) -> None:
    store, queues, limit = coordinator.store, coordinator.queues, coordinator.settings.run_timeout_seconds

    def give_up_part(run_id: str, part: int) -> None:
        if (run := store.run(run_id)) and run.state == "active":
            coordinator.give_up(run, f"The job failed {ATTEMPTS} times. The service's log has the cause", part=part)

    for worker in queues.busy_workers() - coordinator.live_workers().keys():
        log.warning("taking over from a silent worker", worker=worker)
        queues.take_over(worker)
    queues.move_waiting_reviews(to=coordinator.device())
    queues.clear_failures(give_up_part)
    for run in store.active_runs():
        if time.time() - run.created_at > limit and len(store.parts(run)) != run.parts:
            cause = "The run did not end" if run.parts else "No worker took this run"
            coordinator.give_up(run, f"{cause} within {limit:g} s")


def sweep(coordinator: Coordinator, repository: str) -> None:
    """Look at whatever changed since the last sweep. The first starts from now, and leaves older PRs in peace."""
    store, started, cursor = coordinator.store, int(time.time()), f"swept {repository}"
    if (stored := store.fact(cursor)) is None:
        store.set_fact(cursor, stored := str(started))
    since = datetime.fromtimestamp(max(int(stored), started - _MAX_LOOK_BACK_SECONDS), UTC)
    try:
        _sweep_pulls(coordinator, repository, since)
        _sweep_comments(coordinator, repository, since)
    except GitHubError as error:
        log.warning("sweep failed", repository=repository, error=str(error))
    else:
        store.set_fact(cursor, str(max(int(stored), started - _OVERLAP_SECONDS)))


def _sweep_pulls(coordinator: Coordinator, repository: str, since: datetime) -> None:
    store, client = coordinator.store, coordinator.client(repository)
    pulls = {str(pull.number): pull for pull in client.pulls_updated_since(since)}
    pulls |= {group.head.ref: group for group in client.merge_groups()}
    stale = {subject.name for subject in store.unsettled_subjects() if subject.repository == repository}
    for name, pull in pulls.items():
        subject = store.subject(repository, name)
        if fingerprint(pull) != (subject.fingerprint if subject else ""):
            stale.add(name)
    for name in stale:
        coordinator.queues.look(PullEvent(repository=repository, subject=name), asked_at=time.time())


def _sweep_comments(coordinator: Coordinator, repository: str, since: datetime) -> None:
    for comment in coordinator.client(repository).comments_since(since):
        if comment.pull_number and (requests := requests_in(comment, name=coordinator.settings.name)):
            event = PullEvent(repository=repository, subject=str(comment.pull_number), requests=requests)
            coordinator.queues.look(event)
