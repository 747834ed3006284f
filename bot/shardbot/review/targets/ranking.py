"""From a change to the subjects worth checking, and how strongly each is tied to it."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shardbot.review.change.affected_ops import Affected
from shardbot.review.change.coverage import Coverage
from shardbot.review.change.edits import Edit, Edits
from shardbot.review.planning.subjects import Subjects, is_variant
from shardbot.review.planning.target import Target
from shardbot.review.targets.kinds import kinds
from shardbot_validator.protocol.checked_code import ABOVE_DTENSOR, CONTEXT_PARALLEL, DECOMPOSITIONS, RULES
from shardbot_validator.protocol.names import family, packet
from shardbot_validator.protocol.results import Definition, Registry
from shardbot_validator.protocol.subjects import OPERATIONS, is_op

# Weights: a subject's share of the budget, against that of one that merely uses what changed.
_WRITTEN_FOR_THE_FILE = 8.0
_NAMED_IN_AN_EDIT = 4.0
_OWN_RULE_CHANGED = 2.0
_USES_THE_CHANGE = 1.0
_ANOTHER_STANDS_FOR_IT = 0.5
_ONLY_DECOMPOSES_TO_IT = 0.1
_RULES_RUN_IN_FULL = 24
"""Of the ops whose own rule changed, so many run their values even where both trees decide alike."""
_SLOW_CASE_MILLISECONDS = 1000
_LIKE_A_COMPILED_STEP = "dtensor.gradients"

Template = Callable[..., Target]


def likeliest_first(names: set[str], words: set[str]) -> list[str]:
    """By the words around the edited lines."""
    stems = {word.strip("_") for word in words}
    wants_variants = any(hint in word for word in words for hint in ("inplace", "out_variant", "foreach"))

    def unlikeliness(name: str) -> tuple[bool, bool, bool, bool, str]:
        if not is_op(name):
            return False, False, False, False, name
        is_prim = name.startswith("prims")
        return (
            is_variant(name) != wants_variants,
            name.split(".")[1] not in words,
            family(name) not in stems,
            is_prim,
            name,
        )

    return sorted(names, key=unlikeliness)


def by_registry(affected: Affected, subjects: Subjects, edits: Edits | None, *, only_decides: bool) -> Iterator[Target]:
    ops = likeliest_first(set(affected.ops), edits.nearby_words if edits else set())
    in_full = [op for op in ops if op in affected.own][:_RULES_RUN_IN_FULL]
    for op in ops:
        is_named = bool(edits and packet(op) in edits.ops_named)
        if op in affected.through:
            weight = _ONLY_DECOMPOSES_TO_IT
        else:
            weight = _NAMED_IN_AN_EDIT if is_named else _OWN_RULE_CHANGED if op in affected.own else _USES_THE_CHANGE
        yield Target(
            subject=subjects[op],
            why=affected.ops[op],
            weight=weight,
            group=("decomposed",) if op in affected.through else (subjects[op].origin.name, is_named),
            required_by=packet(op) if op in affected.own and op in subjects.registered else None,
            at_least_one_step=True,
            needs_no_line=affected.through.get(op, op) in affected.by_tables,
            runs_values=op in in_full or (op in affected.by_tables and not only_decides),
            trusts_decisions=only_decides,
        )


def by_area(coverage: Coverage, subjects: Subjects) -> Iterator[Target]:
    for name, workload in OPERATIONS.items():
        inside = (edit for edit in coverage.by_cases if f"{edit.at.path}:{edit.name}".startswith(workload.area))
        if edit := next(inside, None):
            why = f"{edit.name} changed, which it is written to check"
            yield Target(
                subject=subjects[name],
                why=why,
                weight=_WRITTEN_FOR_THE_FILE,
                group=(name,),
                at_least_one_step=True,
                is_written_for_the_edit=True,
            )


def _words(edit: Edit) -> str:
    conditions = [
        ast.unparse(block.owner.test)
        for place in edit.places
        for block in place.statement.blocks
        if isinstance(block.owner, ast.If)
    ]
    own = [] if edit.outside else [*conditions, *(place.statement.text for place in edit.places)]
    return " ".join([edit.at.path, edit.name, *own]).lower()


def by_words(coverage: Coverage, subjects: Subjects) -> Iterator[Target]:
    """Dispatch and the factories have branches for random ops alone, and others for compiled code."""
    shared = [
        edit for edit in coverage.within_reach if not edit.at.path.startswith((RULES, *DECOMPOSITIONS, *ABOVE_DTENSOR))
    ]
    for name, workload in OPERATIONS.items():
        if edit := next((own for own in shared if workload.about and re.search(workload.about, _words(own))), None):
            yield Target(
                subject=subjects[name],
                why=f"{edit.name} changed, which it is written to check",
                weight=_WRITTEN_FOR_THE_FILE if workload.area else _OWN_RULE_CHANGED,
                group=(name,),
                at_least_one_step=True,
                is_written_for_the_edit=True,
                required_by=name if workload.area else None,
                is_a_scout=not workload.area,
            )


def untied(coverage: Coverage, base: Registry, head: Registry) -> list[Edit]:
    """The edits that the registry cannot tie to ops: those in dispatch itself, and those that no rule uses."""

    def functions(definitions: Iterable[Definition]) -> set[tuple[str, str]]:
        return {(own.path, own.name.partition(".<locals>")[0]) for own in definitions if own.entry}

    core = functions(side.definitions[at] for side in (base, head) for at in side.core)
    in_rules = functions([*base.definitions, *head.definitions]) - core

    def is_tied(edit: Edit) -> bool:
        own = {(place.path, place.function.name) for place in edit.places}
        # A method runs wherever its object goes. Of those among the rules, only placements and caches go anywhere.
        is_a_rules_own = edit.decides and edit.at.path.startswith(RULES)
        may_run_elsewhere = any("." in name for _, name in own) and not is_a_rules_own
        return (own <= in_rules and not may_run_elsewhere) or (edit in coverage.on_import and own.isdisjoint(core))

    has_its_own_subjects = (*ABOVE_DTENSOR, *CONTEXT_PARALLEL, *DECOMPOSITIONS)
    shared = (edit for edit in coverage.within_reach if not edit.at.path.startswith(has_its_own_subjects))
    return [edit for edit in shared if not is_tied(edit)]


def every_op(
    template: Template, ops: set[str], subjects: Subjects, registry: Registry, edits: Edits | None
) -> Iterator[Target]:
    """Each as `template` has it. Where no step is owed, one op of each kind still gets one."""
    words = edits.nearby_words if edits else set()
    first_of = {op: first for first, members in kinds(ops, registry).items() for op in members}
    for op in likeliest_first(ops, words):
        target = template(subject=subjects[op])
        target = replace(target, group=("ops",) if target.is_a_scout else (first_of[op],))
        if edits and packet(op) in edits.ops_named:
            yield replace(target, weight=_NAMED_IN_AN_EDIT, group=("named",), at_least_one_step=True)
        elif first_of[op] == op:
            yield replace(target, at_least_one_step=True)
        else:
            yield replace(target, weight=_ANOTHER_STANDS_FOR_IT, like=first_of[op])


def every_operation(template: Template, names: set[str], subjects: Subjects) -> Iterator[Target]:
    for name in sorted(names):
        target = template(subject=subjects[name], group=(name,))
        is_slow = target.subject.workload.milliseconds > _SLOW_CASE_MILLISECONDS
        if is_slow and target.is_a_scout and target.at_least_one_step:
            target = replace(target, weight=_ANOTHER_STANDS_FOR_IT, at_least_one_step=False, like=_LIKE_A_COMPILED_STEP)
        yield target
