"""What a build's plain ops say, recorded on demand and cached: OpInfo's calls, and the steps of decompositions.

It runs in a tree without the commit's checked code, so one recording serves every commit on a build.
"""

import contextlib
import logging
import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from shardbot.options import Options
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import Server, ServerEnded, TaskFailed, parse
from shardbot.runner.shared_import import SharedImport
from shardbot.trees.overlay import EDITED_IN_PLACE, Tree, lay_out
from shardbot_validator.protocol.names import family
from shardbot_validator.protocol.results import Json, RecordedCalls
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.protocol.tasks import LoadOpInfos, LoadPlanner, Record, TraceDecompositions

log = logging.getLogger(__name__)

T = TypeVar("T")
_NAMES_PER_TASK = 64
_OPS_PER_TASK = 40
_MAX_CALLS_PER_OP = 60
_MOST_OTHER_SOURCES = 12


class Samples:
    """Not thread-safe, but for `server`. Its methods raise TaskFailed if OpInfo does not import."""

    def __init__(
        self, tree: Tree, options: Options, host: Host, torch: SharedImport, stack: contextlib.ExitStack
    ) -> None:
        self._tree, self._host, self._torch, self._stack = tree, host, torch, stack
        self._cache = Cache(host.cache, LoadOpInfos, Record)
        asked = options.scope
        self._are_varied = asked.profile.varies_samples
        self._scope = Scope() if self._are_varied else replace(asked, world_size=None, seed=0)
        self._allow_composite = options.allow_composite and not self._are_varied
        self.notes: list[str] = []
        self.failures: dict[str, str] = {}
        """Why each OpInfo that could not be recorded was not."""
        self._server: Server | None = None
        self._starting = threading.Lock()
        self._has_opinfos = False
        self._recorded: dict[Scope, dict[str, dict[str, RecordedCalls]]] = {}

    def server(self) -> Server:
        with self._starting:
            if self._server is None:
                self._server = self._stack.enter_context(self._torch.start(self._tree))
                self._server.run(LoadPlanner())
        return self._server

    def _load_opinfos(self) -> dict[str, list[str]]:
        families = self.server().run(LoadOpInfos())
        self._has_opinfos = True
        return families

    @property
    def _plain_torch(self) -> object:
        return self._tree.key("torch/", without=EDITED_IN_PLACE)

    def _read_opinfos(self) -> dict[str, list[str]]:
        if (stored := self._cache.get(key := ("opinfos", self._plain_torch))) is None:
            self._cache.put(key, stored := self._load_opinfos())
        return parse(dict[str, list[str]], stored)

    @cached_property
    def opinfos(self) -> dict[str, list[str]]:
        """Each OpInfo name, with the families of ops that it is written for."""
        try:
            return self._read_opinfos()
        except TaskFailed as failure:
            if not self._tree.files:
                raise TaskFailed(f"OpInfo's samples could not be loaded: {failure}") from failure
            self.notes.append(f"A commit's OpInfo does not import ({failure}), so the build's samples were used.")
            self._tree, self._server = self._stack.enter_context(lay_out(self._tree.build, {})), None
            return self._read_opinfos()

    @cached_property
    def key(self) -> object:
        _ = self.opinfos  # Settles which tree the samples come from.
        return self._plain_torch, self._scope, self._allow_composite

    def in_batches(
        self, stage: str, names: list[str], size: int, task: Callable[[list[str]], Mapping[str, T]]
    ) -> dict[str, T | TaskFailed]:
        """One result per name. A batch that fails is tried name by name."""

        def run(batch: tuple[str, ...]) -> dict[str, T | TaskFailed]:
            try:
                return dict(task(list(batch)))
            except ServerEnded:
                raise
            except TaskFailed as failure:
                log.info("%s failed for %s: %r", stage, batch, str(failure))
                return dict(ChainMap(*(run((name,)) for name in batch))) if len(batch) > 1 else {batch[0]: failure}

        batches = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
        return dict(ChainMap(*(done for _, done in each_done(run, batches, stage, self._host))))

    def _record(self, names: Iterable[str], *, at_a_glance: bool = False) -> dict[str, dict[str, RecordedCalls]]:
        scope = replace(self._scope, at_a_glance=at_a_glance and self._are_varied)
        known = self._recorded.setdefault(scope, {})
        keys = {name: ("calls", self.key, scope, name) for name in names}
        stored = {name: self._cache.get(key) for name, key in keys.items() if name not in known}
        known |= {name: parse(dict[str, RecordedCalls], got) for name, got in stored.items() if got is not None}
        missing = [name for name in keys if name not in known]
        if missing and not self._has_opinfos:
            self._load_opinfos()

        def record(batch: list[str]) -> dict[str, dict[str, RecordedCalls]]:
            return self.server().run(Record(batch, scope, self._allow_composite))

        fresh = self.in_batches("Recording samples", missing, _NAMES_PER_TASK, record) if missing else {}
        for name, recorded in fresh.items():
            if isinstance(recorded, TaskFailed):
                known[name], self.failures[name] = {}, str(recorded)
                self.notes.append(f"The samples of {name} could not be recorded: {recorded}")
            else:
                known[name] = recorded
                self._cache.put(keys[name], recorded)
        return {name: known[name] for name in keys}

    def ops_named_by(self, names: Collection[str]) -> dict[str, list[str]]:
        return {name: [op for op, own in ops.items() if own.named] for name, ops in self._record(names).items()}

    @cached_property
    def sampled(self) -> dict[str, list[str]]:
        """Each op that some OpInfo is seen to call at a glance, with those OpInfos. The ones about it come first."""
        if (stored := self._cache.get(key := ("sampled", self.key))) is None:
            recorded = self._record(self.opinfos, at_a_glance=True)
            stored = {}
            for name, ops in sorted(recorded.items(), key=lambda item: (len(item[1]), item[0])):
                for op in (op for op, own in ops.items() if own.calls):
                    stored.setdefault(op, []).append(name)
            if not self.failures:
                self._cache.put(key, stored)
        return parse(dict[str, list[str]], stored)

    def _gather(self, sources: Mapping[str, Iterable[str]], *, at_a_glance: bool) -> dict[str, list[Json]]:
        """Each family's calls, from the OpInfos that are listed for it."""
        recorded = self._record(sorted({name for own in sources.values() for name in own}), at_a_glance=at_a_glance)
        gathered: dict[str, list[Json]] = {}
        for wanted, names in sources.items():
            by_op: dict[str, list[Json]] = {}
            entries = [
                entry for name in sorted(names) for entry in recorded[name].items() if family(entry[0]) == wanted
            ]
            for op, own in sorted(entries, key=lambda entry: -len(entry[1].calls)):
                by_op.setdefault(op, []).extend(own.calls)
            most = _MAX_CALLS_PER_OP if self._are_varied else None
            gathered[wanted] = [call for calls in by_op.values() for call in calls[:most]]
        return {name: calls for name, calls in gathered.items() if calls}

    def calls(self, ops: Iterable[str], asked: Collection[str] = (), *, at_a_glance: bool) -> dict[str, list[Json]]:
        """For each family of `ops`, the calls of its own OpInfos or, if those make none, of some others.

        Samples that are not varied come from the `asked` OpInfos instead, where they reach the family.
        """
        left = {family(op) for op in ops}
        found = {} if self._are_varied else self._gather(dict.fromkeys(left, asked), at_a_glance=at_a_glance)
        own = {
            wanted: [name for name, about in self.opinfos.items() if wanted in about] for wanted in left - found.keys()
        }
        found |= self._gather(own, at_a_glance=at_a_glance)
        others: dict[str, set[str]] = {wanted: set() for wanted in left - found.keys()}
        for op, names in self.sampled.items() if others else ():
            others.get(family(op), set()).update(names[:_MOST_OTHER_SOURCES])
        return found | self._gather(others, at_a_glance=at_a_glance)

    def decompositions(self, ops: Collection[str]) -> dict[str, dict[str, list[str]]]:
        """For each op that could be traced, what each step of its decomposition calls."""
        cache, key = Cache(self._host.cache, Record, TraceDecompositions), ("decompositions", self.key)
        known = parse(dict[str, dict[str, list[str]] | None], cache.get(key) or {})
        if missing := sorted(set(ops) - known.keys()):
            calls = self.calls(missing, at_a_glance=True)

            def trace(batch: list[str]) -> dict[str, dict[str, list[str]]]:
                return self.server().run(TraceDecompositions({op: calls.get(family(op), []) for op in batch}))

            traced = self.in_batches("Tracing decompositions", missing, _OPS_PER_TASK, trace)
            known |= {op: None if isinstance(steps, TaskFailed) else steps for op, steps in traced.items()}
            cache.put(key, known)
        return {op: steps for op in ops if (steps := known.get(op)) is not None}


@contextlib.contextmanager
def open_samples(tree: Tree, options: Options, host: Host, torch: SharedImport) -> Iterator[Samples]:
    outside = {
        path: file
        for path, file in tree.files.items()
        if path.startswith("torch/") and not path.startswith(EDITED_IN_PLACE)
    }
    files = {path: content for path, content in outside.items() if content is not None}
    with contextlib.ExitStack() as stack:
        yield Samples(stack.enter_context(lay_out(tree.build, files, deleted=outside)), options, host, torch, stack)
