"""Two imported trees, and the ops on which they may differ."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from shardbot.options import Options
from shardbot.review.affected import Affected, add_dependants, compare_registries, likeliest_first
from shardbot.review.catalog import Catalog, open_catalog
from shardbot.review.lines import nearby_words
from shardbot.review.names import Selection
from shardbot.review.selection import decomposed, registered, select_named
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Checker, parse, start_checker
from shardbot.trees.changes import DTENSOR, Change
from shardbot.trees.overlay import Build, Tree, lay_out, move_onto_build
from shardbot_validator.results import Registry

_REGISTRY = TypeAdapter(Registry)
_MOVED = "The base does not import on this build ({}), so the change was applied to the build's own files."


class BaseDoesNotImport(TaskFailed):
    pass


@dataclass(frozen=True, kw_only=True)
class Plan:
    affected: Affected
    maybe: list[str]
    """The other ops, the likeliest first, when the core changed."""
    named: Selection


@dataclass(frozen=True, kw_only=True)
class Pair:
    change: Change | None
    """None for two built torches."""
    base: Checker
    head: Checker
    base_registry: Registry
    head_registry: Registry
    catalogs: list[Catalog]
    """The base's, then the head's if its samples may differ."""
    notes: list[str]

    def plan(self, options: Options) -> Plan:
        registries = self.base_registry, self.head_registry
        words = nearby_words(self.change) if self.change else set()
        affected = compare_registries(*registries, words)
        if options.ops:
            named = select_named(options, self.catalogs[-1], *registries)
            return Plan(
                affected=Affected({op: f"asked for as {name}" for op, name in named.ops.items()}), maybe=[], named=named
            )
        if self.change is None or options.all_registered:
            affected.core, affected.core_entries = "every op is compared", None
        elif outside := [path for path in self.change.changed if self._may_affect_any_op(path)]:
            affected.core, affected.core_entries = f"{outside[0]} changed, which any op may use", None
        if not (affected.ops or affected.core):
            return Plan(affected=affected, maybe=[], named=Selection())
        through_decomposition = decomposed(self.catalogs[0], self.base_registry)
        if affected.ops:
            reach = self.catalogs[0].reach(through_decomposition, registered(self.base_registry))
            add_dependants(affected, reach, self.head_registry.views)
            for op in sorted(through_decomposition - reach.keys()):
                affected.ops.setdefault(op, "its decomposition could not be traced")
        known = set(self.head_registry.overloads)
        affected.ops = {op: why for op, why in affected.ops.items() if op in known}
        others = (registered(*registries) | through_decomposition) & known - affected.ops.keys()
        return Plan(affected=affected, maybe=likeliest_first(others, words) if affected.core else [], named=Selection())

    def _may_affect_any_op(self, path: str) -> bool:
        is_loaded = path in self.base_registry.modules or path in self.head_registry.modules
        return is_loaded and not path.startswith((DTENSOR, "torch/testing/"))

    def calls(self, ops: list[str], named: Selection) -> dict[str, list[Any]]:
        """Both trees' samples, so that the same cases run on each."""
        merged: dict[str, list[Any]] = {}
        for catalog in self.catalogs:
            for name, calls in catalog.calls(ops, [n for n in named.opinfos if n in catalog.opinfos]).items():
                known = merged.get(name, [])
                merged[name] = known + [call for call in calls if call not in known]
        return merged


def _base_registry(base: Checker, host: Host) -> Registry:
    cache, key = Cache(host.cache), ("registry", base.tree.key("torch/"))
    if stored := cache.get(key):
        return parse(Registry, stored)
    try:
        registry = base.registry()
    except TaskFailed as failure:
        raise BaseDoesNotImport(f"the base does not import: {failure}") from failure
    cache.put(key, _REGISTRY.dump_python(registry, mode="json"))
    return registry


def _pair(
    trees: list[Tree],
    change: Change | None,
    notes: list[str],
    options: Options,
    host: Host,
    stack: contextlib.ExitStack,
) -> Pair:
    slots = threading.Semaphore(host.jobs)
    base, head = (stack.enter_context(start_checker(t, options, host, slots, measure_coverage=True)) for t in trees)
    base_registry = _base_registry(base, host)
    try:
        head_registry = head.registry()
    except TaskFailed as failure:
        raise TaskFailed(f"the head does not import: {failure}") from failure
    sampled = trees[:1] if trees[0].key("torch/testing/") == trees[1].key("torch/testing/") else trees
    return Pair(
        change=change,
        base=base,
        head=head,
        base_registry=base_registry,
        head_registry=head_registry,
        catalogs=[stack.enter_context(open_catalog(tree, options, host)) for tree in sampled],
        notes=notes,
    )


def _pair_of_change(
    change: Change, build: Build, notes: list[str], options: Options, host: Host, stack: contextlib.ExitStack
) -> Pair:
    sides = ((change.base, change.head), (change.head, change.base))
    trees = [stack.enter_context(lay_out(build, files, deleted=other)) for files, other in sides]
    return _pair(trees, change, notes, options, host, stack)


@contextlib.contextmanager
def pair_of_commits(change: Change, options: Options, host: Host) -> Iterator[Pair]:
    """Raises TaskFailed, with a sentence for the report, if a tree does not import."""
    build = Build.of(host.python)
    with contextlib.ExitStack() as stack:
        try:
            pair = _pair_of_change(change, build, [], options, host, stack)
        except BaseDoesNotImport as failure:
            stack.close()
            if (moved := move_onto_build(change, build)) is None:
                raise TaskFailed(f"{failure}; and the change does not apply to the build's own files") from failure
            pair = _pair_of_change(moved, build, [_MOVED.format(failure.__cause__)], options, host, stack)
        yield pair


@contextlib.contextmanager
def pair_of_builds(base_python: str, head_python: str, options: Options, host: Host) -> Iterator[Pair]:
    with contextlib.ExitStack() as stack:
        trees = [stack.enter_context(lay_out(Build.of(python), {})) for python in (base_python, head_python)]
        yield _pair(trees, None, [], options, host, stack)
