"""The coordinator's timers, which make up for lost deliveries, dead workers and jobs that keep failing."""

import functools
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

import structlog

from shardbot.github.connection import GitHubError
from shardbot.github.events import PullEvent, requests_in
from shardbot.github.records import Pull
from shardbot.service.coordinator import Coordinator
from shardbot.service.queues import ATTEMPTS, Update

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
    store, queues = coordinator.store, coordinator.queues

    def give_up(review_id: str, part: int) -> None:
        if (review := store.review(review_id)) and review.state == "active":
            coordinator.give_up(review, part, f"The job failed {ATTEMPTS} times. The service's log has the cause")

    for worker in queues.busy_workers() - coordinator.live_workers().keys():
        log.warning("taking over from a silent worker", worker=worker)
        queues.take_over(worker)
    queues.move_waiting_reviews(to=coordinator.device())
    queues.clear_failures(give_up)
    for review in filter(coordinator.is_overdue, store.active_reviews()):
        queues.update_pull(review.order.repository, review.order.pull, key=f"overdue-{review.id}")


def sweep(coordinator: Coordinator, repository: str) -> None:
    """Update whatever changed since the last sweep. The first starts from now, and leaves older PRs in peace."""
    store, client, cursor = coordinator.store, coordinator.client(repository), f"swept {repository}"
    if (stored := store.fact(cursor)) is None:
        store.set_fact(cursor, stored := str(int(time.time())))
    try:
        groups = client.merge_groups()
        now = int(client.connection.answered_at)  # GitHub's clock dates what we ask for, and ours may be wrong.
        start = min(int(stored), now)
        since = datetime.fromtimestamp(max(start, now - _MAX_LOOK_BACK_SECONDS), UTC)
        _sweep_pulls(coordinator, repository, groups, since)
        _sweep_comments(coordinator, repository, since)
    except GitHubError as error:
        log.warning("sweep failed", repository=repository, error=str(error))
    else:
        store.set_fact(cursor, str(max(start, now - _OVERLAP_SECONDS)))


def _sweep_pulls(coordinator: Coordinator, repository: str, groups: list[Pull], since: datetime) -> None:
    store, queues = coordinator.store, coordinator.queues
    pulls = {str(pull.number): pull for pull in coordinator.client(repository).pulls_updated_since(since)}
    for name, pull in (pulls | {group.head.ref: group for group in groups}).items():
        tracked = store.pull(repository, name)
        if pull.fingerprint != (tracked.fingerprint if tracked else ""):
            event = PullEvent(repository=repository, name=name, fingerprint=pull.fingerprint)
            queues.update(Update(event=event, listed=None if tracked else pulls.get(name)))
    for tracked in store.unsettled_pulls():
        if tracked.repository == repository:
            event = PullEvent(repository=repository, name=tracked.name, fingerprint=tracked.fingerprint)
            queues.update(Update(event=event))


def _sweep_comments(coordinator: Coordinator, repository: str, since: datetime) -> None:
    for comment in coordinator.client(repository).comments_since(since):
        if comment.pull_number and (requests := requests_in(comment, name=coordinator.settings.name)):
            event = PullEvent(repository=repository, name=str(comment.pull_number), requests=requests)
            coordinator.queues.update(Update(event=event))
