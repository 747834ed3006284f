"""Takes the stored commands of one PR to the gate, and starts the review or gives the reply that each asks for."""

from dataclasses import dataclass

import structlog

from shardbot.gate.commands import Request, Validate
from shardbot.gate.decision import PullState, with_started
from shardbot.gate.requests import OverLimit, Reply
from shardbot.github import replies
from shardbot.github.client import Client
from shardbot.github.records import Pull
from shardbot.render.github import messages
from shardbot.service.coordinator import Coordinator
from shardbot.service.records import OpenRequest, TrackedPull

log = structlog.get_logger()

MAX_REVIEWS_PER_USER = 3


@dataclass(frozen=True)
class Answers:
    coordinator: Coordinator
    client: Client
    tracked: TrackedPull
    pull: Pull | None

    def follow(self, waiting: OpenRequest, state: PullState) -> PullState:
        """The state afterwards."""
        request, settings, store = waiting.request, self.coordinator.settings, self.coordinator.store
        log.info("command", user=request.user, line=request.line)
        answer: Validate | Reply = OverLimit("commands", settings.commands_per_hour)
        if not waiting.over_limit:
            answer, followed = replies.follow_request(self.client, request, state, settings.policy(), self.pull)
            if isinstance(answer, Validate) and self._has_too_many_runs(request.user, answer):
                answer = OverLimit("runs", MAX_REVIEWS_PER_USER)
            else:
                state = self._start(answer, request, followed) if isinstance(answer, Validate) else followed
        self.tracked.memory = state.memory
        store.save_pull(self.tracked)
        replies.acknowledge(self.client, request, answer)
        if not isinstance(answer, Validate):
            replies.reply(self.client, self.tracked.number, request, messages.reply(answer, name=settings.name))
        store.close_request(request)
        return state

    def _is_running(self, command: Validate) -> bool:
        return any(it.order.command == command for it in self.coordinator.store.active_reviews(self.tracked.key))

    def _has_too_many_runs(self, user: str, command: Validate) -> bool:
        if command.is_full or self._is_running(command):  # A PR has one full review at a time.
            return False
        active = self.coordinator.store.active_reviews()
        return sum(it.user == user and not it.order.command.is_full for it in active) >= MAX_REVIEWS_PER_USER

    def _start(self, command: Validate, request: Request, state: PullState) -> PullState:
        if self._is_running(command):
            return state
        self.coordinator.start_review(request.id, self.tracked, command, user=request.user)
        # An update that failed halfway may have started it, long ago.
        return with_started(state, command) if self.coordinator.store.is_active(request.id) else state
