"""Decides which ops a change can affect, by comparing what each op's rule depends on in the two trees."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from shardbot_validator.names import family
from shardbot_validator.report.rules import SourceLine
from shardbot_validator.results import Definition, Registry

_ZERO = "aten.zero_.default"


@dataclass
class Affected:
    ops: dict[str, str] = field(default_factory=dict)
    """Each op that depends on something changed, with the reason, the likeliest to differ first."""
    own: set[str] = field(default_factory=set)
    """Those whose own rule changed."""
    through: dict[str, str] = field(default_factory=dict)
    """For an op that is affected only through its decomposition, the op that it reaches."""
    core: str | None = None
    """Why any other op may be affected too."""
    core_entries: set[SourceLine] | None = None
    """Where the changed core functions start, at base. An op that never gets there is unaffected. None if unsure."""

    def reaches_core(self, executed: Mapping[str, Collection[int]]) -> bool:
        """Whether an op that executed these lines at base may be affected by the change to the core."""
        entries = self.core_entries
        return entries is None or any(entry.line in executed.get(entry.path, ()) for entry in entries)


def _digests(definitions: Iterable[Definition]) -> dict[str, set[str]]:
    digests = defaultdict(set)
    for definition in definitions:
        digests[definition.name].add(definition.digest)
    return digests


def _used(registry: Registry, op: str) -> dict[str, set[str]]:
    rule = registry.rules.get(op)
    return _digests(registry.definitions[index] for index in (rule.uses if rule else ()))


def _display(name: str) -> str:
    return name.partition("[")[0].replace(".<locals>", "")


def _compare_core(base: Registry, head: Registry, affected: Affected) -> None:
    before = [base.definitions[index] for index in base.core]
    after = _digests(head.definitions[index] for index in head.core)
    # A definition that only one tree has is reached through one that changed.
    changed = [old for old in before if old.name in after and old.digest not in after[old.name]]
    if changed:
        affected.core = f"{_display(changed[0].name)} changed, which any op may use"
        if all(definition.entry for definition in changed):
            affected.core_entries = {SourceLine(definition.path, definition.entry) for definition in changed}


def compare_registries(base: Registry, head: Registry, words: Collection[str]) -> Affected:
    affected, reasons = Affected(), {}
    for op in sorted(base.rules.keys() | head.rules.keys()):
        old, new = base.rules.get(op), head.rules.get(op)
        before, after = _used(base, op), _used(head, op)
        changed = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
        if (old and old.own) != (new and new.own):
            affected.own.add(op)
            had, has = bool(old and old.kind), bool(new and new.kind)
            reasons[op] = f"its rule {'changed' if had == has else 'is new' if has else 'was removed'}"
        elif changed:
            in_both = [name for name in changed if name in before and name in after]
            reasons[op] = f"it uses {_display((in_both or changed)[0])}, which changed"
            if any(name.endswith(f"[{op}]") for name in changed):
                affected.own.add(op)
    affected.ops = {
        op: reasons[op] for op in sorted(likeliest_first(reasons, words), key=lambda op: op not in affected.own)
    }
    _compare_core(base, head, affected)
    return affected


def _is_variant(op: str) -> bool:
    """By name, an in-place, `out=` or foreach overload, which is less likely to show a fault first."""
    _, name, overload = op.split(".")
    return name.endswith("_") or "_foreach_" in name or "out" in overload or overload == "grad_input"


def add_dependants(affected: Affected, reach: Mapping[str, Collection[str]], views: Collection[str]) -> None:
    """Adds the ops that reach an affected op through a decomposition, and the views, whose cases write with zero_."""
    direct = list(affected.ops)
    for op, reached in sorted(reach.items()):
        if op not in direct and (through := [found for found in direct if found in reached]):
            affected.ops[op], affected.through[op] = f"its decomposition reaches {through[0]}", through[0]
    for op in sorted(views) if _ZERO in direct else ():
        affected.ops.setdefault(op, f"its cases write through the view with {_ZERO}")


def likeliest_first(ops: Iterable[str], words: Collection[str]) -> list[str]:
    """Orders ops by the words around the changed lines."""
    stems = {word.strip("_") for word in words}
    wants_variants = any(hint in word for word in words for hint in ("inplace", "out_variant", "foreach"))

    def unlikeliness(op: str) -> tuple[bool, bool, bool, str]:
        return op.split(".")[1] not in words, family(op) not in stems, _is_variant(op) != wants_variants, op

    return sorted(ops, key=unlikeliness)
