"""The job that brings one PR up to date. It alone publishes, and it reads the PR's head first."""

import threading
import time
import uuid
from typing import get_args

import structlog

from shardbot.gate.commands import Validate
from shardbot.github.connection import GitHubError
from shardbot.github.events import PullEvent
from shardbot.github.gate import Outcome, publish
from shardbot.github.records import Pull
from shardbot.runner.cache import digest
from shardbot.service import decisions, metrics
from shardbot.service.answers import Answers
from shardbot.service.coordinator import Coordinator
from shardbot.service.records import Run, Standing, Subject

log = structlog.get_logger()

_SEVERITY = get_args(Standing).index
_CHECK_LOCKS = [threading.Lock() for _ in range(64)]  # By commit, because two PRs can share one.


def look(coordinator: Coordinator, event: PullEvent, asked_at: float | None) -> None:
    store, settings = coordinator.store, coordinator.settings
    if event.repository not in settings.repositories:
        return
    subject = store.subject(event.repository, event.subject) or Subject(repository=event.repository, name=event.subject)
    for request in event.requests:
        store.add_request(subject, request, per_hour=settings.commands_per_hour)
    # So a flood of deliveries or commands costs no requests to GitHub.
    seen = event.requests or (asked_at is not None and subject.looked_at > asked_at)
    if seen and subject.settled and all(waiting.run_id for waiting in store.open_requests(subject)):
        return
    with structlog.contextvars.bound_contextvars(subject=subject.key):
        try:
            _Look(coordinator, subject).run()
        except GitHubError as error:
            metrics.LOOKS_FAILED.inc()
            log.warning("look failed, and the timer will repeat it", error=str(error))


