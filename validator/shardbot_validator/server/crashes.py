"""Lets a task step round a call that kills its process: the bot repeats the task, and names the calls that did."""

import mmap
from collections.abc import Iterable

_LONGEST_NAME = 256


class Trail:
    """What one task is doing, in memory that outlasts its process."""

    def __init__(self, crashed: Iterable[str] = ()) -> None:
        self.crashed = set(crashed)
        self.memory = mmap.mmap(-1, _LONGEST_NAME)

    @property
    def last_call(self) -> str:
        return self.memory[:].rstrip(b"\0").decode(errors="replace")

    def follow(self) -> None:
        global _trail
        _trail = self


_trail = Trail()


def may_try(call: str) -> bool:
    """False if an earlier attempt died in this call. Otherwise it is noted, in case this one does."""
    if call in _trail.crashed:
        return False
    _trail.memory[:] = call.encode()[:_LONGEST_NAME].ljust(_LONGEST_NAME, b"\0")
    return True
