"""The job that runs a PR's code. It needs the database alone: no key, no GitHub, no shared disk."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import sqlalchemy as sa
import structlog

from shardbot.builds.environments import nightly_python
from shardbot.builds.settings import BuildChoice
from shardbot.errors import Cancelled, UsageError
from shardbot.gate.results import STILL_RUNNING, incomplete, keeping, timed_out
from shardbot.options import Options
from shardbot.review import diff
from shardbot.review.on_build import diff_on_build
from shardbot.runner.host import Host
from shardbot.service import scheduling
from shardbot.service.parts import end_part
from shardbot.service.queues import ATTEMPTS, Queues, outlasting_the_database
from shardbot.service.records import Device, Review
from shardbot.service.store import Store
from shardbot.settings import Settings
from shardbot.trees.changes import Change
from shardbot_validator.protocol.report import Report

log = structlog.get_logger()

_WATCH_SECONDS = 0.5
_STOP_SECONDS = 0.1
_NEWS_SECONDS = 30  # The first fault is told at once. Each telling rewrites the comment, so later ones are gathered.


@dataclass(frozen=True, kw_only=True)
class Worker:
    id: str
    device: Device
    host: Host
    settings: Settings
    store: Store
    queues: Queues
    stopping: threading.Event = field(default_factory=threading.Event)
    _current: set[tuple[str, int]] = field(default_factory=set)

    def heartbeat(self) -> None:
        self.store.heartbeat(self.id, self.device)

    def leave(self) -> None:
        """An orderly stop is no crash, so it does not count against the review that it interrupts."""
        for review_id, part in list(self._current):
            self.store.forget_starts(review_id, part)
        self.store.heartbeat(self.id, self.device, leaving=True)

    def review(self, review_id: str, part: int) -> None:
        review, sources = self.store.review(review_id), self.store.sources(review_id)
        if review is None or sources is None or part in self.store.parts(review):
            return
        self._current.add((review_id, part))
        try:
            if self.store.count_start(review_id, part) > ATTEMPTS:
                report = review.order.commits.not_validated(f"The worker died {ATTEMPTS} times during this run")
            else:
                log.info("review started", run=review_id, part=part, worker=self.id)
                with self._watched(review, part) as host:
                    report = self._compare(review, part, *sources, host)
        except Cancelled:
            log.info("review cancelled", run=review_id, part=part)
            return
        except UsageError as error:
            report = review.order.commits.not_validated(str(error))
        finally:
            # Stopping the service ends the review's processes too, and what is left must not pass for a result.
            if self.stopping.wait(_STOP_SECONDS):
                threading.Event().wait()  # The job stays unfinished, so it is taken over.
            outlasting_the_database(self.store.forget_starts)(review_id, part)
            self._current.clear()
        outlasting_the_database(end_part)(self.store, self.queues, review, part, report, self.device)

    def _compare(self, review: Review, part: int, change: Change, build: BuildChoice, host: Host) -> Report:
        options = replace(review.order.options, device=self.device)
        parts = review.parts or self.store.split_review(review.id, self._count_parts(change, build, options, host))
        for other in range(1, parts) if part == 0 else ():
            self.queues.review(review, other, self.device)
        return diff_on_build(build, self.settings.build, change, replace(options, part=(part, parts)), host)

    def _count_parts(self, change: Change, build: BuildChoice, options: Options, host: Host) -> int:
        peers = list(self.store.workers(within=self.settings.worker_timeout_seconds).values()).count(self.device)
        if peers < 2 or build.source == "command":  # Each worker would have to compile PyTorch for itself.
            return 1
        installed = contextlib.nullcontext(host.python)
        with (
            nightly_python(build.version, self.settings.build, host)
            if build.source == "nightly"
            else installed as python
        ):
            ops = diff.affected_ops(change, options, replace(host, python=python))
        return scheduling.count_parts(ops=len(ops), workers=peers)

    @contextlib.contextmanager
    def _watched(self, review: Review, part: int) -> Iterator[Host]:
        """A host that keeps each fault as it is found, and is cancelled at the time limit or once nobody wants it.

        The time counts from here, so neither the queue nor an outage uses any of it.
        """
        over, news, limit = threading.Event(), threading.Event(), self.settings.run_timeout_seconds
        deadline, earlier = time.monotonic() + limit, self.store.progress(review).get(part)

        def found(partial: Report) -> None:
            report = keeping(earlier, incomplete(partial, STILL_RUNNING))
            outlasting_the_database(self.store.set_progress)(review.id, part, report)
            news.set()

        def watch() -> None:
            quiet_until = 0.0
            while not over.wait(_WATCH_SECONDS):
                with contextlib.suppress(sa.exc.SQLAlchemyError):
                    if not self.store.is_active(review.id):
                        over.set()
                    elif time.monotonic() > deadline:
                        end_part(self.store, self.queues, review, part, timed_out(review.order.commits, limit), None)
                        over.set()
                    elif news.is_set() and time.monotonic() > quiet_until:
                        news.clear()
                        outlasting_the_database(self.queues.update_pull)(review.order.repository, review.order.pull)
                        quiet_until = time.monotonic() + _NEWS_SECONDS

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield replace(self.host, cancelled=over, found=found)
        finally:
            over.set()
