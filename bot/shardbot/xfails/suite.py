"""One test file in one tree, and the validator's replies about it."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, RootModel, ValidationError

from shardbot.errors import Cancelled
from shardbot.options import Options
from shardbot.runner.cache import Cache, digest
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import Server, TaskFailed, start_server
from shardbot.trees.changes import DTENSOR, TESTS
from shardbot.trees.overlay import Tree
from shardbot.xfails.lists import MAIN_FILE, ListedFile, Mark, full_name
from shardbot_validator.report.rules import SourceLine

LOAD_SECONDS = 180
OPINFOS_PER_TASK = 100

Mode = Literal["eager", "compiled", "backward"]
Reply = TypeVar("Reply", bound=BaseModel)


class GeneratedTest(BaseModel):
    family: str
    """Shared by the tests that one method generates, which differ only in their OpInfo."""
    mark: Mark | None = None
    name: str = ""
    variant: str = ""

    @property
    def op(self) -> str:
        """Empty for a test that takes no OpInfo."""
        return full_name(self.name, self.variant)


class Listing(BaseModel):
    tests: dict[str, GeneratedTest]
    opinfos: set[str] = set()
    ops_with_strategy: set[str] = set()

    def tests_of(self, ops: Iterable[str]) -> dict[str, GeneratedTest]:
        wanted = set(ops) - {""}
        return {name: test for name, test in self.tests.items() if test.op in wanted}


class Outcome(BaseModel):
    """What a test's body did, whatever its mark."""

    status: Literal["passed", "failed", "skipped", "unfinished"]
    error: str | None = None
    guard: str | None = None
    frame: SourceLine | None = None
    seconds: float = 0
    reached: dict[Mode, list[str]] = {}


class OpInfoCalls(BaseModel):
    calls: dict[Mode, list[str]]
    sample_count: int = 1
    sample_digest: str = ""


class Index(BaseModel):
    opinfos: dict[str, OpInfoCalls] = {}
    decompositions: dict[str, set[str]] = {}


class Suite:
    """Imports the file only when the cache lacks an answer. Only a `trusted` tree's answers are cached."""

    def __init__(self, engine: Server, file: ListedFile, options: Options, host: Host, *, trusted: bool) -> None:
        self.file, self.options, self.host = file, options, host
        self._engine, self._trusted = engine, trusted
        self._where: dict[str, Any] = {"root": str(engine.tree.root), "path": file.path}
        self._cache = Cache(host.cache)
        self._key = (file.path, engine.tree.key("torch/", TESTS))
        # The index is recorded on plain tensors, so neither DTensor nor the lists can change it.
        self.index_key = digest(file.harness, engine.tree.key("torch/", without=(DTENSOR, *file.sources)))
        self._loading = threading.Lock()
        self._loaded: Any = None
        self._listing: Listing | None = None

    @classmethod
    @contextlib.contextmanager
    def open(cls, tree: Tree, file: ListedFile, options: Options, host: Host, *, trusted: bool) -> Iterator["Suite"]:
        with start_server(tree, host) as engine:
            yield cls(engine, file, options, host, trusted=trusted)

    def label(self, test: str) -> str:
        return test if self.file.path == MAIN_FILE else f"{self.file.path}::{test}"

    def listing(self) -> Listing:
        if self._listing is None:
            self._listing = self._cached(Listing, ("listing", self._key), self._load)
        return self._listing

    def run(self, test: str, attempt: int = 0) -> Outcome:
        def run_test() -> Any:
            return self._call("running:run_test", name=test)

        try:
            return self._cached(Outcome, ("outcome", self._key, test, attempt), run_test)
        except TaskFailed as error:
            seconds = self.options.op_seconds if str(error).startswith("timed out") else 0
            return Outcome(status="unfinished", error=str(error), seconds=seconds)

    def marks_with(self, sources: Mapping[str, str], ops: Iterable[str]) -> dict[str, Mark | None]:
        """The marks on the tests of `ops`, had the lists been written as in `sources`."""
        reply = self._call("loading:marks_with", LOAD_SECONDS, sources=sources, ops=sorted(ops), **self._where)
        return _validated(RootModel[dict[str, Mark | None]], reply).root

    def index(self) -> Index:
        """What each OpInfo calls. One that crashes or hangs is left out."""
        one_test_each = {test.op: name for name, test in sorted(self.listing().tests.items()) if test.op}
        tests = [one_test_each[op] for op in sorted(one_test_each)]
        batches = [tests[start : start + OPINFOS_PER_TASK] for start in range(0, len(tests), OPINFOS_PER_TASK)]
        index = Index()
        for _, parts in each_done(self._record, batches, "Indexing OpInfo tests", self.host):
            for part in parts:
                index.opinfos |= part.opinfos
                for op, inner in part.decompositions.items():
                    index.decompositions.setdefault(op, set()).update(inner)
        return index

    def _record(self, tests: Sequence[str]) -> list[Index]:
        def record() -> Any:
            return self._call("reach:record", max(10, len(tests)), tests=tests)

        try:
            return [self._cached(Index, ("index", self.index_key, tests), record)]
        except TaskFailed:
            half = len(tests) // 2
            return self._record(tests[:half]) + self._record(tests[half:]) if half else []

    def _cached(self, model: type[Reply], key: object, compute: Callable[[], Any]) -> Reply:
        if (kept := self._cache.get(key)) is not None:
            return _validated(model, kept)
        validated = _validated(model, reply := compute())
        if self._trusted:
            self._cache.put(key, reply)
        return validated

    def _call(self, task: str, cpu_seconds: int | None = None, **arguments: Any) -> Any:
        if self.host.cancelled.is_set():
            raise Cancelled
        self._load()
        limits = {"cpu_seconds": cpu_seconds or self.options.op_seconds, "memory_mib": self.options.op_memory_mib}
        return self._engine.call(f"xfails.{task}", fork=True, **limits, **arguments)

    def _load(self) -> Any:
        with self._loading:
            if self._loaded is None:
                try:
                    self._loaded = self._engine.call(
                        "xfails.loading:load", fork=False, cpu_seconds=LOAD_SECONDS, **self._where
                    )
                except TaskFailed as error:
                    self._loaded = error
        if isinstance(self._loaded, TaskFailed):
            raise self._loaded
        return self._loaded


def _validated(model: type[Reply], reply: Any) -> Reply:
    try:
        return model.model_validate(reply)
    except ValidationError as error:
        raise TaskFailed("the validator's reply was malformed") from error
