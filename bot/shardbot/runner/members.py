"""Finds the processes of a sandbox that has no process namespace, where an orphan is nobody's descendant."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil


class Members:
    """Knows them by their host-name namespace, which they have no way to leave."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._info, info_end = os.pipe()
        hold_end, self._hold = os.pipe()
        self.passed_fds = (info_end, hold_end)
        self.arguments = ["--info-fd", str(info_end), "--block-fd", str(hold_end)]
        self._namespace: int | None = None
        stack.callback(os.close, self._info)
        self._until_started = stack.enter_context(contextlib.ExitStack())
        for end in self.passed_fds:
            self._until_started.callback(os.close, end)
        stack.callback(os.close, self._hold)

    def admit(self) -> None:
        """Once bubblewrap has started, learn the namespace. Only then does the command run."""
        self._until_started.close()
        with os.fdopen(self._info, "rb", closefd=False) as pipe:
            info = json.loads(pipe.read() or "null")
        if info is None:
            return  # It failed, and says why on stderr.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, BrokenPipeError):  # As above.
            # Held open, or the kernel would give its number to the next sandbox.
            namespace = os.open(f"/proc/{info['child-pid']}/ns/uts", os.O_RDONLY)
            self._stack.callback(os.close, namespace)
            if os.fstat(namespace).st_ino == info["uts-namespace"]:
                self._namespace = info["uts-namespace"]
                os.write(self._hold, b"go")

    def now(self) -> list[psutil.Process]:
        found = set()
        for thread in _threads() if self._namespace else ():  # A process outlives its first thread.
            with contextlib.suppress(OSError, psutil.Error):
                if (thread / "ns/uts").stat().st_ino == self._namespace:
                    found.add(psutil.Process(int(thread.parts[2])))
        return list(found)

    def kill(self) -> None:
        for _ in range(100):  # One may fork while another is killed.
            if not (members := self.now()):
                return
            for member in members:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            time.sleep(0.01)


def _threads() -> Iterator[Path]:
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            yield from Path(f"/proc/{pid}/task").iterdir()
