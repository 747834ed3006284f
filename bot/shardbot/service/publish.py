"""Writes a decision to GitHub, with as few requests as what we remember of earlier writes allows."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

import structlog

from shardbot.digests import digest
from shardbot.gate.decision import Decision, abandoned
from shardbot.gate.policy import Policy, worst
from shardbot.github import replies
from shardbot.github.client import Client
from shardbot.render.github.comment import MARKER
from shardbot.render.github.display import Check, Display, display
from shardbot.service.records import CommitCheck, TrackedPull
from shardbot.service.store import Store

log = structlog.get_logger()

_CHECK_LOCKS = [threading.Lock() for _ in range(64)]  # By commit, because two PRs can share one.


@dataclass(frozen=True)
class Publisher:
    store: Store
    client: Client
    policy: Policy
    tracked: TrackedPull
    nudge: Callable[[TrackedPull], None]

    def publish(self, decision: Decision | None) -> bool:
        """`decision` is None for a closed PR. False if the comment was refused, as in a locked conversation."""
        tracked = self.tracked
        for old in tracked.left:
            if old != tracked.head:
                self._leave(old)
        tracked.left = ()
        if decision is None or tracked.head is None:
            return True
        shown = display(decision, self.policy, head=tracked.head, lower=tracked.lower)
        try:
            return self._comment(shown)  # First, so that whoever sees the check can read why.
        finally:
            with _lock(tracked.head):
                if not self._belongs_to_twin(tracked.head):
                    self._put_check(tracked.head, shown.check)

    def _leave(self, old: str) -> None:
        stopped = display(abandoned(self.policy), self.policy, head=old)
        with _lock(old):
            if self._belongs_to_twin(old):
                return
            if (runs := self._last_written(old).runs) is None:
                newest = self.client.check(old, self.policy.name)
                is_open = newest is not None and newest.conclusion is None
            else:
                is_open = bool(runs) and runs[-1].conclusion is None
            if is_open:
                self._put_check(old, stopped.check)
        if is_open and self.tracked.head is None:
            self._comment(stopped)

    def _belongs_to_twin(self, head: str) -> bool:
        """Whether another PR at that commit stands worst. It is then told to write the check, if it has not."""
        here = {pull.name: pull for pull in self.store.pulls_at(self.tracked.repository, head)}
        name = worst({name: pull.status for name, pull in here.items()}) if here else self.tracked.name
        if name == self.tracked.name:
            return False
        if (last := self._last_written(head)).by == self.tracked.name:  # What it shows of this PR is out of date.
            self.store.set_commit_check(self._key(head), replace(last, by=""))
        if last.by != name:
            self.nudge(here[name])
        return True

    def _comment(self, shown: Display) -> bool:
        tracked, wanted = self.tracked, digest(shown.comment)
        if shown.announce and not tracked.may_have_comment:
            tracked.may_have_comment = True
            self.store.save_pull(tracked)
        if tracked.number is None or not tracked.may_have_comment or wanted == tracked.comment_shown:
            return True
        with replies.unless_refused():
            tracked.comment_id = self.client.put_comment(
                tracked.number, MARKER, shown.comment, create=shown.announce, known_id=tracked.comment_id
            )
            tracked.comment_shown = wanted
        return wanted == tracked.comment_shown

    def _last_written(self, head: str) -> CommitCheck:
        return self.store.commit_check(self._key(head))

    def _key(self, head: str) -> str:
        return f"{self.tracked.repository}@{head}"

    def _put_check(self, head: str, check: Check) -> None:
        commit, last, wanted = self._key(head), self._last_written(head), digest(check)
        runs = last.runs
        if wanted != last.shown:
            self.store.set_commit_check(commit, CommitCheck(runs=None))  # Should this fail halfway, ask GitHub.
            runs = self.client.put_check(head, self.policy.name, check, known=runs)
            log.info("published", head=head, conclusion=check.conclusion, title=check.title)
        if (written := CommitCheck(runs=runs, by=self.tracked.name, shown=wanted)) != last:
            self.store.set_commit_check(commit, written)


def _lock(head: str) -> threading.Lock:
    return _CHECK_LOCKS[hash(head) % len(_CHECK_LOCKS)]
