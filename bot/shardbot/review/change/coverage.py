"""Which of a change's edits a run has executed. A pass must have executed some."""

from collections.abc import Set
from dataclasses import dataclass, replace

from shardbot.review.change.edits import Edit, Edits
from shardbot.trees.changes import DTENSOR
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.results import CaseResult, Registry

_RULES = f"{DTENSOR}_ops/"
_MOST_WATCHED = 600


@dataclass(frozen=True)
class Coverage:
    by_cases: list[Edit]
    """The edits that a case must execute."""
    on_import: list[Edit]
    """Those that take effect by changing DTensor's tables. Checking an op that they affect counts as executing them."""
    watched: list[str]
    """`path:line` of the edited statements and then of the others in their functions, by which paths are told apart."""
    edited: int
    """How many of `watched` are edited."""

    @classmethod
    def of(cls, edits: Edits, base: Registry, head: Registry, *, tables_differ: bool) -> "Coverage":
        at_import = {*base.executed_on_import, *head.executed_on_import}
        tables = {definition.name.partition("[")[0] for definition in (*base.definitions, *head.definitions)}
        core = {side.definitions[index].name for side in (base, head) for index in side.core}
        by_cases, on_import = [], []
        for edit in edits.all:
            is_in_rules = edit.at.path.startswith(_RULES)
            if edit.function:
                runs = {*edit.runs_at_head, *edit.runs_at_base}
                is_early = (edit.is_registration and is_in_rules) or bool(runs & at_import)
                on_import += [edit] if is_early else []
                by_cases += [] if edit.is_registration and is_in_rules else [edit]
            elif is_in_rules or (edit.binds & tables and not edit.binds & core):
                on_import.append(edit)
            else:
                users = [(path, s) for name in sorted(edit.binds) for path, _, s in edits.mentions(name)]
                lines, keys = tuple(f"{path}:{s.line}" for path, s in users), tuple(s.key for _, s in users)
                by_cases.append(replace(edit, runs_at_head=lines, keys=keys))
                on_import += [edit] if edit.binds & tables else []
        if not tables_differ:  # The tables are as they were, so such an edit only moved something.
            on_import = []
        edited = dict.fromkeys(line for edit in by_cases for line in edit.runs_at_head)
        around = (f"{edit.at.path}:{s.line}" for edit in by_cases for s in edits.statements_of(edit))
        watched = list(edited | dict.fromkeys(around))[:_MOST_WATCHED]
        return cls(by_cases, on_import, watched, min(len(edited), _MOST_WATCHED))

    @property
    def lines(self) -> set[SourceLine]:
        return {edit.at for edit in self.by_cases + self.on_import}

    @property
    def has_deletions(self) -> bool:
        return any(edit.runs_at_base for edit in self.by_cases)

    def executed_by(self, result: CaseResult) -> list[Edit]:
        """The edits that a case ran, then the deletions in the files that it entered."""
        ran = {self.watched[line] for line in result.watched if line < self.edited}
        entered = {self.watched[line].rpartition(":")[0] for line in result.watched if line < len(self.watched)}
        edits = [edit for edit in self.by_cases if ran.intersection(edit.runs_at_head)]
        return edits + [edit for edit in self.by_cases if edit.runs_at_base and edit.at.path in entered]

    def unreached(self, at_head: Set[str], at_base: Set[str], *, checked_an_affected_op: bool) -> list[SourceLine]:
        reached = {edit.at for edit in self.on_import if checked_an_affected_op}
        reached |= {e.at for e in self.by_cases if at_head & set(e.runs_at_head) or at_base & set(e.runs_at_base)}
        return sorted(self.lines - reached)


NO_EDITS = Coverage([], [], [], 0)
