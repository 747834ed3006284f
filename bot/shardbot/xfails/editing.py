"""Rewrites lists in their file's own order and style."""

import ast
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from shardbot.xfails.lists import Entry, ListedFile, MarkList
from shardbot_validator.protocol.xfails import full_name

Op = tuple[str, str]
"""An OpInfo's name and variant."""

_AFTER_ENTRY = re.compile(rb"\s*,\s*(#.*)?\s*")


@dataclass(frozen=True, order=True)
class _Splice:
    start: int
    end: int
    text: bytes


class _Source:
    """A file as `ast` counts it: in lines from 1, and in bytes within a line."""

    def __init__(self, text: str) -> None:
        self.content = text.encode()
        self.lines = [b"", *self.content.splitlines(keepends=True)]
        self.starts = [0, *itertools.accumulate(map(len, self.lines))]
        self.newline = "\r\n" if "\r\n" in text else "\n"

    def replace(self, node: ast.expr, text: str) -> _Splice:
        end = self.starts[_last_line(node)] + (node.end_col_offset or 0)
        return _Splice(self.starts[node.lineno] + node.col_offset, end, text.encode())

    def delete(self, statement: ast.stmt) -> _Splice:
        """With the comment above it, and the blank lines above that."""
        first = self.heading(statement.lineno)
        while first > 1 and not self.lines[first - 1].strip():
            first -= 1
        return _Splice(self.starts[first], self.starts[_last_line(statement) + 1], b"")

    def heading(self, line: int) -> int:
        """The first line of the comment above `line`, or `line` itself."""
        while self.is_comment(line - 1):
            line -= 1
        return line

    def is_comment(self, line: int) -> bool:
        return self.lines[line].lstrip().startswith(b"#")

    def stands_alone(self, node: ast.expr) -> bool:
        before, after = self.lines[node.lineno][: node.col_offset], self.lines[_last_line(node)][node.end_col_offset :]
        return not before.strip() and bool(_AFTER_ENTRY.fullmatch(after))

    def spliced(self, splices: Sequence[_Splice]) -> str:
        content = self.content
        for splice in sorted(splices, reverse=True):
            content = content[: splice.start] + splice.text + content[splice.end :]
        return content.decode()


def _last_line(node: ast.expr | ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _xfail_call(op: Op, quote: str = '"') -> str:
    return f"xfail({', '.join(json.dumps(part) for part in op if part)})".replace('"', quote)


def editable_lists(file: ListedFile) -> list[MarkList]:
    """Those with one entry to a line, each followed by a comma."""
    sources = {path: _Source(text) for path, text in file.sources.items()}
    return [found for found in file.lists if all(sources[found.path].stands_alone(e.node) for e in found.entries)]


def with_only(file: ListedFile, contents: Mapping[MarkList, Sequence[Op]]) -> dict[str, str]:
    """The sources with each list's own entries replaced by xfails for `contents`. Nobody reads these."""

    def literal(found: MarkList) -> str:
        ours = {entry.node for entry in found.entries if not entry.conditional}
        kept = [ast.unparse(node) for node in getattr(found.node, "elts", ()) if node not in ours]
        kind = {ast.List: "list", ast.Tuple: "tuple"}.get(type(found.node), "set")
        return f"{kind}([{', '.join([*kept, *map(_xfail_call, contents.get(found, ()))])}])"

    rewritten = {}
    for path, text in file.sources.items():
        source = _Source(text)
        rewritten[path] = source.spliced([source.replace(f.node, literal(f)) for f in file.lists if f.path == path])
    return rewritten


def with_toggled(file: ListedFile, toggles: Mapping[Op, Collection[MarkList]]) -> dict[str, str]:
    """The sources with each op's xfail taken out of those of its lists that have it, and put into the others."""
    rewritten = {}
    for path, text in file.sources.items():
        source = _Source(text)
        splices = [
            splice
            for found in file.lists
            if found.path == path and (ops := sorted(op for op, lists in toggles.items() if found in lists))
            for splice in _toggle(source, found, ops)
        ]
        rewritten[path] = source.spliced(splices)
    return rewritten


def _toggle(source: _Source, found: MarkList, ops: Sequence[Op]) -> list[_Splice]:
    removed = [entry for op in ops for entry in found.xfails_of(full_name(*op))]
    added = [op for op in ops if not found.xfails_of(full_name(*op))]
    if not found.entries:
        lines = ["{", *(f"    {_xfail_call(op)}," for op in added), "}"]
        return [source.replace(found.node, source.newline.join(lines))]
    if isinstance(found.node, ast.Set) and len(removed) == len(found.node.elts) and not added:
        # Empty braces would be a dict.
        return [source.delete(found.dispensable) if found.dispensable else source.replace(found.node, "set()")]
    doomed = {line for entry in removed for line in range(entry.node.lineno, _last_line(entry.node) + 1)}
    groups = _groups(source, found)
    for group in groups:
        if all(entry in removed for entry in group):  # Or its comment would describe the next group.
            doomed.update(range(source.heading(group[0].node.lineno), group[0].node.lineno))
    splices = [_Splice(source.starts[line], source.starts[line + 1], b"") for line in doomed]
    return splices + [_insertion(source, groups[0], op) for op in added]


def _groups(source: _Source, found: MarkList) -> list[list[Entry]]:
    """The entries, split at each comment."""
    groups: list[list[Entry]] = []
    for entry in found.entries:
        if not groups or source.is_comment(entry.node.lineno - 1):
            groups.append([])
        groups[-1].append(entry)
    return groups


def _insertion(source: _Source, group: Sequence[Entry], op: Op) -> _Splice:
    """Under no comment, since a comment states a cause, and where it is least out of alphabetical order."""
    first = group[0].node
    line = source.heading(group[0].node.lineno)
    if line == first.lineno:
        earlier = [(entry.name, entry.variant) < op for entry in group]
        position = min(range(len(group) + 1), key=lambda at: earlier[:at].count(False) + earlier[at:].count(True))
        line = _last_line(group[position - 1].node) + 1 if position else line
    model = source.lines[first.lineno].decode()
    text = model[: first.col_offset] + _xfail_call(op, "'" if "('" in model else '"') + "," + source.newline
    return _Splice(source.starts[line], source.starts[line], text.encode())
