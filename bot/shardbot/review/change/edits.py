"""What a change does to DTensor's code, statement by statement. Comments, and code that only moved, are no edit."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from shardbot.review.change.statements import Function, Outside, Source, Statement, read_source
from shardbot.trees.changes import DTENSOR, Change
from shardbot_validator.protocol.report.findings import SourceLine

_CONTEXT_LINES = 12


@dataclass(frozen=True, kw_only=True)
class Edit:
    at: SourceLine
    """At head. For a deleted statement, the one that now stands there."""
    function: str = ""
    """Empty outside any function."""
    runs_at_head: tuple[str, ...] = ()
    runs_at_base: tuple[str, ...] = ()
    """`path:line` of the statements, any of which shows that the edit was executed."""
    keys: tuple[str, ...] = ()
    """Its own, and those of the statements that it replaces."""
    approach: tuple[str, ...] = ()
    """The keys of the statements that lead up to it, the nearest first."""
    binds: frozenset[str] = frozenset()
    is_registration: bool = False
    """A decorator, which may do nothing but put the function in a table."""


def _approach(function: Function, index: int) -> Iterator[str]:
    """Earlier statements of its own block and of the blocks around it."""
    place = function.statements[index].place if index < len(function.statements) else ("body",)
    for earlier in reversed(function.statements[:index]):
        if earlier.place == place[: len(earlier.place)]:
            place = earlier.place
            yield earlier.key


def _lines(path: str, statements: list[Statement]) -> tuple[str, ...]:
    return tuple(f"{path}:{statement.line}" for statement in statements)


def _in_function(path: str, old: Function | None, new: Function) -> Iterator[Edit]:
    before = old.statements if old else []
    if old and new.statements and (old.signature, old.decorators) != (new.signature, new.decorators):
        yield Edit(
            at=SourceLine(path, new.line),
            function=new.name,
            runs_at_head=_lines(path, new.statements[:1]),
            keys=tuple(statement.key for statement in new.statements[:1] + before[:1]),
            is_registration=old.signature == new.signature,
        )
    was, now = ([(statement.text, statement.place) for statement in side] for side in (before, new.statements))
    for tag, old_start, old_end, start, end in difflib.SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        replaced = before[old_start:old_end]
        old_keys = tuple(statement.key for statement in replaced)
        old_approach = tuple(_approach(old, old_start)) if old else ()
        for index in range(start, end) if tag != "equal" else ():
            own = new.statements[index]
            yield Edit(
                at=SourceLine(path, own.line),
                function=new.name,
                runs_at_head=_lines(path, [own]),
                keys=(own.key, *old_keys[:1]),
                approach=(*_approach(new, index), *old_approach),
            )
        # What is left of a longer passage is deleted, though something else stands in part of its place.
        if tag == "delete" or (tag == "replace" and len(replaced) > end - start + 1):
            line = new.statements[min(end, len(new.statements) - 1)].line if new.statements else new.line
            gone = replaced[end - start :]
            yield Edit(
                at=SourceLine(path, line),
                function=new.name,
                runs_at_base=_lines(path, gone),
                keys=tuple(statement.key for statement in gone),
                approach=old_approach,
            )


class Edits:
    def __init__(self, change: Change) -> None:
        self._change = change
        paths = sorted(p for p in {*change.base, *change.head} if change.base.get(p) != change.head.get(p))
        self._sources = {
            path: (read_source(change.base.get(path, b"")), read_source(change.head.get(path, b"")))
            for path in paths
            if path.startswith("torch/")
        }
        self._dtensor = {path: sides for path, sides in self._sources.items() if path.startswith(DTENSOR)}

    @property
    def only_comments(self) -> bool:
        """In all of torch's Python."""
        return all(old.meaning == new.meaning for old, new in self._sources.values())

    @property
    def files_outside_dtensor(self) -> list[str]:
        return [
            path
            for path, (old, new) in self._sources.items()
            if old.meaning != new.meaning and path not in self._dtensor
        ]

    def _displaced(self, side: int) -> dict[str, Function]:
        """The functions that one side has in a file in which the other lacks them."""
        return {
            name: function
            for sides in self._dtensor.values()
            for name, function in sides[side].functions.items()
            if name not in sides[1 - side].functions
        }

    def _of_functions(self, path: str, old: Source, new: Source) -> Iterator[Edit]:
        removed, added = self._displaced(0), self._displaced(1)
        for name, function in new.functions.items():
            renamed = next((f for f in removed.values() if f.digest == function.digest), None)
            earlier = old.functions.get(name) or renamed or removed.get(name)
            if not (earlier and earlier.digest == function.digest):
                yield from _in_function(path, earlier, function)
        for name, function in old.functions.items():
            lives_on = (
                name in new.functions or name in added or any(f.digest == function.digest for f in added.values())
            )
            if function.statements and not lives_on:
                keys, lines = (function.statements[0].key,), _lines(path, function.statements[:1])
                yield Edit(at=SourceLine(path, function.line), function=name, runs_at_base=lines, keys=keys)

    def _outside_functions(self, path: str, old: Source, new: Source) -> Iterator[Edit]:
        def texts(side: int) -> set[str]:
            return {statement.text for sides in self._dtensor.values() for statement in sides[side].outside}

        def bound(source: Source) -> set[str]:
            return {name for statement in source.outside if statement.is_import for name in statement.binds}

        moved = self._displaced(0).keys() & self._displaced(1).keys()
        rebound = bound(old) & bound(new) - moved
        before, after = texts(0), texts(1)
        changed = [s for s in new.outside if s.text not in before and (not s.is_import or s.binds & rebound)]
        gone = [s for s in old.outside if s.text not in after and not s.is_import]
        for statement in changed:
            yield from (
                Edit(at=SourceLine(path, line), binds=statement.binds) for line in self._edited_in(path, statement)
            )
        for statement in gone:
            if not any(statement.binds & other.binds for other in changed):
                yield Edit(at=SourceLine(path, statement.line), binds=statement.binds)

    def _edited_in(self, path: str, statement: Outside) -> list[int]:
        """In a long table, the entry and not the first line."""
        own = [line for line in self._text_lines[path][0] if statement.line <= line <= statement.last_line]
        return own[:1] or [statement.line]

    @cached_property
    def all(self) -> list[Edit]:
        return [
            edit
            for path, (old, new) in self._dtensor.items()
            for edit in (*self._of_functions(path, old, new), *self._outside_functions(path, old, new))
        ]

    @cached_property
    def _text_lines(self) -> Mapping[str, tuple[dict[int, str], list[str]]]:
        """For each file, the edited text by its line at head, and the text around the edits."""
        found: dict[str, tuple[dict[int, str], list[str]]] = {}
        for path in self._sources:
            old, new = (
                side.get(path, b"").decode(errors="replace").splitlines()
                for side in (self._change.base, self._change.head)
            )
            edited, around = found[path] = {}, []
            for tag, old_start, old_end, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
                if tag != "equal":
                    edited |= {
                        index + 1: new[index] for index in range(start, end) if not new[index].lstrip().startswith("#")
                    }
                    edited[start + 1] = " ".join([edited.get(start + 1, ""), *old[old_start:old_end]])
                    around += old[max(0, old_start - _CONTEXT_LINES) : old_end + _CONTEXT_LINES]
        return found

    @cached_property
    def ops_named(self) -> dict[str, SourceLine]:
        """`aten.amin` for each op that an edited line names, with the first such line."""
        return {
            name: SourceLine(path, line)
            for path, (edited, _) in self._text_lines.items()
            for line, text in sorted(edited.items(), reverse=True)
            for name in re.findall(r"\b(?:aten|prims)\.\w+", text)
        }

    @cached_property
    def nearby_words(self) -> set[str]:
        text = (line for edited, around in self._text_lines.values() for line in (*edited.values(), *around))
        return set(re.findall(r"\w+", " ".join(text)))

    def statements_of(self, edit: Edit) -> list[Statement]:
        """Those of its function, at head."""
        function = self._dtensor[edit.at.path][1].functions.get(edit.function)
        return function.statements if function else []

    def mentions(self, name: str) -> list[tuple[str, Function, Statement]]:
        """The statements at head that use a name, with their files and functions."""
        files = {
            path: text for path, text in self._change.head.items() if path.startswith(DTENSOR) and name.encode() in text
        }
        return [
            (path, function, statement)
            for path, text in files.items()
            for function in read_source(text).functions.values()
            for statement in function.statements
            if name in statement.words
        ]
