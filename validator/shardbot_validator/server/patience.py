"""A time limit that stands still while a process waits for a core, so that a busy machine never looks like a hang."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path


def _seconds_queued(pid: int) -> float:
    with contextlib.suppress(OSError):  # It has ended.
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e9
    return 0


class Patience:
    def __init__(self, seconds: float, pids: Sequence[int]) -> None:
        self._seconds, self._started = seconds, time.monotonic()
        self._queued_before = {pid: _seconds_queued(pid) for pid in pids}

    @property
    def left(self) -> float:
        queued = max(0, *(_seconds_queued(pid) - before for pid, before in self._queued_before.items()))
        return self._seconds - (time.monotonic() - self._started - queued)
