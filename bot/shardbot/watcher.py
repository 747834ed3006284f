"""Watches over a review on either route: keeps what it confirms, and stops it at the time limit or when told to."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardbot.errors import Cancelled
from shardbot.gate.commits import Commits
from shardbot.gate.results import incomplete, keeping
from shardbot.runner.host import Host
from shardbot_validator.protocol.report import Report

_WATCH_SECONDS = 0.5


@dataclass(kw_only=True)
class Watcher:
    commits: Commits
    seconds: float
    keep: Callable[[Report], None]
    """Gets what is confirmed as it comes, since the process may be ended at any time."""
    unfinished: str
    """What such a report says of itself."""
    reason_to_stop: Callable[[], str | None]
    stopped: Callable[[Report], None]
    """Gets the report of a review that is stopped, without waiting for it: it may be stuck."""
    confirmed: Report | None = None
    _stopped_with: Report | None = None
    _over: threading.Event = field(default_factory=threading.Event)

    def run(self, review: Callable[[Host], Report], host: Host) -> Report:
        """The time counts from here, so neither a queue nor an outage uses any of it."""
        self._over = threading.Event()
        threading.Thread(target=self._watch, args=(self._over,), daemon=True).start()
        try:
            return review(replace(host, cancelled=self._over, found=self._found))
        except Cancelled:
            assert self._stopped_with
            return self._stopped_with
        finally:
            self._over.set()

    def _found(self, partial: Report) -> None:
        self.confirmed = keeping(self.confirmed, incomplete(partial, self.unfinished))
        self.keep(self.confirmed)

    def _watch(self, over: threading.Event) -> None:
        deadline = time.monotonic() + self.seconds
        while not over.wait(_WATCH_SECONDS):
            is_late = time.monotonic() > deadline
            if reason := f"The run did not end within {self.seconds:g} s" if is_late else self.reason_to_stop():
                self._stopped_with = keeping(self.confirmed, self.commits.not_validated(reason))
                self.stopped(self._stopped_with)
                over.set()
