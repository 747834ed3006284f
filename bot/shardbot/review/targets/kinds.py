"""Ops that take the same way through dispatch, so that one can stand for the others."""

from collections import defaultdict
from collections.abc import Iterable

from shardbot.review.planning.subjects import is_variant
from shardbot_validator.protocol.results import Registry

_KINDS_OF_DECOMPOSED_OP = 12


def kinds(ops: Iterable[str], registry: Registry) -> dict[str, list[str]]:
    """Each kind's ops, under the one that stands for them."""
    groups, views = defaultdict[object, list[str]](list), set(registry.views)
    for count, op in enumerate(sorted(ops, key=lambda op: (is_variant(op), len(op), op))):
        rule, (_, name, overload) = registry.rules.get(op), op.split(".")
        if rule and rule.kind:
            function = rule.function is not None and registry.definitions[rule.function].name
            form = name.endswith("_"), "_foreach_" in name, "out" in overload, op in views
            groups[function, form, tuple(rule.tables)].append(op)
        else:
            groups[count % _KINDS_OF_DECOMPOSED_OP].append(op)
    return {members[0]: members for members in groups.values()}
