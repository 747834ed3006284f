"""From a change to the subjects worth checking, and how strongly each is tied to it."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shardbot.review.change.affected_ops import Affected
from shardbot.review.change.coverage import Coverage
from shardbot.review.change.edits import Edit, Edits
from shardbot.review.planning.budget import MISSES_THE_EDIT, Target
from shardbot.review.planning.subjects import Subjects, is_variant
from shardbot.review.targets.index import Index, Statements, kinds, union
from shardbot_validator.protocol.checked_code import ABOVE_DTENSOR, CONTEXT_PARALLEL, DECOMPOSITIONS, RULES
from shardbot_validator.protocol.names import family, packet
from shardbot_validator.protocol.results import Definition, Registry
from shardbot_validator.protocol.subjects import OPERATIONS, is_op

# Weights: a subject's share of the budget, against that of one that merely uses what changed.
_WRITTEN_FOR_THE_FILE = 8.0
_NAMED_IN_AN_EDIT = 4.0
_TAKES_A_RARE_PATH = 4.0
_OWN_RULE_CHANGED = 2.0
_USES_THE_CHANGE = 1.0
_ONLY_DECOMPOSES_TO_IT = 0.25
_STOOD_FOR_IN_THE_INDEX = 0.5
"""Times the weight of the op of its kind that the index ran."""
_RARE_PATH_TAKERS = 4
_CALLER_LEVELS = 3
_ABOUT_RANDOMNESS = re.compile(r"(?<![a-z])(rand|rng)", re.IGNORECASE)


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


def by_registry(affected: Affected, subjects: Subjects, edits: Edits | None) -> Iterator[Target]:
    for op in likeliest_first(set(affected.ops), edits.nearby_words if edits else set()):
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
            at_least_one_step=op in affected.own,
            needs_no_line=affected.through.get(op, op) in affected.by_tables,
        )


def by_area(coverage: Coverage, subjects: Subjects) -> Iterator[Target]:
    for name, workload in OPERATIONS.items():
        inside = (edit for edit in coverage.by_cases if f"{edit.at.path}:{edit.name}".startswith(workload.area))
        if edit := next(inside, None):
            why = f"{edit.name} changed, which it is written to check"
            yield Target(
                subject=subjects[name], why=why, weight=_WRITTEN_FOR_THE_FILE, group=(name,), at_least_one_step=True
            )


def by_name(coverage: Coverage, edits: Edits, subjects: Subjects) -> Iterator[Target]:
    """The index leaves the random subject out, yet dispatch and the factories have branches for it alone."""
    for edit in coverage.by_cases:
        conditions = [
            ast.unparse(block.owner.test)
            for place in edit.places
            for block in place.statement.blocks
            if isinstance(block.owner, ast.If) and block.kind == "body"
        ]
        own = [] if edit.outside else [*conditions, *(place.statement.text for place in edit.places)]
        if not edit.at.path.startswith((RULES, *DECOMPOSITIONS)) and _ABOUT_RANDOMNESS.search(
            " ".join([edit.at.path, edit.name, *own])
        ):
            why = f"{edit.name} changed, which is about random numbers"
            subject = subjects["dtensor.random"]
            yield Target(
                subject=subject,
                why=why,
                weight=_WRITTEN_FOR_THE_FILE,
                group=(subject.name,),
                at_least_one_step=True,
                required_by=subject.name,
            )
            return


def _callers(name: str, edits: Edits, index: Index) -> Statements:
    """The nearest statements that lead to a function of which the index ran nothing."""
    names = {name}
    for _ in range(_CALLER_LEVELS):
        short = {
            own.rstrip("'").removesuffix(".__init__").removesuffix(".forward").removesuffix(".backward")
            for own in names
        }
        users = [user for own in sorted(short) for user in edits.mentions(own.rpartition(".")[2])]
        bits = index.executed_among(user.statement.key for user in users)
        bits = bits or index.executed_among(user.function.statements[0].key for user in users)
        if bits or not (names := {user.function.name for user in users} - names):
            return bits
    return 0


def _way_to(edit: Edit, edits: Edits, index: Index) -> tuple[Statements, Statements]:
    """The edit itself if the index ran it, or else the nearest statement before it that it did run."""
    if own := index.executed_among(edit.keys):
        return own, 0
    nearest = next(filter(None, (index.executed_among([key]) for key in edit.approach)), 0)
    return 0, nearest or (_callers(edit.function, edits, index) if edit.function else 0)


def needs_index(coverage: Coverage, base: Registry, head: Registry) -> list[Edit]:
    """The edits that the registry cannot tie to ops: those in dispatch itself, and those that no rule uses."""

    def functions(definitions: Iterable[Definition]) -> set[tuple[str, str]]:
        return {(own.path, own.name.partition(".<locals>")[0]) for own in definitions if own.entry}

    core = functions(side.definitions[at] for side in (base, head) for at in side.core)
    in_rules = functions([*base.definitions, *head.definitions]) - core

    def is_tied(edit: Edit) -> bool:
        own = {(place.path, place.function.name) for place in edit.places}
        has_methods = any("." in name for _, name in own)  # They run wherever their object goes.
        return (own <= in_rules and not has_methods) or (edit in coverage.on_import and own.isdisjoint(core))

    not_indexed = (*ABOVE_DTENSOR, *CONTEXT_PARALLEL, *DECOMPOSITIONS)
    indexed = (edit for edit in coverage.by_cases if not edit.at.path.startswith(not_indexed))
    return [edit for edit in indexed if not is_tied(edit)]


def by_index(
    wanted: list[Edit],
    edits: Edits,
    index: Index,
    subjects: Subjects,
    registry: Registry,
    everything: Callable[[], set[str]],
) -> Iterator[Target]:
    ways = {edit: _way_to(edit, edits, index) for edit in wanted}
    exact, near = union(own for own, _ in ways.values()), union(nearest for _, nearest in ways.values())
    around = exact | near | index.executed_among(s.key for edit in wanted for s in edits.statements_of(edit))
    if not exact | near:
        return
    known = everything()
    ran = {
        name: steps
        for name, steps in index.executed.items()
        if name in known and any(s & (exact | near) for s in steps)
    }
    paths = {name: union(steps) & around for name, steps in ran.items()}
    takers = Counter(statement for path in paths.values() for statement in _each_statement(path))
    rare = union(
        statement for statement, count in takers.items() if count <= _RARE_PATH_TAKERS and len(ran) > _RARE_PATH_TAKERS
    )
    members = {op: own for own in kinds(filter(is_op, known), registry).values() for op in own}
    targets: dict[str, Target] = {}
    for name, steps in ran.items():
        nearest_edit = next(edit for edit, way in ways.items() if paths[name] & (way[0] or way[1]))
        is_exact = bool(paths[name] & exact)
        where = nearest_edit.function or nearest_edit.name
        target = Target(
            subject=subjects[name],
            why=f"its cases {'execute' if is_exact else 'come near'} the change to {where}",
            weight=_TAKES_A_RARE_PATH if paths[name] & rare else _USES_THE_CHANGE,
            closeness=1 if is_exact else MISSES_THE_EDIT,
            group=(paths[name], "ops" if is_op(name) else name),
            order=None if is_op(name) else _one_for_each_path_first(steps, exact | near, around, rare),
        )
        targets[name] = target
        for op in members.get(name, ()):
            targets.setdefault(
                op, replace(target, subject=subjects[op], weight=target.weight * _STOOD_FOR_IN_THE_INDEX)
            )
    for name in likeliest_first(set(targets), edits.nearby_words):
        is_named = is_op(name) and packet(name) in edits.ops_named
        yield replace(targets[name], weight=_NAMED_IN_AN_EDIT, group=("named",)) if is_named else targets[name]


def _each_statement(bits: Statements) -> Iterator[Statements]:
    while bits:
        yield (lowest := bits & -bits)
        bits ^= lowest


def _one_for_each_path_first(
    steps: list[Statements], wanted: Statements, around: Statements, rare: Statements
) -> list[int]:
    seen: Counter[int] = Counter()

    def turn(position: int) -> tuple[bool, int, int]:
        seen[steps[position] & around] += 1
        return not steps[position] & rare, seen[steps[position] & around], position

    return sorted((position for position, step in enumerate(steps) if step & wanted), key=turn)


def everywhere(
    why: str, names: set[str], subjects: Subjects, registry: Registry, words: set[str], *, each: bool
) -> Iterator[Target]:
    """For a change that no line ties to any subject. With `each`, the budget leaves none out."""
    kind_of = {op: first for first, members in kinds(filter(is_op, names), registry).items() for op in members}
    for name in likeliest_first({name for name in names if each or not subjects[name].workload.area}, words):
        group = (kind_of.get(name, name),)
        yield Target(
            subject=subjects[name],
            why=why,
            weight=_USES_THE_CHANGE,
            group=group,
            at_least_one_step=each,
            needs_no_line=True,
        )
