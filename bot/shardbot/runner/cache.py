"""Results kept between runs, keyed by the content that they depend on."""

import contextlib
import functools
import gzip
import hashlib
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from shardbot.digests import digest
from shardbot.trees.overlay import VALIDATOR

LIMIT_BYTES = 1 << 30


@functools.cache
def _digest_of_code(patterns: tuple[str, ...]) -> str:
    paths = sorted({path for pattern in patterns for path in VALIDATOR.glob(pattern)})
    return digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in paths])


class Cache:
    """JSON values on disk. A damaged entry is a miss, and so is one that other code of the validator made."""

    def __init__(self, root: Path, made_by: tuple[str, ...] = ("**/*.py",)) -> None:
        self._folder, self._made_by = root / "results", made_by

    def _path(self, key: object) -> Path:
        return self._folder / f"{digest(_digest_of_code(self._made_by), key)}.json.gz"

    def get(self, key: object) -> Any | None:
        path = self._path(key)
        try:
            value = json.loads(gzip.decompress(path.read_bytes()))
            path.touch()
        except (OSError, ValueError, EOFError, zlib.error):
            return None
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
