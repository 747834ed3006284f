"""The statements that a change touches, and the words around them."""

import ast
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping

from shardbot.trees.changes import DTENSOR, Change
from shardbot_validator.report.rules import SourceLine

_CONTEXT_LINES = 12


def _edits(change: Change, prefix: str) -> Iterator[tuple[str, list[str], list[str], tuple[int, int, int, int]]]:
    for path in sorted(change.base.keys() | change.head.keys()):
        if path.startswith(prefix) and change.base.get(path) != change.head.get(path):
            old, new = (side.get(path, b"").decode(errors="replace").split("\n") for side in (change.base, change.head))
            for tag, *span in difflib.SequenceMatcher(None, old, new).get_opcodes():
                if tag != "equal":
                    yield path, old, new, (span[0], span[1], span[2], span[3])


def nearby_words(change: Change) -> set[str]:
    text = [
        line
        for _, old, new, (old_start, old_end, new_start, new_end) in _edits(change, "torch/")
        for line in old[max(0, old_start - _CONTEXT_LINES) : old_end + _CONTEXT_LINES] + new[new_start:new_end]
    ]
    return set(re.findall(r"\w+", " ".join(text)))


def _statement_starts(source: bytes) -> dict[int, int]:
    """From each line inside a function's body to the first line of its innermost statement."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    starts: dict[int, int] = {}
    for function in (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)):
        body = function.body[ast.get_docstring(function, clean=False) is not None :]
        for statement in (node for top in body for node in ast.walk(top) if isinstance(node, ast.stmt)):
            is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
            lines = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
            starts |= dict.fromkeys(lines, 0 if is_text else statement.lineno)
    return starts


def unreached_lines(change: Change, executed: Iterable[Mapping[str, list[int]]]) -> list[SourceLine]:
    """The changed statements in DTensor's functions, at head, that no case executed."""
    changed, starts = set(), {}
    for path, _, new, (_, _, start, end) in _edits(change, DTENSOR):
        if path not in starts:
            starts[path] = _statement_starts(change.head.get(path, b""))
        code = (index + 1 for index in range(start, end) if new[index].partition("#")[0].strip())
        changed |= {(path, first) for line in code if (first := starts[path].get(line))}
    for by_file in executed:
        changed -= {(path, line) for path in starts for line in by_file.get(path, ())}
    return sorted(SourceLine(path, line) for path, line in changed)
