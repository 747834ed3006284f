"""Python environments on a worker's disk, within a limit. Several workers may share the folder."""

import contextlib
import fcntl
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock

from shardbot.runner.watchdog import disk_bytes

_SIZE = "size-1"
"""Written last, so it also says that the environment is whole. Its time is that of the last use."""


@dataclass(frozen=True)
class KeptEnvironments:
    folder: Path
    limit_bytes: int

    @contextlib.contextmanager
    def environment(self, key: str, make: Callable[[Path], None]) -> Iterator[Path]:
        """The folder that `make` filled, now or earlier. It is not evicted while the context is open."""
        path = self.folder / key
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._use_lock(path) as in_use:
            fcntl.flock(in_use, fcntl.LOCK_SH)
            with FileLock(path.with_suffix(".making")):
                if not (path / _SIZE).exists():
                    _remake(path, make)
            (path / _SIZE).touch()
            self._evict()
            yield path

    def _use_lock(self, path: Path) -> IO[str]:
        return path.with_suffix(".using").open("a")

    def _evict(self) -> None:
        """Least recently used first. What a killed worker left half made always goes."""
        room = self.limit_bytes
        usage = {path: _last_use_and_size(path) for path in self.folder.iterdir() if path.is_dir()}
        for path, (last_use, size) in sorted(usage.items(), key=lambda item: item[1], reverse=True):
            room -= size
            if room < 0 or not last_use:
                with self._use_lock(path) as in_use, contextlib.suppress(BlockingIOError):
                    fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path)


def _remake(path: Path, make: Callable[[Path], None]) -> None:
    _remove(path)
    path.mkdir()
    try:
        make(path)
        (path / _SIZE).write_text(str(disk_bytes(path)))
    except BaseException:
        _remove(path)
        raise


def _remove(path: Path) -> None:
    (path / _SIZE).unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)


def _last_use_and_size(path: Path) -> tuple[float, int]:
    try:
        return (path / _SIZE).stat().st_mtime, int((path / _SIZE).read_text())
    except (OSError, ValueError):
        return 0, 0
