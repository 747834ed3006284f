"""The machine that a review runs on, and how it starts the processes that run a tree's code."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import platformdirs

from shardbot_validator.protocol.report import Report


class Launcher(Protocol):
    def __call__(
        self, command: Sequence[str], *, env: Mapping[str, str], readable: Sequence[Path]
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        """Start `command` with its three streams piped, in a writable folder that is also its `TMPDIR`.

        It needs `env` and to read `readable`. Leaving the context ends it and all that it started.
        """


@contextlib.contextmanager
def launch_directly(
    command: Sequence[str], *, env: Mapping[str, str], readable: Sequence[Path]
) -> Iterator[subprocess.Popen[bytes]]:
    """The launcher with no sandbox, for code that the user trusts."""
    with tempfile.TemporaryDirectory(prefix="shardbot-", ignore_cleanup_errors=True) as scratch:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SHARDBOT_")}
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command,
            env={**inherited, **env, "TMPDIR": scratch},
            cwd=scratch,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def default_cache() -> Path:
    return Path(os.environ.get("SHARDBOT_CACHE") or platformdirs.user_cache_dir("shardbot")).absolute()


@dataclass(frozen=True, kw_only=True)
class Host:
    python: str = sys.executable
    """The interpreter whose torch is the build."""
    launcher: Launcher = launch_directly
    cache: Path = field(default_factory=default_cache)
    """Written by the bot alone, never by a tree's code."""
    jobs: int = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    cancelled: threading.Event = field(default_factory=threading.Event)
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None
    found: Callable[[Report], None] = lambda partial: None
    """Gets the report so far each time that a blocking fault is confirmed, so that a run cut short loses none."""

    @property
    def trusts_the_code(self) -> bool:
        """It runs with no sandbox, so keeping one tree from another would protect nothing."""
        return self.launcher is launch_directly
