"""Writes a decision to GitHub, with as few requests as what we remember of earlier writes allows."""

import threading
from dataclasses import dataclass

import structlog

from shardbot.digests import digest
from shardbot.gate.decision import Decision, abandoned
from shardbot.gate.policy import Policy, Status, is_worse
from shardbot.github.client import Client
from shardbot.render.github.comment import MARKER
from shardbot.render.github.display import Check, Display, display
from shardbot.service.records import TrackedPull
from shardbot.service.store import Store

log = structlog.get_logger()

_CHECK_LOCKS = [threading.Lock() for _ in range(64)]  # By commit, because two PRs can share one.


@dataclass(frozen=True)
class Publisher:
    store: Store
    client: Client
    policy: Policy
    tracked: TrackedPull

    def publish(self, decision: Decision | None) -> list[Status]:
        """`decision` is None for a closed PR. Returns the statuses of the other PRs at its commit."""
        self._close_old_check()
        if decision is None or (head := self.tracked.head) is None:
            return []
        shown = display(decision, self.policy, head=head, stacked=bool(self.tracked.below))
        try:
            self._comment(shown)  # First, so that whoever sees the check can read why.
        finally:  # A locked conversation refuses comments, and must not leave the check open.
            twins = self._check(head, shown.check)
        return twins

    def _close_old_check(self) -> None:
        tracked, old = self.tracked, self.tracked.open_check
        if old is None or old == tracked.head:
            return
        stopped = display(abandoned(self.policy), self.policy, head=old)
        with _lock(old):
            if not self.store.twins(tracked, old):
                self._put_check(old, stopped.check)
        if tracked.head is None:
            self._comment(stopped)
        tracked.open_check, tracked.check_shown = None, ""

    def _comment(self, shown: Display) -> None:
        tracked = self.tracked
        wanted = digest(shown.comment)
        if tracked.number is None or wanted == tracked.comment_shown:
            return
        if shown.announce and not tracked.may_have_comment:
            tracked.may_have_comment = True
            self.store.save_pull(tracked)
        if tracked.may_have_comment:
            tracked.comment_id = self.client.put_comment(
                tracked.number, MARKER, shown.comment, create=shown.announce, known_id=tracked.comment_id
            )
            tracked.comment_shown = wanted

    def _check(self, head: str, check: Check) -> list[Status]:
        tracked = self.tracked
        with _lock(head):
            twins = sorted(twin.status for twin in self.store.twins(tracked, head))
            if (wanted := digest(check, head, twins)) == tracked.check_shown:
                return twins
            if check.conclusion is None:
                tracked.open_check = head
                self.store.save_pull(tracked)
            if not any(is_worse(status, tracked.status) for status in twins):
                self._put_check(head, check)
        tracked.check_shown, tracked.open_check = wanted, None if check.conclusion else head
        log.info("published", head=head, conclusion=check.conclusion, title=check.title)
        return twins

    def _put_check(self, head: str, check: Check) -> None:
        commit = f"{self.tracked.repository}@{head}"
        known = self.store.check_runs(commit)
        self.store.set_check_runs(commit, None)  # Should this fail halfway, the next attempt asks GitHub.
        self.store.set_check_runs(commit, self.client.put_check(head, self.policy.name, check, known=known))


def _lock(head: str) -> threading.Lock:
    return _CHECK_LOCKS[hash(head) % len(_CHECK_LOCKS)]
