"""The job that runs a PR's code. It needs the database alone: no key, no GitHub, no shared disk."""

import contextlib
import threading
import time
from dataclasses import dataclass, field, replace
from functools import partial

import structlog

from shardbot.builds.environments import installable, nightly_python
from shardbot.builds.settings import BuildChoice, NoBuildFits
from shardbot.errors import UsageError
from shardbot.gate.results import STILL_RUNNING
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
from shardbot.watcher import Watcher
from shardbot_validator.protocol.report import Report

log = structlog.get_logger()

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
                report = self._watcher(review, part).run(partial(self._compare, review, part, *sources), self.host)
        except (UsageError, NoBuildFits) as error:
            report = review.order.commits.not_validated(str(error))
        finally:
            # Stopping the service ends the review's processes too, and what is left must not pass for a result.
            if self.stopping.wait(_STOP_SECONDS):
                threading.Event().wait()  # The job stays unfinished, so it is taken over.
            outlasting_the_database(self.store.forget_starts)(review_id, part)
            self._current.clear()
        self._end(review, part, self.device, report)

    def _compare(self, review: Review, part: int, change: Change, build: BuildChoice, host: Host) -> Report:
        options = replace(review.order.options, device=self.device)
        build = installable(build, self.settings.build, host)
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

    def _watcher(self, review: Review, part: int) -> Watcher:
        news, quiet_until = threading.Event(), 0.0

        def keep(confirmed: Report) -> None:
            outlasting_the_database(self.store.set_progress)(review.id, part, confirmed)
            news.set()

        @outlasting_the_database
        def tell_news_and_ask_if_wanted() -> str | None:
            nonlocal quiet_until
            if news.is_set() and time.monotonic() > quiet_until:
                news.clear()
                outlasting_the_database(self.queues.update_pull)(review.order.repository, review.order.pull)
                quiet_until = time.monotonic() + _NEWS_SECONDS
            return None if self.store.is_active(review.id) else "The PR was closed, or has a newer commit"

        return Watcher(
            commits=review.order.commits,
            seconds=self.settings.run_timeout_seconds,
            keep=keep,
            unfinished=STILL_RUNNING,
            reason_to_stop=tell_news_and_ask_if_wanted,
            stopped=partial(self._end, review, part, None),
            confirmed=self.store.progress(review).get(part),
        )

    @outlasting_the_database
    def _end(self, review: Review, part: int, device: Device | None, report: Report) -> None:
        if self.store.is_active(review.id):
            end_part(self.store, self.queues, review, part, report, device)
