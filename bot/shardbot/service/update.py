"""The job that brings one PR up to date: it gathers the PR's state, asks the gate, and carries the answer out."""

import uuid
from dataclasses import replace

import structlog

from shardbot.gate import decision as gate
from shardbot.gate.decision import Memory, PullState
from shardbot.github import replies
from shardbot.github.connection import GitHubError
from shardbot.github.events import PullEvent
from shardbot.github.mirror import Pinned
from shardbot.github.records import MergeGroup, Pull
from shardbot.service import metrics, scheduling
from shardbot.service.answers import Answers
from shardbot.service.coordinator import Coordinator
from shardbot.service.parts import whole_report
from shardbot.service.publish import Publisher
from shardbot.service.queues import Update
from shardbot.service.records import Review, TrackedPull
from shardbot.service.stack import Stack

log = structlog.get_logger()


def update(coordinator: Coordinator, asked: Update) -> None:
    store, settings, event = coordinator.store, coordinator.settings, asked.event
    if event.repository not in settings.repositories:
        return
    known = store.pull(event.repository, event.name)
    tracked = known or TrackedPull(repository=event.repository, name=event.name)
    for request in event.requests:
        store.add_request(tracked, request, per_hour=settings.commands_per_hour)
    job = _Updating(coordinator, tracked)
    if (known or event.requests) and job.knows_all_of(event):  # So a flood costs no requests to GitHub.
        return
    if event.report_deleted:
        tracked.comment_shown, tracked.comment_id = "", None
    with structlog.contextvars.bound_contextvars(subject=tracked.key):
        try:
            job.run(asked, is_new=known is None)
        except GitHubError as error:
            metrics.UPDATES_FAILED.inc()
            log.warning("update failed, and the timer will repeat it", error=str(error))


