"""Decides which ops a change can affect, by comparing what each op's rule depends on in the two trees."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from shardbot.review.change.edits import Edits
from shardbot_validator.protocol.report.findings import OWN_RULE_CHANGES
from shardbot_validator.protocol.results import Registry

_ZERO = "aten.zero_.default"


@dataclass
class Affected:
    ops: dict[str, str] = field(default_factory=dict)
    """Each op that depends on something changed, with the reason."""
    own: set[str] = field(default_factory=set)
    """Those whose own rule changed."""
    changed: dict[str, list[str]] = field(default_factory=dict)
    """The definitions that differ, of those that each op uses."""
    by_tables: set[str] = field(default_factory=set)
    """Those for which something other than a function differs, so that no executed line can show it."""
    through: dict[str, str] = field(default_factory=dict)
    """For an op that is affected only through its decomposition, the op that it reaches."""
    core: str | None = None
    """Why any other op may be affected too."""


def _digests(registry: Registry, indices: Iterable[int]) -> dict[str, set[str]]:
    digests = defaultdict(set)
    for definition in (registry.definitions[index] for index in indices):
        digests[definition.name].add(definition.digest)
    return digests


def _used(registry: Registry, op: str) -> dict[str, set[str]]:
    return _digests(registry, registry.rules[op].uses if op in registry.rules else ())


def _own_rule(registry: Registry, op: str) -> object:
    rule = registry.rules.get(op)
    return rule and (rule.entries, [registry.definitions[index].digest for index in rule.own_functions])


def without_rewording(registry: Registry, edits: Edits, *, at_head: bool) -> Registry:
    """A function whose messages alone differ is the same function."""
    definitions = [
        replace(own, digest="") if edits.is_only_reworded(own.path, own.line, at_head=at_head) else own
        for own in registry.definitions
    ]
    return replace(registry, definitions=definitions)


def _display(name: str) -> str:
    return name.partition("[")[0].replace(".<locals>", "")


def _changed_in_core(base: Registry, head: Registry) -> str | None:
    after = _digests(head, head.core)
    # A definition that only one tree has is reached through one that changed.
    before = (base.definitions[index] for index in base.core)
    changed = next((old for old in before if old.name in after and old.digest not in after[old.name]), None)
    return f"{_display(changed.name)} changed, which any op may use" if changed else None


def compare_registries(base: Registry, head: Registry) -> Affected:
    affected = Affected(core=_changed_in_core(base, head))
    functions = {definition.name for side in (base, head) for definition in side.definitions if definition.entry}
    for op in sorted(base.rules.keys() | head.rules.keys()):
        old, new = base.rules.get(op), head.rules.get(op)
        before, after = _used(base, op), _used(head, op)
        changed = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
        in_both = [name for name in changed if name in before and name in after]
        if _own_rule(base, op) != _own_rule(head, op):
            affected.own.add(op)
            had, has = bool(old and old.kind), bool(new and new.kind)
            how = OWN_RULE_CHANGES["edited" if had == has else "added" if has else "removed"]
            affected.ops[op] = how if had or has else "its decomposition changed"
        elif changed and (in_both or not _only_renamed(before, after)):
            affected.ops[op] = f"it uses {_display((in_both or changed)[0])}, which changed"
            if any(name.endswith(f"[{op}]") for name in changed):
                affected.own.add(op)
        else:
            continue
        affected.changed[op] = in_both or changed
        if not functions.issuperset(in_both) or not in_both:
            affected.by_tables.add(op)
    return affected


def _only_renamed(before: Mapping[str, set[str]], after: Mapping[str, set[str]]) -> bool:
    return sorted(map(sorted, before.values())) == sorted(map(sorted, after.values()))


def reached_ops(op: str, steps: Mapping[str, Collection[str]], ruled: Collection[str]) -> set[str]:
    """Follows a decomposition as DTensor does: down to the first op that has a rule."""
    reached, waiting = set[str](), [op]
    while waiting:
        called = set(steps.get(waiting.pop(), ())) - reached
        reached |= called
        waiting += [inner for inner in called if inner not in ruled]
    return reached - {op}


def add_dependants(affected: Affected, reach: Mapping[str, Collection[str]], views: Collection[str]) -> None:
    """Adds the ops that reach an affected op through a decomposition, and the views, whose cases write with zero_."""
    direct = sorted(affected.ops, key=lambda op: op not in affected.own)
    for op, reached in sorted(reach.items()):
        if op not in affected.ops and (through := next((found for found in direct if found in reached), None)):
            affected.ops[op], affected.through[op] = f"its decomposition reaches {through}", through
    for op in sorted(set(views) - affected.ops.keys()) if _ZERO in direct else ():
        affected.ops[op], affected.through[op] = f"its cases write through the view with {_ZERO}", _ZERO
