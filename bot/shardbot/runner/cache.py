"""Results kept between runs, keyed by the content that they depend on."""

import contextlib
import gzip
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from shardbot.digests import digest
from shardbot.runner.handlers import digest_of_code
from shardbot_validator.protocol.tasks import Task

LIMIT_BYTES = 1 << 30


class Cache:
    """JSON values on disk. A damaged entry is a miss, and so is one from before the tasks that made it changed."""

    def __init__(self, root: Path, *made_by: type[Task[Any]]) -> None:
        self._folder, self._code = root / "results", digest_of_code(*(task.handler for task in made_by))

    def _path(self, key: object) -> Path:
        return self._folder / f"{digest(self._code, key)}.json.gz"

    def get(self, key: object) -> Any | None:
        path = self._path(key)
        try:
            value = json.loads(gzip.decompress(path.read_bytes()))
        except (OSError, ValueError, EOFError, zlib.error):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            path.touch()
        return value

    def put(self, key: object, value: Any) -> None:
        with contextlib.suppress(OSError):  # A full or read-only cache only makes the next run slower.
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
                file.write(gzip.compress(json.dumps(value, default=vars).encode(), compresslevel=3))
            Path(file.name).replace(self._path(key))

    def trim(self, limit_bytes: int = LIMIT_BYTES) -> None:
        """Drop the least recently used entries beyond the limit."""
        with contextlib.suppress(OSError):
            for entry in sorted(os.scandir(self._folder), key=lambda entry: -entry.stat().st_mtime):
                limit_bytes -= entry.stat().st_size
                if limit_bytes < 0:
                    Path(entry).unlink(missing_ok=True)
