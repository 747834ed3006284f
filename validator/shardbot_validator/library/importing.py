"""Imports the file or module of `--load` into a tree's server, and notes what it adds to torch."""

import importlib
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from shardbot_validator.internals import library
from shardbot_validator.internals.dtensor import clear_caches
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.results import Library
from shardbot_validator.protocol.tasks import Explained

loaded = Library()


class LibraryError(Explained):
    """The library's own code raised, or is not the code that was asked for."""


def where_it_raised(error: BaseException) -> str:
    """The error, with the last line of the user's on its way."""
    ours = str(Path(__file__).parents[1])
    frames = [
        f" ({Path(frame.filename).name}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not (library.is_in_torch(frame.filename) or frame.filename.startswith((ours, "<")))
        and "importlib" not in frame.filename
    ]
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}{''.join(frames[-1:])}"


def _source(op: str, entry: Any, module: ModuleType, start: str) -> SourceLine:
    """The rule's function or, where the library registered one of torch's, its last line that names the op."""
    if found := library.users_function(entry):
        file, line = Path(found[1].co_filename), found[1].co_firstlineno
    else:
        file = Path(module.__file__ or module.__name__)
        lines = file.read_bytes().splitlines() if file.is_file() else []
        line = max((at for at, text in enumerate(lines, 1) if op.split(".")[1].encode() in text), default=1)
    return SourceLine(str(file.relative_to(start) if file.is_relative_to(start) else file), line)


def import_library(module: str, folders: list[str], file: str | None, start: str) -> None:
    global loaded
    ops, rules = library.defined_ops(), library.rule_entries()
    sys.path[:0] = folders
    try:
        imported = importlib.import_module(module)
    except BaseException as error:
        traceback.print_exc()
        raise LibraryError(where_it_raised(error)) from None
    if file and Path(getattr(imported, "__file__", None) or "").resolve() != Path(file).resolve():
        raise LibraryError(f"another module is already called {module}, so rename the file")
    entries = {key: entry for key, entry in library.rule_entries().items() if rules.get(key) is not entry}
    changed = {op: entry for (op, _), entry in entries.items()}
    before = {op: library.what_comes_before(op, {table for own, table in entries if own == op}) for op in changed}
    loaded = Library(
        ops=sorted(library.defined_ops() - ops | changed.keys()),
        rules={op: _source(op, entry, imported, start) for op, entry in sorted(changed.items())},
        unused={op: why for op, why in before.items() if why},
    )
    library.imported[:] = [module]
    clear_caches()
