"""What the jobs that hold the App's key have in common."""

import secrets
import time
from dataclasses import dataclass

import structlog

from shardbot.gate.commands import Validate
from shardbot.gate.results import Result
from shardbot.github.client import Client
from shardbot.github.connection import Connection
from shardbot.github.events import PullEvent
from shardbot.github.mirror import Mirror
from shardbot.service import scheduling
from shardbot.service.parts import end_part, report_so_far
from shardbot.service.queues import Queues, Update
from shardbot.service.records import Device, Order, Review, TrackedPull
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
        return scheduling.choose_device(settings.device, known=known, alive=alive, fall_back=settings.cpu_fallback)

    def start_review(self, review_id: str, pull: TrackedPull, command: Validate, *, user: str) -> None:
        """Record the review. The update that asked for it sees that it is queued."""
        assert pull.commits
        options = self.settings.policy().options(command)
        order = Order(repository=pull.repository, pull=pull.name, commits=pull.commits, options=options)
        # A PR's reviews are ordered by this time, so it must grow even if the clock has stepped back.
        created_at = max(time.time(), self.store.latest_review_time(pull.key) + 0.001)
        token = secrets.token_hex(16)
        self.store.add_review(Review(id=review_id, token=token, user=user, order=order, created_at=created_at))
        log.info("run started", run=review_id, head=pull.head, user=user, ops=command.ops)

    def nudge(self, pull: TrackedPull) -> None:
        """Ask for an update of a PR whose neighbour, in its stack or at its commit, has changed."""
        event = PullEvent(repository=pull.repository, name=pull.name)
        self.queues.update(Update(event=event, by_neighbour=True), key=f"after-{pull.turn}")

    def give_up(self, review: Review, part: int, because: str) -> None:
        log.warning("run given up", run=review.id, part=part, because=because)
        end_part(self.store, self.queues, review, part, review.order.commits.not_validated(because), None)

    def is_overdue(self, review: Review) -> bool:
        return review.state == "active" and time.time() - review.created_at > self.settings.run_timeout_seconds

    def result(self, review: Review) -> Result:
        running = review.state == "active"
        report = report_so_far(self.store, review) if running else review.report
        url = f"{self.settings.public_url}/reports/{review.token}" if self.settings.public_url else None
        return Result(id=review.id, command=review.order.command, report=report, running=running, url=url)
