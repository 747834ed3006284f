"""The base's results, kept under what each depends on, so that they outlast the many merge bases of a day.

Only a base that is merged writes here, and its server runs no code that the head wrote: cases travel as data. So one
PR cannot put anything where another reads.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from shardbot.digests import digest
from shardbot.review.change.statements import read_source
from shardbot.runner.cache import Cache
from shardbot.runner.server import parse
from shardbot.trees.overlay import Tree
from shardbot_validator.protocol.checked_code import DTENSOR
from shardbot_validator.protocol.results import Cases, Checked, Registry
from shardbot_validator.protocol.subjects import is_op


@dataclass(frozen=True)
class _Entry:
    checked: Checked
    functions: dict[str, dict[str, int]]
    """By file, the digest of each function that the cases executed."""


class StoredResults:
    def __init__(
        self, cache: Cache, tree: Tree, registry: Registry, decomposes_to: Mapping[str, Iterable[str]], *, writes: bool
    ) -> None:
        """`decomposes_to` has the ops that each op's decomposition reaches."""
        self._cache, self._tree, self._registry, self._decomposes_to, self._writes = (
            cache,
            tree,
            registry,
            decomposes_to,
            writes,
        )
        self._source = functools.cache(lambda path: read_source(tree.read(path) or b""))
        state = sorted((d.name, d.digest) for d in (registry.definitions[at] for at in registry.core) if not d.entry)
        self._shared = digest(tree.key("torch/", without=(DTENSOR,)), state)

    def _key(self, cases: Cases, how: object) -> object:
        if not is_op(cases.subject):  # No table says what its cases may come to use.
            return "results", self._tree.key("torch/"), cases.subject, digest(cases), how
        rules = [
            self._registry.rules.get(op) for op in (cases.subject, *sorted(self._decomposes_to.get(cases.subject, ())))
        ]
        uses = [
            rule and (rule.entries, sorted(self._registry.definitions[at].digest for at in rule.uses)) for rule in rules
        ]
        return "results", self._shared, uses, cases.subject, [case["id"] for case in cases.cases], cases.device, how

    def _functions(self, path: str) -> Mapping[str, int]:
        return {name: function.digest for name, function in self._source(path).functions.items()}

    def get(self, cases: Cases, how: object) -> Checked | None:
        """It has no executed lines, since those differ with every comment."""
        if (stored := self._cache.get(self._key(cases, how))) is None:
            return None
        entry = parse(_Entry, stored)
        holds = all(own.items() <= self._functions(path).items() for path, own in entry.functions.items())
        return entry.checked if holds else None

    def put(self, cases: Cases, how: object, checked: Checked, executed: Iterable[str]) -> None:
        if not self._writes or any(result.status in ("no result", "crashes") for result in checked.results):
            return
        functions: dict[str, dict[str, int]] = {}
        for path, _, line in (place.rpartition(":") for place in executed):
            if found := self._source(path).by_line.get(int(line)):
                functions.setdefault(path, {})[found[0].name] = found[0].digest
        results = [replace(result, watched=[]) for result in checked.results]
        self._cache.put(self._key(cases, how), _Entry(replace(checked, results=results, executed=[]), functions))
