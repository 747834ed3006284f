"""Holds a sandbox's whole process tree to its limits.

It polls, because control groups need privileges, and CUDA reserves more address space than an rlimit could allow.
"""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from shardbot.runner.members import Members

STOPPED = "the sandbox stopped it"
_POLL_SECONDS = 0.25
_DISK_POLL_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Limits:
    """For one sandbox, with all that it starts."""

    seconds: int = 4 * 3600
    memory_mib: int = 16384
    processes: int = 1024
    """Threads count as processes."""
    disk_mib: int = 2048
    output_mib: int = 2048


@contextlib.contextmanager
def watched(
    command: Sequence[str], limits: Limits, *, pass_fds: Sequence[int], folder: Path | None, members: Members | None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start bubblewrap. Over a limit it is killed, and the last line of its stderr says why.

    `members` is for a sandbox with no process namespace.
    """
    watchdog = _Watchdog(limits, folder, members)
    thread = threading.Thread(target=watchdog.run, args=(command, pass_fds), daemon=True, name="sandbox")
    thread.start()
    try:
        process = watchdog.started.result()
        if members:
            members.admit()
        yield process
    finally:
        watchdog.over.set()
        thread.join()


class _Watchdog:
    def __init__(self, limits: Limits, folder: Path | None, members: Members | None) -> None:
        self.started: Future[subprocess.Popen[bytes]] = Future()
        self.over = threading.Event()
        self._limits = limits
        self._folder = folder
        self._members = members
        self._next_disk_poll = 0.0
        self._output_bytes = 0
        self._reason: str | None = None

    def run(self, command: Sequence[str], pass_fds: Sequence[int]) -> None:
        # The sandbox dies with the *thread* that started it, so it starts here and not in the caller's.
        try:
            pipe = subprocess.PIPE
            # No environment even for bubblewrap itself, whose own can be read from inside.
            process = subprocess.Popen(
                command, env={}, stdin=pipe, stdout=pipe, stderr=pipe, pass_fds=pass_fds, start_new_session=True
            )
        except Exception as error:
            self.started.set_exception(error)
            return
        assert process.stdout and process.stderr
        root = psutil.Process(process.pid)
        process.stdout, process.stderr = self._relay(process.stdout), self._relay(process.stderr, explain=True)
        self.started.set_result(process)
        deadline = time.monotonic() + self._limits.seconds
        try:
            while not self._reason and not self.over.wait(_POLL_SECONDS) and process.poll() is None:
                self._reason = self._exceeded(self._members.now() if self._members else _descendants(root), deadline)
        finally:
            if self._members:
                self._members.kill()
            # Killing the sandbox's first process ends all the others, and bubblewrap exits once they are gone.
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                for first in root.children():
                    first.kill()
                process.wait(5)
            process.kill()
            process.wait()

    def _exceeded(self, processes: list[psutil.Process], deadline: float) -> str | None:
        limits = self._limits
        threads = resident = 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                threads += process.num_threads()
                resident += process.memory_info().rss
        if time.monotonic() > deadline:
            return f"ran for more than {limits.seconds} s"
        if threads > limits.processes:
            return f"started more than {limits.processes} processes and threads"
        if resident >> 20 > limits.memory_mib and sum(map(_own_memory, processes)) >> 20 > limits.memory_mib:
            return f"used more than {limits.memory_mib} MiB of memory"
        if self._output_bytes >> 20 >= limits.output_mib:
            return f"printed more than {limits.output_mib} MiB"
        if self._folder and time.monotonic() > self._next_disk_poll:
            self._next_disk_poll = time.monotonic() + _DISK_POLL_SECONDS
            if disk_bytes(self._folder) >> 20 > limits.disk_mib:
                return f"wrote more than {limits.disk_mib} MiB"
        return None

    def _relay(self, source: IO[bytes], *, explain: bool = False) -> IO[bytes]:
        """A stream that gives what `source` does, counted."""
        reader, writer = os.pipe()

        def copy() -> None:
            with contextlib.suppress(BrokenPipeError), source, os.fdopen(writer, "wb") as sink:
                while data := os.read(source.fileno(), 1 << 16):
                    self._output_bytes += len(data)
                    if self._output_bytes <= self._limits.output_mib << 20:
                        sink.write(data)
                        sink.flush()
                if self._reason and explain:
                    sink.write(f"\n{STOPPED}: it {self._reason}\n".encode())
                elif self._reason:
                    time.sleep(_POLL_SECONDS)  # Whoever sees stdout end will look for the reason on stderr.

        threading.Thread(target=copy, daemon=True).start()
        return os.fdopen(reader, "rb")


def _descendants(root: psutil.Process) -> list[psutil.Process]:
    """Orphans included, since the sandbox's first process adopts them."""
    try:
        return list(root.children(recursive=True))
    except psutil.NoSuchProcess:
        return []


def _own_memory(process: psutil.Process) -> int:
    """Slower than the resident size, but counts the pages that forks share only once."""
    with contextlib.suppress(psutil.Error):
        return int(process.memory_full_info().pss)
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0


def disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total
