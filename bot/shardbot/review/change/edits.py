"""What a change does to the checked code, statement by statement. Code that only moved is no edit."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from shardbot.review.change.statements import Function, Outside, Source, Statement, read_source
from shardbot.trees.changes import Change
from shardbot.xfails.lists import code_digest
from shardbot_validator.protocol.checked_code import (
    CHECKED_CODE,
    DECOMPOSITIONS,
    DISTRIBUTED_CODE,
    PROPAGATION,
    code_to_mark,
)
from shardbot_validator.protocol.report.findings import SourceLine

_CONTEXT_LINES = 12
_OUTLASTS_A_DECISION = re.compile("Partial|Buffer|Cache|hash|__eq__|comparison_key")
"""Placements and caches that are defined among the rules."""
_REGISTERS_NOTHING = re.compile(
    r"(\w+\.)?(staticmethod|classmethod|abstractmethod|property|setter|\w*cache\w*|contextmanager"
    r"|overload|override|no_grad|no_type_check|deprecated)\b"
)


@dataclass(frozen=True, eq=False)
class Place:
    path: str
    function: Function
    statement: Statement

    @property
    def line(self) -> str:
        """As a mark names it."""
        return f"{self.path}:{self.statement.line}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Edit:
    at: SourceLine
    """At head. For a deleted statement, the one that now stands there."""
    function: str = ""
    """The outermost. Empty outside any function."""
    at_head: list[Place] = field(default_factory=list)
    at_base: list[Place] = field(default_factory=list)
    """The statements, any of which shows that the edit was executed."""
    shows_where_it_runs: bool = True
    """False if a case may go another way without executing it, as when it was deleted or moved to another block."""
    outside: Outside | None = None
    is_registration: bool = False
    """A decorator, which may do nothing but put the function in a table."""

    @property
    def places(self) -> list[Place]:
        return self.at_head + self.at_base

    @property
    def decides(self) -> bool:
        """Whether all that it can change is a decision."""
        return self.at.path.startswith((*PROPAGATION, *DECOMPOSITIONS)) and not _OUTLASTS_A_DECISION.search(self.name)

    @property
    def name(self) -> str:
        """Of what is edited: its innermost function, or what it defines."""
        if self.outside:
            return min(self.outside.binds, default=f"line {self.at.line} of {self.at.path.rpartition('/')[2]}")
        nesting = [name for place in self.places[:1] for name in place.statement.nesting]
        return ".".join([self.function.rstrip("'"), *nesting])


def _may_be_registered(function: Function) -> bool:
    return not all(map(_REGISTERS_NOTHING.match, function.decorators))


def _in_function(path: str, old: Function | None, new: Function) -> Iterator[Edit]:
    before = old.statements if old else []
    if old and new.statements and (old.signature, old.decorators) != (new.signature, new.decorators):
        yield Edit(
            at=SourceLine(path, new.line),
            function=new.name,
            at_head=[Place(path, new, new.statements[0])],
            is_registration=old.signature == new.signature,
        )
    was, now = ([(statement.text, statement.block_kinds) for statement in side] for side in (before, new.statements))
    for tag, old_start, old_end, start, end in difflib.SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        replaced = before[old_start:old_end]
        is_in_place = {own.block_kinds for own in replaced} <= {own.block_kinds for own in new.statements[start:end]}
        for index in range(start, end) if tag != "equal" else ():
            yield Edit(
                at=SourceLine(path, new.statements[index].line),
                function=new.name,
                at_head=[Place(path, new, new.statements[index])],
                shows_where_it_runs=is_in_place,
            )
        gone = replaced[end - start :]  # Where two statements became one, nothing is gone.
        if old and (tag == "delete" or len(gone) > 1):
            line = new.statements[min(end, len(new.statements) - 1)].line if new.statements else new.line
            places = [Place(path, old, statement) for statement in gone]
            yield Edit(at=SourceLine(path, line), function=new.name, at_base=places, shows_where_it_runs=False)


class Edits:
    def __init__(self, change: Change) -> None:
        self._change, self._marked = change, code_to_mark(change.changed)
        self._files = {
            path: sides
            for path in sorted({*change.base, *change.head})
            if path.startswith(CHECKED_CODE)
            and len(set(sides := (change.base.get(path, b""), change.head.get(path, b"")))) > 1
        }

    @cached_property
    def _sources(self) -> dict[str, tuple[Source, Source]]:
        return {path: (read_source(old), read_source(new)) for path, (old, new) in self._files.items()}

    @property
    def reach_beyond_the_checked_code(self) -> bool:
        """No statement there is watched, so any case may have changed."""
        return bool(self._change.outside_the_checked_code)

    @property
    def only_comments(self) -> bool:
        return all(code_digest(old) == code_digest(new) for old, new in self._files.values())

    @cached_property
    def _removed(self) -> dict[str, Function]:
        return self._displaced(0)

    @cached_property
    def _added(self) -> dict[str, Function]:
        return self._displaced(1)

    def _displaced(self, side: int) -> dict[str, Function]:
        """The functions that one side has in a file in which the other lacks them."""
        return {
            name: function
            for sides in self._sources.values()
            for name, function in sides[side].functions.items()
            if name not in sides[1 - side].functions
        }

    @cached_property
    def _renamed(self) -> dict[str, Function]:
        """By new name, the functions whose old name nothing uses any more. A method must stay in its class."""
        return {
            name: old
            for old in self._removed.values()
            for name, new in self._added.items()
            if old.digest == new.digest and old.name != name
            if self._is_gone(old.class_name) or (old.class_name == new.class_name and not self._is_called(old))
        }

    def _of_functions(self, path: str, old: Source, new: Source) -> Iterator[Edit]:
        removed, renamed = self._removed, self._renamed
        for name, function in new.functions.items():
            earlier = old.functions.get(name) or renamed.get(name) or removed.get(name)
            if not (earlier and earlier.digest == function.digest):
                yield from _in_function(path, earlier, function)
        living = {*new.functions, *self._added, *(function.name for function in renamed.values())}
        for name, function in old.functions.items():
            if (
                function.statements
                and name not in living
                and (_may_be_registered(function) or self._is_called(function))
            ):
                entry = Place(path, function, function.statements[0])
                yield Edit(
                    at=SourceLine(path, function.line), function=name, at_base=[entry], shows_where_it_runs=False
                )

    def _is_named(self, name: str) -> bool:
        """Anywhere in the checked code at head."""
        sources = (source for _, source in self._sources_naming(name, CHECKED_CODE))
        return any(source.names(name) for source in sources)

    def _is_gone(self, class_name: str) -> bool:
        return bool(class_name) and not self._is_named(class_name)

    def _is_called(self, function: Function) -> bool:
        """Whether code at head may still call it by that name, as Python itself does a special method."""
        name = function.name.rstrip("'").rpartition(".")[2]
        return not self._is_gone(function.class_name) and (name.endswith("__") or self._is_named(name))

    def _outside_functions(self, path: str, old: Source, new: Source) -> Iterator[Edit]:
        def texts(side: int) -> set[str]:
            return {statement.text for sides in self._sources.values() for statement in sides[side].outside}

        def bound(source: Source) -> set[str]:
            return {name for statement in source.outside if statement.is_import for name in statement.binds}

        moved = self._removed.keys() & self._added.keys()
        rebound = (bound(old) & bound(new)) - moved
        before, after = texts(0), texts(1)
        changed = [s for s in new.outside if s.text not in before and (not s.is_import or s.binds & rebound)]
        gone = [s for s in old.outside if s.text not in after and not s.is_import]
        for statement in changed:
            yield from (Edit(at=SourceLine(path, line), outside=statement) for line in self._edited_in(path, statement))
        for statement in gone:
            if not any(statement.binds & other.binds for other in changed):
                yield Edit(at=SourceLine(path, statement.line), outside=statement)

    def _edited_in(self, path: str, statement: Outside) -> list[int]:
        """In a long table, the entry and not the first line."""
        own = [line for line in self._text_lines[path][0] if statement.line <= line <= statement.last_line]
        return own[:1] or [statement.line]

    @cached_property
    def all(self) -> list[Edit]:
        return [
            edit
            for path, (old, new) in self._sources.items()
            for edit in (*self._of_functions(path, old, new), *self._outside_functions(path, old, new))
        ]

    @cached_property
    def _text_lines(self) -> Mapping[str, tuple[dict[int, str], list[str]]]:
        """For each file, the edited text by its line at head, and the text around the edits."""
        found: dict[str, tuple[dict[int, str], list[str]]] = {}
        for path, sides in self._files.items():
            old, new = (side.decode(errors="replace").splitlines() for side in sides)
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
        function = self._sources[edit.at.path][1].functions.get(edit.function)
        return function.statements if function else []

    def functions_of(self, path: str) -> list[Place]:
        """The first statement of each, at head."""
        functions = self._sources[path][1].functions.values()
        return [Place(path, function, function.statements[0]) for function in functions if function.statements]

    def is_only_reworded(self, path: str, line: int, *, at_head: bool) -> bool:
        """Whether the function at that line, though its file differs, does what it does in the other tree."""
        if path not in self._sources:
            return False
        old, new = self._sources[path]
        here, there = (new, old) if at_head else (old, new)
        function = here.function_at(line)
        other = function and there.functions.get(function.name)
        return bool(function and other and function.digest == other.digest)

    def _sources_naming(self, name: str, within: tuple[str, ...]) -> Iterator[tuple[str, Source]]:
        word = re.compile(rb"\b%b\b" % re.escape(name.encode()))
        for path, text in sorted(self._change.head.items(), key=lambda file: file[0] not in self._files):
            if path.startswith(within) and name.encode() in text and word.search(text):
                yield path, read_source(text)

    def mentions(self, name: str) -> Iterator[Place]:
        """The marked statements at head that use a name. Those of edited files come first, being parsed already."""
        return (
            Place(path, function, statement)
            for path, source in self._sources_naming(name, self._marked)
            for function in source.functions.values()
            for statement in function.statements
            if name in statement.words
        )

    def is_unused(self, function: str, callers: frozenset[str] = frozenset()) -> bool:
        """Whether it is a new function that only others of its kind call, so that no case could reach it."""
        if "." in function or function not in self._added:
            return False
        sources = [source for _, source in self._sources_naming(function, DISTRIBUTED_CODE)]
        if any({function, f".{function}"} & (own.reads | own.binds) for source in sources for own in source.outside):
            return False
        users = {place.function.name for place in self.mentions(function)} - {function}
        if not users:
            return not _may_be_registered(self._added[function])
        return all(self.is_unused(user, callers | {function}) for user in users - callers)

    def is_imported_by_unmarked_code(self, name: str) -> bool:
        """Its readers there are not watched."""
        sources = (
            own for path, own in self._sources_naming(name, DISTRIBUTED_CODE) if not path.startswith(self._marked)
        )
        return any(own.is_import and name in own.binds for source in sources for own in source.outside)

    def outside_readers(self, name: str) -> list[Outside]:
        """The statements at head that read a name on import."""
        return [
            own
            for _, source in self._sources_naming(name, self._marked)
            for own in source.outside
            if {name, f".{name}"} & own.reads
        ]
