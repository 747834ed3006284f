"""The validator's code that a task can run, found by following imports. A cache is keyed on it."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

from shardbot.digests import digest
from shardbot.trees.overlay import VALIDATOR


def _imported(module: str, name: str) -> list[Path]:
    """A package that defines names may load its modules by name, so all of it counts."""
    place = VALIDATOR.parent.joinpath(*module.split("."))
    if not place.is_dir():
        return [place.with_suffix(".py")]
    return [own] if (own := place / f"{name}.py").is_file() else list(place.rglob("*.py"))


@functools.cache
def _imports_of(file: Path) -> list[Path]:
    def own_imports() -> Iterator[Path]:
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ImportFrom) and node.module and node.module.split(".")[0] == VALIDATOR.name:
                yield from (found for alias in node.names for found in _imported(node.module, alias.name))

    return list(own_imports())


def files_behind(handler: str) -> set[Path]:
    """Raises FileNotFoundError for a handler that has moved."""
    module, _, function = handler.partition(":")
    found, waiting = set[Path](), _imported(f"{VALIDATOR.name}.{module}", function)
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += _imports_of(file)
    return found


@functools.cache
def digest_of_code(*handlers: str) -> str:
    files = sorted({file for handler in handlers for file in files_behind(handler)})
    return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])
