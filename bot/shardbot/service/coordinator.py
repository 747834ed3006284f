"""What the jobs that hold the App's key have in common."""

import secrets
import time
from dataclasses import dataclass

import structlog

from shardbot.gate.commands import Validate
from shardbot.gate.commits import Commits
from shardbot.github.client import Client
from shardbot.github.connection import Connection
from shardbot.github.mirror import Mirror
from shardbot.service import decisions
from shardbot.service.queues import Queues
from shardbot.service.records import Device, Order, Run, Subject
from shardbot.service.store import Store
from shardbot.settings import Settings

log = structlog.get_logger()


@dataclass(frozen=True, kw_only=True)
class Coordinator:
    settings: Settings
    connection: Connection
    store: Store
    queues: Queues

    def client(self, repository: str) -> Client:
        return Client(self.connection, repository)

    def mirror(self, repository: str) -> Mirror:
        return Mirror(self.settings.state_dir / "git" / repository, self.client(repository))

    def live_workers(self) -> dict[str, Device]:
        return self.store.workers(within=self.settings.worker_timeout_seconds)

    def device(self) -> Device:
        known, alive = self.store.workers().values(), self.live_workers().values()
        settings = self.settings
        return decisions.choose_device(settings.device, known=known, alive=alive, fall_back=settings.cpu_fallback)

    def start_run(self, run_id: str, subject: Subject, commits: Commits, command: Validate, *, user: str) -> None:
        """Record the run. The look that asked for it sees that it is queued."""
        order = Order(
            repository=subject.repository,
            subject=subject.name,
            commits=commits,
            options=command.options(xfails_block=self.settings.xfails_block),
            full=command.reruns_gate,
        )
        self.store.add_run(Run(id=run_id, token=secrets.token_hex(16), user=user, order=order, created_at=time.time()))
        log.info("run started", run=run_id, head=commits.head, user=user, ops=command.ops)

    def give_up(self, run: Run, because: str, *, part: int | None = None) -> None:
        """End one part of a run, or all that are unfinished, as not validated."""
        log.warning("run given up", run=run.id, because=because)
        count = self.store.split_run(run.id, 1)
        for index in range(count) if part is None else [part]:
            self.store.add_part(run.id, index, run.order.commits.not_validated(because), None)
        self.queues.look_at(run.order.repository, run.order.subject)

    def page_url(self, run: Run) -> str | None:
        return f"{self.settings.public_url}/reports/{run.token}" if self.settings.public_url else None
