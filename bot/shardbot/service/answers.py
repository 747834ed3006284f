"""Takes the stored commands of one PR to the gate, starts the reviews that they ask for, and answers them."""

from dataclasses import dataclass

import structlog

from shardbot.gate.commands import Request, Validate
from shardbot.gate.decision import PullState, with_started
from shardbot.gate.requests import OverLimit, Reply
from shardbot.github import replies
from shardbot.github.client import Client
from shardbot.github.records import Pull
from shardbot.render.github import messages
from shardbot.render.github.comment import render_reply
from shardbot.render.github.display import comment_context
from shardbot.service.coordinator import Coordinator
from shardbot.service.records import TrackedPull

log = structlog.get_logger()

MAX_REVIEWS_PER_USER = 3


@dataclass(frozen=True)
class Answers:
    coordinator: Coordinator
    client: Client
    tracked: TrackedPull
    pull: Pull | None

    def follow_new_requests(self, state: PullState) -> PullState:
        """The state afterwards."""
        for waiting in self.coordinator.store.open_requests(self.tracked):
            if waiting.over_limit:
                self._reply(waiting.request, OverLimit("commands", self.coordinator.settings.commands_per_hour))
            elif waiting.review_id is None:
                state = self._follow(waiting.request, state)
        return state

    def answer_ended_reviews(self) -> None:
        coordinator = self.coordinator
        for waiting in coordinator.store.open_requests(self.tracked):
            review = coordinator.store.review(waiting.review_id) if waiting.review_id else None
            if review and review.report:
                policy, url = coordinator.settings.policy(), coordinator.result(review).url
                context = comment_context(policy, self.tracked.memory.waivers, url)
                self._answer(waiting.request, render_reply(review.report, context))
            elif review is None or review.state == "stopped":
                self._answer(waiting.request, messages.run_stopped())

    def _follow(self, request: Request, state: PullState) -> PullState:
        log.info("command", user=request.user, line=request.line)
        policy = self.coordinator.settings.policy()
        answer, state = replies.follow_request(self.client, request, state, policy, self.pull)
        self.tracked.memory = state.memory
        self.coordinator.store.save_pull(self.tracked)
        if isinstance(answer, Validate):
            return self._start(answer, request, state)
        self._reply(request, answer)
        return state

    def _start(self, command: Validate, request: Request, state: PullState) -> PullState:
        store = self.coordinator.store
        active = store.active_reviews()
        same = next((it for it in store.active_reviews(self.tracked.key) if it.order.command == command), None)
        if same is None:
            narrow = [review for review in active if review.user == request.user and not review.order.command.is_full]
            if not command.is_full and len(narrow) >= MAX_REVIEWS_PER_USER:  # A PR has one full review at a time.
                self._reply(request, OverLimit("runs", MAX_REVIEWS_PER_USER))
                return state
            self.coordinator.start_review(request.id, self.tracked, command, user=request.user)
            if store.is_active(request.id):  # An update that failed halfway may have started it, long ago.
                state = with_started(state, command)
        replies.acknowledge(self.client, request, command)
        store.await_review(request, same.id if same else request.id)
        return state

    def _reply(self, request: Request, answer: Reply) -> None:
        replies.acknowledge(self.client, request, answer)
        self._answer(request, messages.reply(answer, name=self.coordinator.settings.name))

    def _answer(self, request: Request, text: str) -> None:
        replies.reply(self.client, self.tracked.number, request, text)
        self.coordinator.store.close_request(request)
