"""Whether a run has covered a change: each edited function was entered, and one of its edits took effect.

An edit takes effect if its statement runs in a case that is compared, and what it assigns is read.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from shardbot.review.change.affected_ops import Affected
from shardbot.review.change.edits import Edit, Edits, Place
from shardbot.review.change.readers import local_readers
from shardbot.review.change.statements import Outside
from shardbot_validator.protocol.checked_code import DECOMPOSITIONS, DTENSOR, RULES
from shardbot_validator.protocol.report import Uncovered, WhyUncovered
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.results import CaseResult, Registry

_FILLS_TABLES = (RULES, *DECOMPOSITIONS)
_MOST_WATCHED_FOR_PATHS = 600


@dataclass
class Executed:
    """What the cases ran on one tree."""

    lines: set[str] = field(default_factory=set)
    by_compared_cases: set[frozenset[str]] = field(default_factory=set)
    """The watched lines of each."""


def _readers(place: Place) -> list[Place]:
    return [replace(place, statement=own) for own in local_readers(place.statement, place.function)]


def _with_their_readers(places: Iterable[Place]) -> list[str]:
    found, waiting = dict[str, None](), list(places)
    while waiting:
        if (place := waiting.pop()).line not in found:
            found[place.line] = None
            waiting += _readers(place)
    return list(found)


def _is_read(place: Place, in_one_case: Set[str], seen: set[str]) -> bool:
    """A value that is only passed on to another variable counts once that one is read."""
    if place.line not in in_one_case or place.line in seen:
        return False
    seen.add(place.line)
    readers = _readers(place)
    return not readers or any(_is_read(reader, in_one_case, seen) for reader in readers)


def _entry_of(place: Place) -> str:
    first = next(own for own in place.function.statements if own.nesting == place.statement.nesting)
    return replace(place, statement=first).line


@dataclass(frozen=True)
class Coverage:
    edits: Edits | None = None
    by_cases: list[Edit] = field(default_factory=list)
    """The edits that a case can execute."""
    on_import: dict[Edit, Set[str]] = field(default_factory=dict)
    """Those that take effect by changing DTensor's tables, each with the ops of which one must then be checked."""
    users: dict[Edit, Set[str]] = field(default_factory=dict)
    """For an edit to a decomposition, the ops whose rules are derived from it."""
    watched: list[str] = field(default_factory=list)
    """`path:line` of the edited statements, of their readers, and of others nearby, by which paths are told apart."""
    edited: int = 0
    """How many of `watched` are edited."""
    watched_at_base: list[str] = field(default_factory=list)
    carrying_out: frozenset[int] | None = None
    """Only a case that executes one of these of `watched` can differ, beyond its decision. None if any can."""
    only_decides: bool = False
    any_edit: frozenset[int] | None = None
    """As `carrying_out`, with the edits that only decide."""

    @cached_property
    def within_reach(self) -> list[Edit]:
        """Of `by_cases`, all but the new functions that nothing calls."""
        return [edit for edit in self.by_cases if self.edits and not self.edits.is_unused(edit.function)]

    @property
    def may_change_shapes(self) -> bool:
        """Whether the change may be to how DTensor infers an output's shape."""
        return any(re.search("tensor_meta|fake", edit.name) for edit in self.by_cases)

    def executed_by(self, result: CaseResult) -> list[Edit]:
        """The edits that a case ran, then the deletions in the files that it entered."""
        ran = {self.watched[line] for line in result.watched if line < len(self.watched)}
        entered = {line.rpartition(":")[0] for line in ran}
        edits = [edit for edit in self.by_cases if any(place.line in ran for place in edit.at_head)]
        return edits + [edit for edit in self.by_cases if edit.at_base and edit.at.path in entered]

    def is_carried_out_otherwise(self, result: CaseResult) -> bool:
        """Whether the base may give another result, even where it decides the same."""
        return self.carrying_out is None or not self.carrying_out.isdisjoint(result.watched)

    def may_have_met_an_edit(self, result: CaseResult) -> bool:
        """One that raises may have met it without executing it, as a call does a new signature."""
        return not (self.any_edit and result.is_right and self.any_edit.isdisjoint(result.watched))

    def _has_effect(self, place: Place, executed: Executed) -> bool:
        if isinstance(place.statement.node, ast.Raise):
            return place.line in executed.lines
        return any(_is_read(place, lines, set()) for lines in executed.by_compared_cases)

    def _leaves_no_attribute_unread(self, place: Place, at_head: Executed) -> bool:
        """Of those that the checked code reads at all. An attribute may outlast its case."""
        assert self.edits
        names = {name for name in place.statement.assigns if name.startswith(".")}
        has_readers = False
        for reader in (own for name in names for own in self.edits.mentions(name[1:]) if name in own.statement.reads):
            if reader.line in at_head.lines:
                return True
            has_readers = True
        return not has_readers

    def why_without_effect(self, edit: Edit, at_head: Executed, at_base: Executed) -> WhyUncovered | None:
        sides = [*((place, at_head) for place in edit.at_head), *((place, at_base) for place in edit.at_base)]
        if any(
            self._has_effect(*side) and (edit.outside or self._leaves_no_attribute_unread(side[0], at_head))
            for side in sides
        ):
            return None
        if any(place.line in lines for place, executed in sides for lines in executed.by_compared_cases):
            return "not read"
        if any(place.line in executed.lines for place, executed in sides):
            return "not compared"
        if edit.outside:
            return "not read"
        return "not run" if any(_entry_of(place) in executed.lines for place, executed in sides) else "not entered"

    def gaps(self, at_head: Executed, at_base: Executed, *, checked: Set[str], refused: Set[str]) -> "Gaps":
        """`checked` and `refused` are ops: compared on some case, and refused by both trees on every case."""
        reasons: dict[Edit, WhyUncovered | None] = {}
        for edit in dict.fromkeys([*self.by_cases, *self.on_import]):
            if edit in self.users and self.users[edit] & refused and not self.users[edit] & checked:
                continue  # DTensor gets no rule from this decomposition.
            is_in_a_table = bool(self.on_import.get(edit, set()) & checked)
            reasons[edit] = None if is_in_a_table else self.why_without_effect(edit, at_head, at_base)
        return Gaps(reasons)


