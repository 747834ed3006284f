"""The calls that OpInfo's samples make, recorded on demand and cached.

Recording runs in a tree without the commit's DTensor files, so one recording serves every commit on a build.
"""

import contextlib
import logging
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from shardbot.options import Options
from shardbot.runner.cache import Cache, digest
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import Server, TaskFailed, start_server, surviving_crashes
from shardbot.runner.validator import parse
from shardbot.trees.changes import DTENSOR
from shardbot.trees.overlay import Tree, lay_out
from shardbot_validator.names import family
from shardbot_validator.scope import Scope

log = logging.getLogger(__name__)

_NAMES_PER_TASK = 16
_OPS_PER_TASK = 6
_MAX_CALLS_PER_OP = 60


@dataclass(frozen=True)
class _Recorded:
    calls: list[dict[str, Any]]
    named: bool


def _batches(items: list[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(items[start : start + size]) for start in range(0, len(items), size)]


class Catalog:
    """Not thread-safe. Its methods raise TaskFailed if OpInfo does not import."""

    def __init__(self, tree: Tree, options: Options, host: Host, stack: contextlib.ExitStack) -> None:
        self._tree, self._host, self._stack = tree, host, stack
        self._cache = Cache(host.cache)
        self._is_peer_profile = options.profile == "pytorch"
        as_peer = (options.dtype, options.max_samples, options.allow_composite)
        dtype, max_samples, composite = as_peer if self._is_peer_profile else (None, None, False)
        self._how: dict[str, Any] = {
            "profile": options.profile,
            "dtype": dtype,
            "max_samples": max_samples,
            "allow_composite": composite,
        }
        self.notes: list[str] = []
        self._engine: Server | None = None
        self._recorded: dict[str, dict[str, _Recorded]] = {}

    def _started(self) -> Server:
        if self._engine is None:
            self._engine = self._stack.enter_context(start_server(self._tree, self._host))
            self._engine.call("cases.recording:load", fork=False)
        return self._engine

    def _read_opinfos(self) -> Any:
        if (stored := self._cache.get(key := ("opinfos", self._tree.key("torch/")))) is None:
            stored = self._started().call("cases.recording:opinfo_families", fork=False)
            self._cache.put(key, stored)
        return stored

    @cached_property
    def opinfos(self) -> dict[str, list[str]]:
        """Each OpInfo name, with the families of ops that it is written for."""
        try:
            stored = self._read_opinfos()
        except TaskFailed as failure:
            if not self._tree.files:
                raise TaskFailed(f"OpInfo does not import: {failure}") from failure
            self.notes.append(f"A commit's OpInfo does not import ({failure}), so the build's samples were used.")
            self._tree, self._engine = self._stack.enter_context(lay_out(self._tree.build, {})), None
            stored = self._read_opinfos()
        return parse(dict[str, list[str]], stored)

    @cached_property
    def _key(self) -> str:
        _ = self.opinfos  # Settles which tree the samples come from.
        return self._tree.key("torch/")

    def _in_batches(
        self, stage: str, names: list[str], size: int, task: Callable[[Server, list[str]], object]
    ) -> dict[str, Any]:
        """One result per name. A batch that fails is tried name by name, and a name that fails is left out."""
        engine = self._started()

        def run(batch: tuple[str, ...]) -> dict[str, Any]:
            try:
                return parse(dict[str, Any], task(engine, list(batch)))
            except TaskFailed as failure:
                log.info("%s failed for %s: %r", stage, batch, str(failure))
                return dict(ChainMap(*(run((name,)) for name in batch))) if len(batch) > 1 else {}

        return dict(ChainMap(*(done for _, done in each_done(run, _batches(names, size), stage, self._host))))

    def _record(self, names: Iterable[str]) -> None:
        keys = {name: ("calls", self._key, self._how, name) for name in names if name not in self._recorded}
        stored = {name: self._cache.get(key) for name, key in keys.items()}
        if missing := [name for name, found in stored.items() if found is None]:
            recorded = self._in_batches(
                "Recording samples",
                missing,
                _NAMES_PER_TASK,
                lambda engine, batch: engine.call("cases.recording:record", names=batch, **self._how),
            )
            for name in recorded.keys() & missing:
                stored[name] = recorded[name]
                self._cache.put(keys[name], recorded[name])
        self._recorded |= {name: parse(dict[str, _Recorded], found or {}) for name, found in stored.items()}

    def ops_named_by(self, names: Collection[str]) -> dict[str, list[str]]:
        self._record(names)
        return {name: [op for op, recorded in self._recorded[name].items() if recorded.named] for name in names}

    def all_ops(self) -> set[str]:
        self._record(self.opinfos)
        return {op for ops in self._recorded.values() for op, recorded in ops.items() if recorded.calls}

    def _gather(self, families: Collection[str], sources: Iterable[str], own_only: bool) -> dict[str, list[Any]]:
        self._record(sources := sorted(sources))
        by_op: dict[str, list[Any]] = {}
        entries = [(name, op, recorded) for name in sources for op, recorded in self._recorded[name].items()]
        for name, op, recorded in sorted(entries, key=lambda entry: -len(entry[2].calls)):
            if family(op) in families and (family(op) in self.opinfos[name] or not own_only):
                by_op.setdefault(op, []).extend(recorded.calls)
        gathered: dict[str, list[Any]] = {}
        for op, calls in by_op.items():
            gathered.setdefault(family(op), []).extend(calls if self._is_peer_profile else calls[:_MAX_CALLS_PER_OP])
        return {name: calls for name, calls in gathered.items() if calls}

    def calls(self, ops: Iterable[str], asked: Collection[str] = ()) -> dict[str, list[Any]]:
        """For each family of `ops`, the calls of its own OpInfos or, if those make none, of all OpInfos.

        The peer's profile uses the `asked` OpInfos instead, where they reach the family.
        """
        left = {family(op) for op in ops}
        found = self._gather(left, asked, own_only=False) if self._is_peer_profile else {}
        left -= found.keys()
        found |= self._gather(
            left, (name for name, own in self.opinfos.items() if left.intersection(own)), own_only=True
        )
        left -= found.keys()
        return found | self._gather(left, self.opinfos if left else (), own_only=False)

    def reach(self, ops: Collection[str], ruled: Collection[str]) -> dict[str, list[str]]:
        """The ops that each op's decomposition reaches, down to those that are `ruled`."""
        key = ("reach", self._key, self._how, digest(sorted(ops), sorted(ruled)))
        if (stored := self._cache.get(key)) is None:
            calls, scope = self.calls(ops), asdict(Scope(profile=self._how["profile"], decomposed=True))

            def trace(engine: Server, batch: list[str]) -> object:
                recorded = {op: calls.get(family(op), []) for op in batch}
                arguments: dict[str, Any] = {"recorded": recorded, "ruled": sorted(ruled), "scope": scope}
                return surviving_crashes(
                    lambda crashing: engine.call("cases.reach:reach", crashing=crashing, **arguments)
                )

            stored = self._in_batches("Tracing decompositions", sorted(ops), _OPS_PER_TASK, trace)
            self._cache.put(key, stored)
        return parse(dict[str, list[str]], stored)


@contextlib.contextmanager
def open_catalog(tree: Tree, options: Options, host: Host) -> Iterator[Catalog]:
    outside = {
        path: file for path, file in tree.files.items() if path.startswith("torch/") and not path.startswith(DTENSOR)
    }
    files = {path: content for path, content in outside.items() if content is not None}
    with contextlib.ExitStack() as stack:
        yield Catalog(stack.enter_context(lay_out(tree.build, files, deleted=outside)), options, host, stack)
