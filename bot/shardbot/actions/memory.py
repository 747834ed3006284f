"""A PR's `Memory`, read from its comments and written back to them."""

from dataclasses import dataclass

from shardbot.actions import upgrade
from shardbot.actions.stored import CommentData, unpack, with_data
from shardbot.actions.workflow import Workflow
from shardbot.gate.commands import Request, Validate
from shardbot.gate.decision import Memory
from shardbot.gate.waivers import Waiver
from shardbot.github import replies
from shardbot.github.events import requests_in
from shardbot.github.records import Comment
from shardbot.render.github import messages
from shardbot.render.github.comment import MARKER


@dataclass(frozen=True)
class Conversation:
    workflow: Workflow
    number: int
    comments: list[Comment]

    @classmethod
    def read(cls, workflow: Workflow, number: int) -> "Conversation":
        conversation = cls(workflow, number, workflow.client.comments_on(number))
        # The next write replaces the old report comment, so its waivers have to move out first.
        if conversation._move_old_waivers():
            return cls(workflow, number, workflow.client.comments_on(number))
        return conversation

    @property
    def report(self) -> Comment | None:
        return next(iter(self._ours(MARKER)), None)

    def memory(self) -> Memory:
        """Without `approved`, which costs requests, or `shown`, which the check has."""
        bodies = [comment.body or "" for comment in self._ours(replies.MARKER_START)]
        stored = [data for body in bodies if (data := unpack(CommentData, body))]
        rechecks = [data.recheck for data in stored if data.recheck] + self._old_rechecks()
        waivers = tuple(data.waiver for data in reversed(stored) if data.waiver)
        return Memory(waivers=waivers, rechecks=tuple(dict.fromkeys(rechecks)))

    def is_approved(self) -> bool:
        askers = {request.user for request in self._requests() if isinstance(request.command, Validate)}
        return any(map(self.workflow.client.can_write, sorted(askers)))

    def save_waivers(self, waivers: tuple[Waiver, ...]) -> None:
        """Bring the stored ones up to date with these, which may cover less, or have ended."""
        current = {waiver.request_id: waiver for waiver in waivers}
        for old in self.memory().waivers:
            if (new := current.get(old.request_id)) != old:
                self._put_waiver(old, new)

    def _put_waiver(self, given: Waiver, stored: Waiver | None) -> None:
        marker = replies.reply_marker(given.request_id)
        texts = [comment.body or "" for comment in self._ours(marker)]
        text = texts[0] if texts else messages.reply(given, name=self.workflow.policy.name)
        with replies.unless_refused():
            self.workflow.client.put_comment(self.number, marker, with_data(text, CommentData(waiver=stored)))

    def _ours(self, marker: str) -> list[Comment]:
        return [comment for comment in self.comments if self.workflow.client.is_ours(comment, marker)]

    def _requests(self) -> list[Request]:
        return [it for comment in self.comments for it in requests_in(comment, name=self.workflow.policy.name)]

    def _old_reply(self, request_id: str) -> str | None:
        """Empty if there is no reply, and None if it is one with data."""
        body = next((comment.body or "" for comment in self._ours(replies.reply_marker(request_id))), "")
        return None if unpack(CommentData, body) else body

    def _old_rechecks(self) -> list[Validate]:
        commands = ((request.command, self._old_reply(request.id) or "") for request in self._requests())
        return [
            it for it, reply in commands if isinstance(it, Validate) and not it.is_full and upgrade.found_a_block(reply)
        ]

    def _move_old_waivers(self) -> bool:
        if self.report is None or unpack(CommentData, self.report.body):
            return False
        found = upgrade.waivers_in(self.report.body or "", self._requests())
        waivers = [waiver for waiver in found if self._old_reply(waiver.request_id) is not None]
        for waiver in waivers:
            self._put_waiver(waiver, waiver)
        return bool(waivers)
