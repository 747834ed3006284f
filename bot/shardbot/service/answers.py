"""Follows and answers the commands on one PR."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import structlog

from shardbot.gate.commands import Help, Mistake, Validate, Waive, parse_command, suggest
from shardbot.github import gate
from shardbot.github.client import Client
from shardbot.github.connection import GitHubError, Unavailable
from shardbot.github.events import Request
from shardbot.github.records import Pull
from shardbot.render import messages
from shardbot.render.comment import render_reply
from shardbot.service.coordinator import Coordinator
from shardbot.service.records import OpenRequest, Subject

log = structlog.get_logger()

MAX_RUNS_PER_USER = 3


class _Refused(Exception):
    """The message is the reply."""


@dataclass(frozen=True)
class Answers:
    coordinator: Coordinator
    client: Client
    subject: Subject
    pull: Pull | None

    def may_run(self) -> bool:
        """Whether the PR's code may run without being asked for by someone with write permission."""
        if self.subject.approved or self.subject.number is None or self.coordinator.settings.outsiders == "run":
            return True
        return bool(self.pull and self.pull.author and self.client.can_write(self.pull.author))

    def follow_new_requests(self) -> None:
        for waiting in self.coordinator.store.open_requests(self.subject):
            if waiting.run_id is None:
                try:
                    self._follow(waiting)
                except _Refused as refusal:
                    self._react(waiting.request, "confused")
                    self._answer(waiting.request, str(refusal))

    def answer_ended_runs(self) -> None:
        store = self.coordinator.store
        for waiting in store.open_requests(self.subject):
            run = store.run(waiting.run_id) if waiting.run_id else None
            if run and run.report:
                url = self.coordinator.page_url(run)
                context = self.coordinator.settings.gate().context(run.report, waivers=self.subject.waivers, url=url)
                self._answer(waiting.request, render_reply(run.report, context))
            elif run is None or run.state == "stopped":
                self._answer(waiting.request, messages.run_stopped())

    def _follow(self, waiting: OpenRequest) -> None:
        settings, request = self.coordinator.settings, waiting.request
        log.info("command", user=request.user, line=request.line)
        if waiting.over_limit:
            raise _Refused(messages.too_many_commands(settings.commands_per_hour))
        match parse_command(request.line):
            case Help():
                self._answer(request, messages.help_text(settings.name))
            case Mistake(problem, word, suggestion):
                raise _Refused(messages.mistake(problem, word, suggestion, name=settings.name))
            case Waive() as command:
                self._answer(request, self._waive(command, by=request.user))
            case Validate() as command:
                run_id = self._validate(command, request)
                self._react(request, "eyes")
                self.coordinator.store.await_run(request, run_id)

    def _waive(self, command: Waive, *, by: str) -> str:
        if not self.client.can_write(by):
            raise _Refused(messages.may_not_waive())
        known = {finding.lower(): finding for finding in self.subject.blocking}
        if command.finding not in known:
            nearest = suggest(command.finding, known)
            raise _Refused(messages.unknown_finding(command.finding, self.subject.blocking, nearest))
        self.subject.waivers[known[command.finding]] = gate.WaivedId(by=by, reason=command.reason)
        self.coordinator.store.save_subject(self.subject)
        return messages.waived(known[command.finding], by=by, reason=command.reason)

    def _validate(self, command: Validate, request: Request) -> str:
        """The ID of the run that will answer."""
        store, subject = self.coordinator.store, self.subject
        is_author = self.pull is not None and request.user == self.pull.author
        if self.client.can_write(request.user):
            subject.approved = True
            store.save_subject(subject)
        elif not (is_author and self.may_run()):
            raise _Refused(messages.may_not_run(is_author=is_author, name=self.coordinator.settings.name))
        if subject.commits is None:
            raise _Refused(messages.cannot_run())
        options = command.options(xfails_block=self.coordinator.settings.xfails_block)
        if same := next((run for run in store.active_runs(subject.key) if run.order.options == options), None):
            return same.id
        extra = [run for run in store.active_runs() if run.user == request.user and not run.order.full]
        if not command.reruns_gate and len(extra) >= MAX_RUNS_PER_USER:  # A PR has only one full run at a time.
            raise _Refused(messages.too_many_runs(MAX_RUNS_PER_USER))
        self.coordinator.start_run(request.id, subject, subject.commits, command, user=request.user)
        return request.id

    def _react(self, request: Request, content: Literal["eyes", "confused"]) -> None:
        if request.comment_id:
            with _unless_refused():
                self.client.react(request.comment_id, content)

    def _answer(self, request: Request, text: str) -> None:
        if request.comment_id and self.subject.number:  # The Re-run button is answered by the check.
            with _unless_refused():
                gate.reply(self.client, text, number=self.subject.number, request_id=request.id)
        self.coordinator.store.close_request(request)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """A locked conversation takes no replies, and that must not hold up the check."""
    try:
        yield
    except Unavailable:
        raise
    except GitHubError as error:
        log.warning("reply refused", error=str(error))