class _Look:
    def __init__(self, coordinator: Coordinator, subject: Subject) -> None:
        self.coordinator = coordinator
        self.store = coordinator.store
        self.gate = coordinator.settings.gate()
        self.client = coordinator.client(subject.repository)
        self.subject = subject

    def run(self) -> None:
        subject, started = self.subject, time.time()
        old_head, old_fingerprint, old_standing = subject.head, subject.fingerprint, subject.standing
        if resumed := not subject.settled:  # The last look may have published anything, or nothing.
            subject.published = ""
        subject.settled = False
        self.store.save_subject(subject)

        pull = self.client.pull_or_merge_group(subject.name)
        self._pin(pull)
        self._end_runs()
        self._note_findings()
        answers = Answers(self.coordinator, self.client, subject, pull)
        answers.follow_new_requests()
        subject.standing, outcome = self._decide(pull, answers) if pull and subject.head else ("clear", None)
        self.store.save_subject(subject)
        for run in self.store.active_runs(subject.key):
            self.coordinator.queues.fetch(run)
        if resumed or (old_fingerprint, old_standing) != (subject.fingerprint, subject.standing):
            self._tell_others(old_head)
        self._close_old_check()
        if outcome:
            self._publish(outcome)
        answers.answer_ended_runs()

        subject.settled, subject.looked_at = True, started
        self.store.save_subject(subject)

    def _pin(self, pull: Pull | None) -> None:
        """Settle which commits the PR stands for."""
        subject, fingerprint = self.subject, decisions.fingerprint(pull)
        if fingerprint == subject.fingerprint:
            return
        if pull is None or pull.state == "closed":
            subject.head, subject.commits, subject.below = None, None, []
        else:
            subject.commits, subject.touches_dtensor = self.coordinator.mirror(subject.repository).pin(pull)
            subject.head, subject.below = pull.head.sha, pull.below
        subject.fingerprint, subject.standing = fingerprint, "pending"
        self.store.save_subject(subject)  # From here on, the PRs below will tell this one when they change.

    def _runs(self) -> list[Run]:
        return self.store.runs_at(self.subject.key, self.subject.commits) if self.subject.commits else []

    def _end_runs(self) -> None:
        """Stop the runs of other commits, and finish those whose parts are all in."""
        for run in self.store.active_runs(self.subject.key):
            if run.order.commits != self.subject.commits:
                self.store.end_run(run.id, None)
                log.info("run stopped", run=run.id)
            elif len(parts := self.store.parts(run)) == run.parts:
                gpu = decisions.wants_gpu(self.coordinator.settings.device, known=self.store.workers().values())
                self.store.end_run(run.id, report := decisions.whole_report(run, parts, wanted_gpu=gpu))
                metrics.RUNS.labels(report.verdict).inc()
                metrics.RUN_SECONDS.observe(time.time() - run.created_at)
                log.info("run ended", run=run.id, verdict=report.verdict)

    def _note_findings(self) -> None:
        """A waiver lasts until a run that could tell no longer has its finding."""
        subject = self.subject
        if found := decisions.gate_report(self._runs(), xfails_block=self.gate.xfails_block):
            run, report = found
            blocking = {finding.id for finding in report.findings if finding.blocking}
            complete = run.order.full and report.verdict != "undecided"
            subject.blocking = sorted(blocking if complete else blocking | {*subject.blocking})
        elif subject.commits and not subject.touches_dtensor:
            subject.blocking = []
        subject.waivers = {name: waiver for name, waiver in subject.waivers.items() if name in subject.blocking}

    def _decide(self, pull: Pull, answers: Answers) -> tuple[Standing, Outcome]:
        """Start the full run if one is due, and say how the PR stands and what to show."""
        subject, gate = self.subject, self.gate
        if subject.commits is None:
            return "clear", gate.no_merge_base()
        runs = self._runs()
        idle = gate.unrelated()
        if subject.touches_dtensor and not any(run.order.full for run in runs):
            if pull.draft:
                idle = gate.draft()
            elif not answers.may_run():
                idle = gate.waiting_for_maintainer()
            else:
                self.coordinator.start_run(uuid.uuid4().hex, subject, subject.commits, Validate(), user=_owner(pull))
                runs = self._runs()
        if any(run.order.full and run.state == "active" for run in runs):
            return "pending", gate.validating(pull.head.sha)

        held_by, awaited = self._stack()
        if found := decisions.gate_report(runs, xfails_block=gate.xfails_block):
            run, report = found
            # A merge queue's branch has the waivers of its PR.
            owner = subject if subject.number else self.store.subject(subject.repository, pull.number) or subject
            context = gate.context(report, waivers=owner.waivers, held_by=held_by, url=self.coordinator.page_url(run))
            outcome = gate.on_report(report, context)
            if context.after_waivers(report).verdict == "fail":
                return "blocked", outcome
        else:
            outcome = gate.held(held_by) if held_by else idle
        return "clear", gate.waiting_for_stack(outcome, awaited) if awaited and not held_by else outcome

    def _stack(self) -> tuple[list[int], list[int]]:
        """The PRs below this one that are blocked, and those that have no result yet."""
        standings: dict[Standing, list[int]] = {standing: [] for standing in get_args(Standing)}
        for number in self.subject.below:
            lower = self.store.subject(self.subject.repository, number)
            standings[lower.standing if lower else "pending"].append(number)
            if lower is None:
                self.coordinator.queues.look_at(self.subject.repository, number)
        return standings["blocked"], standings["pending"]

    def _twins(self, head: str | None) -> list[Subject]:
        """The other open PRs at that commit. They all share its one check."""
        found = self.store.subjects_at(self.subject.repository, head) if head else []
        return [twin for twin in found if twin.name != self.subject.name]

    def _tell_others(self, old_head: str | None) -> None:
        others = [*self.store.subjects_above(self.subject), *self._twins(old_head), *self._twins(self.subject.head)]
        for name in {other.name for other in others}:
            self.coordinator.queues.look_at(self.subject.repository, name)

    def _close_old_check(self) -> None:
        subject, stopped = self.subject, self.gate.abandoned()
        if subject.open_check in (None, subject.head):
            return
        if subject.open_check and not self._twins(subject.open_check):
            self.client.put_check(subject.open_check, self.gate.name, stopped.check, create=False)
        if subject.head is None:
            publish(self.client, stopped, name=self.gate.name, head=None, number=subject.number)
        subject.open_check, subject.published = None, ""

    def _publish(self, outcome: Outcome) -> None:
        subject = self.subject
        with _CHECK_LOCKS[hash(subject.head) % len(_CHECK_LOCKS)]:
            twins = [twin.standing for twin in self._twins(subject.head)]
            outranked = any(_SEVERITY(standing) > _SEVERITY(subject.standing) for standing in twins)
            if (published := digest(outcome, subject.head, twins)) == subject.published:
                return
            if outcome.check.conclusion is None:
                subject.open_check = subject.head
                self.store.save_subject(subject)
            head = None if outranked else subject.head
            publish(self.client, outcome, name=self.gate.name, head=head, number=subject.number)
        subject.published, subject.open_check = published, None if outcome.check.conclusion else subject.head
        log.info("published", head=subject.head, conclusion=outcome.check.conclusion, title=outcome.check.title)


def _owner(pull: Pull) -> str:
    """Whose share of the workers a PR's own run counts against."""
    return pull.author or "merge-queue"
