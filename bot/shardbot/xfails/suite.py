"""One test file in one tree, and the validator's replies about it."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, TypeVar

from shardbot.digests import digest
from shardbot.errors import Cancelled
from shardbot.options import Options
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import Server, ServerEnded, TaskFailed, parse, reply_type, start_server
from shardbot.trees.changes import TESTS
from shardbot.trees.overlay import Tree
from shardbot.xfails.lists import MAIN_FILE, ListedFile, code_digest
from shardbot_validator.protocol.checked_code import DISTRIBUTED_CODE
from shardbot_validator.protocol.tasks import Task
from shardbot_validator.protocol.xfails import Index, Listing, LoadTests, Mark, ReadMarks, RecordIndex, Result, RunTest

LOAD_SECONDS = 180
OPINFOS_PER_TASK = 50
INDEX_SECONDS_PER_TASK = 120
MOST_UNRECORDED_PER_TASK = 5
"""When more OpInfos than this cannot be recorded, the fault is not theirs."""

Reply = TypeVar("Reply")


class Suite:
    """Imports the file only when the cache lacks an answer. Only a `trusted` tree's answers are cached."""

    def __init__(self, server: Server, file: ListedFile, options: Options, host: Host, *, trusted: bool) -> None:
        self.file, self.options, self.host = file, options, host
        self._server, self._trusted = server, trusted
        self._cache = Cache(host.cache, LoadTests, RecordIndex, RunTest)
        self._key = (file.path, server.tree.key("torch/", TESTS))
        self._load_task = LoadTests(root=str(server.tree.root), path=file.path)
        self._loading = threading.Lock()
        self._loaded: Listing | TaskFailed | None = None
        self._listing: Listing | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, tree: Tree, file: ListedFile, options: Options, host: Host, *, trusted: bool) -> Iterator["Suite"]:
        with start_server(tree, host) as server:
            yield cls(server, file, options, host, trusted=trusted)

    def label(self, test: str) -> str:
        return test if self.file.path == MAIN_FILE else f"{self.file.path}::{test}"

    @functools.cached_property
    def index_key(self) -> str:
        return index_key(self._server.tree, self.file)

    def listing(self) -> Listing:
        """Raises TaskFailed unless the file, or its own failure to import, could be listed."""
        if self._listing is None:
            kept = self._cache.get(("listing", self._key))
            self._listing = self._load() if kept is None else parse(Listing, kept)
            if kept is None and self._trusted and not self._listing.import_error:
                self._cache.put(("listing", self._key), asdict(self._listing))
        return self._listing

    def usable_listing(self) -> Listing:
        """Raises TaskFailed unless the file imports, and its marks can be seen on its tests."""
        listing = self.listing()
        if listing.import_error or not listing.tests:
            raise TaskFailed(listing.import_error or "it defines no tests")
        listed = {entry.op for found in self.file.lists for entry in found.entries} & set(listing.opinfos)
        if self.file.path == MAIN_FILE and listed and not any(test.mark for test in listing.tests_of(listed).values()):
            raise TaskFailed("shardbot needs updating: it cannot see the entries' marks on the generated tests")
        return listing

    def run(self, test: str, attempt: int = 0, *, traced: bool = False) -> Result:
        key = ("result", self._key, test, attempt, traced)
        try:
            return self._cached(RunTest(name=test, traced=traced), key, self.options.op_seconds)
        except TaskFailed as error:
            seconds = self.options.op_seconds if error.kind in ("out of CPU", "stalled") else 0
            return Result(status="unfinished", error=str(error), seconds=seconds)

    def marks_with(self, sources: Mapping[str, str], ops: Iterable[str]) -> dict[str, Mark | None]:
        """The marks on the tests of `ops`, had the lists been written as in `sources`."""
        task = ReadMarks(root=self._load_task.root, path=self.file.path, sources=dict(sources), ops=sorted(ops))
        return self._run(task, LOAD_SECONDS)

    def index(self) -> Index:
        """What each OpInfo calls. One that crashes or hangs is left out."""
        one_test_each = {test.op: name for name, test in sorted(self.listing().tests.items()) if test.op}
        tests = [one_test_each[op] for op in sorted(one_test_each)]
        batches = [tests[start : start + OPINFOS_PER_TASK] for start in range(0, len(tests), OPINFOS_PER_TASK)]
        opinfos, decompositions = {}, defaultdict[str, set[str]](set)
        for _, parts in each_done(self._record, batches, "Indexing OpInfo tests", self.host):
            for part in parts:
                opinfos.update(part.opinfos)
                for op, inner in part.decompositions.items():
                    decompositions[op].update(inner)
        return Index(opinfos=opinfos, decompositions={op: sorted(inner) for op, inner in decompositions.items()})

    def _record(self, batch: list[str]) -> list[Index]:
        parts, unrecorded, pending = [], 0, [batch]
        while pending:
            tests = pending.pop()
            try:
                parts.append(self._cached(RecordIndex(tests), ("index", self.index_key, tests), INDEX_SECONDS_PER_TASK))
            except TaskFailed as error:
                half = len(tests) // 2
                pending += [tests[:half], tests[half:]] if half else []
                unrecorded += not half
                if isinstance(error, ServerEnded) or unrecorded > MOST_UNRECORDED_PER_TASK:
                    raise
        return parts

    def _cached(self, task: Task[Reply], key: object, cpu_seconds: int) -> Reply:
        if (kept := self._cache.get(key)) is not None:
            return parse(reply_type(task), kept)
        reply: Any = self._run(task, cpu_seconds)
        if self._trusted:
            self._cache.put(key, asdict(reply))
        return reply  # type: ignore[no-any-return]

    def _run(self, task: Task[Reply], cpu_seconds: int) -> Reply:
        if self.host.cancelled.is_set():
            raise Cancelled
        if error := self._load().import_error:
            raise TaskFailed(error)
        return self._server.run(task, cpu_seconds=cpu_seconds, memory_mib=self.options.op_memory_mib)

    def _load(self) -> Listing:
        with self._loading:
            if self._loaded is None:
                try:
                    self._loaded = self._server.run(self._load_task, cpu_seconds=LOAD_SECONDS)
                except TaskFailed as error:
                    self._loaded = error
        if isinstance(self._loaded, TaskFailed):
            raise self._loaded
        return self._loaded


def index_key(tree: Tree, file: ListedFile) -> str:
    """The index is recorded on plain tensors, so DTensor, the lists and comments cannot change it."""
    edited = {
        path: code
        for path, content in tree.files.items()
        if path.startswith("torch/") or path in file.imported
        if not path.startswith(DISTRIBUTED_CODE) and path not in file.sources
        if (code := code_digest(content)) != code_digest(tree.build.read(path))
    }
    return digest(tree.build.key, file.harness, edited)