@dataclass(frozen=True)
class Gaps:
    reasons: dict[Edit, WhyUncovered | None]
    """Each edit that needs a case, with why it has had no effect."""

    @property
    def changed_lines(self) -> set[SourceLine]:
        return {edit.at for edit in self.reasons}

    @property
    def unreached_lines(self) -> list[SourceLine]:
        return sorted(self.changed_lines - {edit.at for edit, why in self.reasons.items() if why is None})

    @property
    def uncovered(self) -> list[Uncovered]:
        def function(edit: Edit) -> tuple[str, str, str]:
            return edit.at.path, edit.function, edit.name  # A property's getter and setter share a name.

        covered = {function(edit) for edit, why in self.reasons.items() if why is None}
        found: dict[tuple[str, str, str], Uncovered] = {}
        for edit, why in self.reasons.items():
            if why and function(edit) not in covered:
                found.setdefault(function(edit), Uncovered(name=edit.name, source=edit.at, why=why))
        return list(found.values())


def _readers_of_a_definition(edit: Edit, edits: Edits) -> Iterator[Place]:
    """The statements that show a use of what a module or a class defines, or of the functions that it hands on."""
    assert edit.outside
    own_functions, names = edits.functions_of(edit.at.path), {name.lstrip(".") for name in edit.outside.binds}
    yield from (
        place for name in sorted(names) for place in edits.mentions(name) if {name, f".{name}"} & place.statement.reads
    )
    yield from (place for place in own_functions if place.function.name.partition(".")[0] in names | edit.outside.reads)


def _ops_tied_to(edit: Edit, affected: Affected, everything: Set[str]) -> Set[str]:
    names = edit.outside.binds if edit.outside else {edit.function}
    tied = {op for op, changed in affected.changed.items() if any(own.partition("[")[0] in names for own in changed)}
    return tied or (everything if affected.core else affected.ops.keys())


