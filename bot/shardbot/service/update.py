"""The job that brings one PR up to date: it gathers the PR's state, asks the gate, and carries the answer out."""

import uuid
from dataclasses import replace

import structlog

from shardbot.digests import digest
from shardbot.gate import decision as gate
from shardbot.gate.decision import Decision, Memory, PullState
from shardbot.gate.policy import Status
from shardbot.gate.stacks import Below
from shardbot.github.connection import GitHubError
from shardbot.github.events import PullEvent
from shardbot.github.records import MergeGroup, Pull
from shardbot.service import metrics, scheduling
from shardbot.service.answers import Answers
from shardbot.service.coordinator import Coordinator
from shardbot.service.parts import whole_report
from shardbot.service.publish import Publisher
from shardbot.service.queues import Update
from shardbot.service.records import Review, TrackedPull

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
    if (known or event.requests) and job.knows_all_of(asked):  # So a flood costs no requests to GitHub.
        return
    if event.report_deleted:
        tracked.comment_shown, tracked.comment_id = "", None
    with structlog.contextvars.bound_contextvars(subject=tracked.key):
        try:
            # Of a PR that is new to us, no update can have seen anything newer than the sweep's list.
            job.run(listed=None if known else asked.listed)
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

    def knows_all_of(self, asked: Update) -> bool:
        tracked, event = self.tracked, asked.event
        if not tracked.settled or any(it.review_id is None for it in self.store.open_requests(tracked)):
            return False
        if asked.by_neighbour:
            below = Below() if tracked.own == "pending" else self._below()
            return tracked.head is None or tracked.neighbours == digest(below, self._twin_statuses())
        return bool(event.requests) or event.fingerprint == tracked.fingerprint

    def run(self, *, listed: Pull | None) -> None:
        tracked, store = self.tracked, self.store
        old_head, before = tracked.head, (tracked.fingerprint, tracked.own, tracked.status)
        if resumed := not tracked.settled:  # The last update may have published anything, or nothing.
            tracked.check_shown, tracked.comment_shown, tracked.comment_id = "", "", None
        tracked.settled = False
        store.save_pull(tracked)

        pull = listed or self.client.pull_or_merge_group(tracked.name)
        self._pin(pull)
        self._end_reviews()
        answers = Answers(self.coordinator, self.client, tracked, pull)
        state = answers.follow_new_requests(self._state(pull))
        decision = self._decide(pull, state) if pull and tracked.head else None
        tracked.own, tracked.status = (decision.own, decision.status) if decision else ("clear", "clear")
        store.save_pull(tracked)
        for review in store.active_reviews(tracked.key):
            self.coordinator.queues.fetch(review)
        if resumed or before != (tracked.fingerprint, tracked.own, tracked.status):
            self._tell_neighbours(old_head)
        twins = Publisher(store, self.client, self.policy, tracked).publish(decision)
        answers.answer_ended_reviews()

        tracked.settled, tracked.neighbours = True, digest(decision.below if decision else None, twins)
        store.save_pull(tracked)

    def _pin(self, pull: Pull | None) -> None:
        """Settle which commits the PR stands for."""
        tracked, fingerprint = self.tracked, pull.fingerprint if pull else ""
        if fingerprint == tracked.fingerprint:
            return
        if pull is None or pull.state == "closed":
            tracked.head, tracked.commits, tracked.below = None, None, []
        else:
            tracked.commits, tracked.touches_dtensor = self.coordinator.mirror(tracked.repository).pin(pull)
            tracked.head, tracked.below = pull.head.sha, pull.below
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
            below=self._below(),
            overdue=any(map(self.coordinator.is_overdue, reviews)),
        )
        if not isinstance(pull, MergeGroup):
            tracked.memory = gate.remember(state, now=self.client.connection.answered_at)
            state = replace(state, memory=tracked.memory)
        if pull and gate.depends_on_author(state, self.policy):
            state = replace(state, author_can_write=self.client.author_can_write(pull))
        return state

    def _memory_of(self, number: int) -> Memory:
        owner = self.store.pull(self.tracked.repository, number)
        return owner.memory if owner else Memory()

    def _decide(self, pull: Pull, state: PullState) -> Decision:
        """Start the reviews that are due, and say how the PR stands with those under way."""
        for command in gate.reviews_due(state, self.policy):
            self.coordinator.start_review(uuid.uuid4().hex, self.tracked, command, user=pull.author or "merge-queue")
            state = gate.with_started(state, command)
        return gate.decide(state, self.policy)

    def _below(self) -> Below:
        below, repository = Below(), self.tracked.repository
        for number in reversed(self.tracked.below):
            lower = self.store.pull(repository, number)
            below = below.plus(number, lower.own if lower else "pending")
            if lower is None:
                self._nudge(str(number))
        return below

    def _twin_statuses(self) -> list[Status]:
        return sorted(twin.status for twin in self.store.twins(self.tracked, self.tracked.head))

    def _tell_neighbours(self, old_head: str | None) -> None:
        tracked, store = self.tracked, self.store
        others = [*store.pulls_above(tracked), *store.twins(tracked, old_head), *store.twins(tracked, tracked.head)]
        for name in {other.name for other in others}:
            self._nudge(name)

    def _nudge(self, name: str) -> None:
        event = PullEvent(repository=self.tracked.repository, name=name)
        self.coordinator.queues.update(Update(event=event, by_neighbour=True))
