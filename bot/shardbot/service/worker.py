"""The job that runs a PR's code. It needs the database alone: no key, no GitHub, no shared disk."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import sqlalchemy as sa
import structlog

from shardbot.builds.environments import nightly_python
from shardbot.builds.settings import BuildChoice
from shardbot.errors import Cancelled, UsageError
from shardbot.options import Options
from shardbot.review import diff
from shardbot.review.on_build import diff_on_build
from shardbot.runner.host import Host
from shardbot.service import decisions
from shardbot.service.queues import Queues
from shardbot.service.records import Device, Run
from shardbot.service.store import Store
from shardbot.settings import Settings
from shardbot.trees.changes import Change
from shardbot_validator.report import Report

log = structlog.get_logger()

_WATCH_SECONDS = 0.5
_STOP_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True)
class Worker:
    id: str
    device: Device
    host: Host
    settings: Settings
    store: Store
    queues: Queues
    stopping: threading.Event = field(default_factory=threading.Event)

    def heartbeat(self, *, leaving: bool = False) -> None:
        self.store.heartbeat(self.id, self.device, leaving=leaving)

    def review(self, run_id: str, part: int) -> None:
        run, sources = self.store.run(run_id), self.store.sources(run_id)
        if run is None or sources is None:
            return
        log.info("review started", run=run_id, part=part, worker=self.id)
        try:
            with self._cancelled_with(run_id) as cancelled:
                report = self._compare(run, part, *sources, replace(self.host, cancelled=cancelled))
        except Cancelled:
            log.info("review cancelled", run=run_id, part=part)
            return
        except UsageError as error:
            report = run.order.commits.not_validated(str(error))
        # Stopping the service ends the review's processes too, and what is left of it must not pass for a result.
        if self.stopping.wait(_STOP_SECONDS):
            threading.Event().wait()  # The job stays unfinished, so it is taken over.
        self.store.split_run(run_id, 1)  # In case it ended before that was decided.
        self.store.add_part(run_id, part, report, self.device)
        self.queues.look_at(run.order.repository, run.order.subject)

    def _compare(self, run: Run, part: int, change: Change, build: BuildChoice, host: Host) -> Report:
        options = replace(run.order.options, device=self.device)
        parts = run.parts or self.store.split_run(run.id, self._count_parts(change, build, options, host))
        for other in range(1, parts) if part == 0 else ():
            self.queues.review(run, other, self.device)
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
        return decisions.count_parts(ops=len(ops), workers=peers)

    @contextlib.contextmanager
    def _cancelled_with(self, run_id: str) -> Iterator[threading.Event]:
        """An event that is set once nobody wants the run."""
        over = threading.Event()

        def watch() -> None:
            while not over.wait(_WATCH_SECONDS):
                with contextlib.suppress(sa.exc.SQLAlchemyError):
                    if not self.store.is_active(run_id):
                        over.set()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield over
        finally:
            over.set()