class _Updating:
    def __init__(self, coordinator: Coordinator, tracked: TrackedPull) -> None:
        self.coordinator = coordinator
        self.store = coordinator.store
        self.policy = coordinator.settings.policy()
        self.client = coordinator.client(tracked.repository)
        self.tracked = tracked
        self.stack = Stack(coordinator, tracked)

    def knows_all_of(self, event: PullEvent) -> bool:
        if not self.tracked.settled or self.store.open_requests(self.tracked):
            return False
        return bool(event.requests) or event.fingerprint == self.tracked.fingerprint

    def run(self, asked: Update, *, is_new: bool) -> None:
        tracked, store = self.tracked, self.store
        before = (tracked.fingerprint, tracked.own, tracked.landing)
        if resumed := not tracked.settled:  # The last update may have published anything, or nothing.
            tracked.comment_shown, tracked.comment_id = "", None
        tracked.settled, tracked.turn = False, uuid.uuid4().hex
        store.save_pull(tracked, looked=not resumed)

        # Of a PR that is new to us, no update can have seen anything newer than the sweep's list.
        pull = asked.listed if is_new else self._as_last_read() if asked.by_neighbour and not resumed else None
        pull = pull or self.client.pull_or_merge_group(tracked.name)
        requests = store.open_requests(tracked)
        self._pin(pull, again=bool(requests))
        self._end_reviews()
        state = self._state(pull)
        for waiting in requests:
            state = Answers(self.coordinator, self.client, tracked, pull).follow(waiting, state)
        state = self._start_due_reviews(pull, state) if pull else state
        decision = gate.decide(state, self.policy) if tracked.head else None
        tracked.own, tracked.status = (decision.own, decision.status) if decision else ("clear", "clear")
        tracked.below = state.below
        store.save_pull(tracked)
        for review in store.active_reviews(tracked.key):
            self.coordinator.queues.fetch(review)
        if resumed or before != (tracked.fingerprint, tracked.own, tracked.landing):
            self.stack.tell_those_above()
        is_published = Publisher(store, self.client, self.policy, tracked, self.coordinator.nudge).publish(decision)
        if tracked.number:
            tracked.memory = replies.answer_ended_reviews(self.client, tracked.number, state, self.policy)

        tracked.settled = is_published and tracked.lower is not None
        store.save_pull(tracked)

    def _as_last_read(self) -> Pull | None:
        """A neighbour's news needs no request, unless it reopens the check: then the whole stack may have moved."""
        reopens = self.tracked.status != "pending" and self.stack.below().pending
        return None if reopens or self.tracked.number is None else self.tracked.as_read

    def _has_another_stack(self, pull: Pull | None) -> bool:
        """Most doubts are only a lower PR whose own push is still in the queue."""
        if pull is None or pull.state != "open" or not self.stack.is_in_doubt():
            return False
        landing = self.coordinator.mirror(self.tracked.repository).stack(pull)
        return (landing.lower, landing.commits) != (self.tracked.lower, self.tracked.landing)

    def _pin(self, pull: Pull | None, *, again: bool) -> None:
        """Settle which commits the PR stands for, and which PRs lie below it."""
        tracked, fingerprint = self.tracked, pull.fingerprint if pull else ""
        tracked.as_read = pull
        if fingerprint == tracked.fingerprint and not again and not self._has_another_stack(pull):
            return
        is_open = pull is not None and pull.state == "open"
        pinned = self.coordinator.mirror(tracked.repository).pin(pull) if pull and is_open else Pinned()
        if tracked.head:
            tracked.left = tuple(dict.fromkeys([*tracked.left, tracked.head]))
        tracked.head = pull.head.sha if pull and is_open else None
        tracked.commits, tracked.touches_dtensor = pinned.commits, pinned.touches_dtensor
        tracked.lower, tracked.landing = pinned.landing.lower, pinned.landing.commits
        if fingerprint != tracked.fingerprint:
            tracked.fingerprint, tracked.own, tracked.status = fingerprint, "pending", "pending"
        self.store.save_pull(tracked)  # From here on, the PRs below will tell this one when they change.

    def _end_reviews(self) -> None:
        """Stop the reviews of other commits, and finish those whose parts are all in."""
        tracked = self.tracked
        for review in self.store.active_reviews(tracked.key):
            if review.order.commits != tracked.commits:
                tracked.memory = gate.with_rechecks(tracked.memory, [self.coordinator.result(review)])
                self.store.save_pull(tracked)
                self.store.end_review(review.id, None)
                log.info("run stopped", run=review.id)
            elif len(self.store.parts(review)) == review.parts:
                self._finish(review)

    def _finish(self, review: Review) -> None:
        parts = self.store.parts(review).values()
        report = whole_report(review, [report for report, _ in parts])
        wanted_gpu = scheduling.wants_gpu(self.coordinator.settings.device, known=self.store.workers().values())
        if wanted_gpu and any(device == "cpu" for _, device in parts):
            report = replace(report, notes=[*report.notes, "No GPU worker was up, so this ran on CPU."])
        self.store.end_review(review.id, report)
        metrics.count_review(report.verdict, started_at=review.created_at)
        log.info("run ended", run=review.id, verdict=report.verdict)

    def _state(self, pull: Pull | None) -> PullState:
        tracked = self.tracked
        reviews = self.store.reviews_at(tracked.key, tracked.commits) if tracked.commits else []
        state = PullState(
            commits=tracked.commits,
            touches_dtensor=tracked.touches_dtensor,
            draft=bool(pull and pull.draft),
            memory=self._memory_of(pull.number) if isinstance(pull, MergeGroup) else tracked.memory,
            results=[self.coordinator.result(review) for review in reviews],
            below=self.stack.below(),
            overdue=tracked.lower is None or any(map(self.coordinator.is_overdue, reviews)),
        )
        if not isinstance(pull, MergeGroup):
            tracked.memory = gate.remember(state, now=self.client.connection.answered_at)
            state = replace(state, memory=tracked.memory)
        if pull and gate.depends_on_author(state, self.policy):
            state = replace(state, author_can_write=self.client.author_can_write(pull))
        return state

    def _memory_of(self, number: int) -> Memory:
        owner = self.store.pull(self.tracked.repository, number)
        return owner.memory.for_merge_queue() if owner else Memory()

    def _start_due_reviews(self, pull: Pull, state: PullState) -> PullState:
        for command in gate.reviews_due(state, self.policy):
            self.coordinator.start_review(uuid.uuid4().hex, self.tracked, command, user=pull.author or "merge-queue")
            state = gate.with_started(state, command)
        return state
