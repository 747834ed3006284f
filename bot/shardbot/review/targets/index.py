"""Which subjects execute which statements of the build's own code.

It only says where to look first. What a change's cases really executed is measured on the change's own trees.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from shardbot.review.planning.subjects import is_variant
from shardbot_validator.protocol.results import Registry

_KINDS_OF_DECOMPOSED_OP = 12

Statements = int
"""A set of them: a bit for each of `Index.keys`."""


def union(sets: Iterable[Statements]) -> Statements:
    return functools.reduce(operator.or_, sets, 0)


@dataclass(frozen=True)
class Index:
    keys: list[str]
    """Of every statement in the build's DTensor."""
    steps: dict[str, list[str]]
    """For each subject, and each step of its plan that ran, a bit for each of `keys`, in hexadecimal."""

    @cached_property
    def _bits(self) -> dict[str, int]:
        return {key: 1 << position for position, key in enumerate(self.keys)}

    @cached_property
    def executed(self) -> dict[str, list[Statements]]:
        return {subject: [int(step, 16) for step in steps] for subject, steps in self.steps.items()}

    @cached_property
    def _anywhere(self) -> Statements:
        return union(map(union, self.executed.values()))

    def executed_among(self, keys: Iterable[str]) -> Statements:
        return union(self._bits.get(key, 0) for key in keys) & self._anywhere


def kinds(ops: Iterable[str], registry: Registry) -> dict[str, list[str]]:
    """Groups the ops that take the same way through dispatch, each under the one that stands for them."""
    groups, views = defaultdict(list), set(registry.views)
    for count, op in enumerate(sorted(ops, key=lambda op: (is_variant(op), len(op), op))):
        rule, (_, name, overload) = registry.rules.get(op), op.split(".")
        if rule and rule.kind:
            function = rule.function is not None and registry.definitions[rule.function].name
            form = name.endswith("_"), "_foreach_" in name, "out" in overload, op in views
            groups[function, form, tuple(rule.tables)].append(op)
        else:
            groups[count % _KINDS_OF_DECOMPOSED_OP].append(op)  # type: ignore[index]
    return {members[0]: members for members in groups.values()}