def _ops_by_function(registries: Collection[Registry]) -> dict[tuple[str, str], set[str]]:
    ops = defaultdict(set)
    for registry in registries:
        for op, rule in registry.rules.items():
            for used in (registry.definitions[at] for at in rule.uses):
                if used.path.startswith(DECOMPOSITIONS):
                    ops[used.path, used.name.partition(".<locals>")[0]].add(op)
    return ops


def _acts_on_import(edit: Edit, edits: Edits, ran_on_import: Set[str], core: Set[str]) -> bool:
    """Whether it can show as a change to DTensor's tables. Running on import says nothing for a part of dispatch."""
    if not edit.at.path.startswith((DTENSOR, *DECOMPOSITIONS)) or edit.function in core:
        return False
    if edit.outside and (not edit.at_head or any(edits.outside_readers(name) for name in edit.outside.binds)):
        return True
    is_registration = edit.is_registration and edit.at.path.startswith(_FILLS_TABLES)
    return is_registration or any(place.line in ran_on_import for place in edit.places)


def _is_used_unseen(outside: Outside, edits: Edits) -> bool:
    return outside.is_an_action or any(map(edits.is_imported_by_unmarked_code, outside.binds))


def _signs_of(edit: Edit, edits: Edits) -> list[str]:
    """The lines at head, one of which runs in any case that the edit changes. Empty if there are none to go by."""
    if edit.shows_where_it_runs:
        return [place.line for place in edit.at_head]
    return [f"{edit.at.path}:{own.line}" for own in edits.statements_of(edit)[:1]]


def coverage_of(edits: Edits, affected: Affected, base: Registry, head: Registry) -> Coverage:
    ran_on_import, every_op = {*base.executed_on_import, *head.executed_on_import}, set(head.overloads)
    core = {side.definitions[at].name for side in (base, head) for at in side.core if side.definitions[at].entry}
    derived = _ops_by_function([base, head]) if any(e.at.path.startswith(DECOMPOSITIONS) for e in edits.all) else {}
    by_cases, on_import, users = [], dict[Edit, Set[str]](), dict[Edit, Set[str]]()
    for edit in edits.all:
        edit = replace(edit, at_head=list(_readers_of_a_definition(edit, edits))) if edit.outside else edit
        needs_a_case = bool(edit.places or (edit.outside and _is_used_unseen(edit.outside, edits)))
        if edit.at.path.startswith(DECOMPOSITIONS):
            users[edit] = {
                op for own in edit.places for op in derived.get((own.path, own.function.name.rstrip("'")), ())
            }
            needs_a_case = bool(users[edit])
        if _acts_on_import(edit, edits, ran_on_import, core):
            if affected.ops or affected.core:
                on_import[edit] = _ops_tied_to(edit, affected, every_op)
            elif edit.at.path.startswith(_FILLS_TABLES):
                needs_a_case = False  # The tables are as they were, so it has moved something at most.
        if needs_a_case:
            by_cases.append(edit)
    edited = dict.fromkeys(place.line for edit in by_cases for place in edit.at_head)
    readers = _with_their_readers(place for edit in by_cases for place in edit.at_head)
    nearby = [f"{edit.at.path}:{own.line}" for edit in by_cases for own in edits.statements_of(edit)]
    entries = [f"{edit.at.path}:{own.line}" for edit in by_cases for own in edits.statements_of(edit)[:1]]
    watched = [*dict.fromkeys([*edited, *entries, *list(dict.fromkeys(nearby))[:_MOST_WATCHED_FOR_PATHS], *readers])]
    is_contained = not edits.reach_beyond_the_checked_code

    def signs_of(some: Iterable[Edit]) -> frozenset[int] | None:
        signs = [_signs_of(edit, edits) for edit in some]
        return frozenset(watched.index(line) for own in signs for line in own) if all(signs) and is_contained else None

    carrying_out = signs_of(edit for edit in by_cases if not edit.decides)
    any_edit = None if on_import or affected.by_tables else signs_of(by_cases)
    at_base = _with_their_readers(place for edit in by_cases for place in edit.at_base)
    only_decides = all(edit.decides for edit in edits.all) and is_contained
    return Coverage(
        edits, by_cases, on_import, users, watched, len(edited), at_base, carrying_out, only_decides, any_edit
    )


NO_EDITS = Coverage()
