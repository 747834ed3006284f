"""The validator on one tree: its server, a second one for the GPU, and the limits that each task runs under."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

from shardbot.errors import UsageError
from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.runner.library import importing
from shardbot.runner.server import Server, ServerEnded, TaskFailed, start_server
from shardbot.runner.shared_import import SharedImport
from shardbot.trees.overlay import Tree
from shardbot_validator.protocol.results import Registry
from shardbot_validator.protocol.scope import Device
from shardbot_validator.protocol.tasks import DescribeRegistry, ImportTree, LoadHarness, MayHaveGpu, NameGpu, Task

T = TypeVar("T")
_IMPORT_SECONDS = 120
_JOBS_ON_A_GPU = 2  # Each opens a CUDA context of its own, and up to 13 threads.
NEEDS_UPDATING = "shardbot needs updating"


class DoesNotImport(TaskFailed):
    undecided_kind = "does not import"


class NeedsUpdating(TaskFailed):
    """The tree imports, and shardbot's harness does not fit it."""

    undecided_kind = "needs updating"


class Slots:
    """Bounds the tasks that run at once, over all the trees of a review."""

    def __init__(self, jobs: int) -> None:
        self.any = threading.Semaphore(jobs)
        self.gpu = threading.Semaphore(min(jobs, _JOBS_ON_A_GPU))


class Validator:
    """Imports its tree in the background, once it is started or used. Its methods raise TaskFailed if that fails."""

    def __init__(self, name: str, tree: Tree, options: Options, host: Host, slots: Slots, torch: SharedImport) -> None:
        self.name, self.tree = name, tree
        self.speed_ups = True
        self.can_decide = True
        """Whether it can be asked for decisions. Without them, every case is run."""
        self.has_passed_its_self_test = False
        self._library = importing(options.load) if options.load else None
        self._options, self._host, self._slots, self._torch = options, host, slots, torch
        self.stack = contextlib.ExitStack()
        self._starting = threading.Lock()
        self._servers: dict[Device, Future[Server]] = {}
        self._registry: Future[Registry] | None = None

    def _load(self, server: Server) -> Server:
        try:
            server.run(ImportTree(self._torch.marked), cpu_seconds=_IMPORT_SECONDS)
        except ServerEnded as failure:
            raise ServerEnded(f"while {self.name} was imported, {failure}") from failure
        except TaskFailed as failure:
            raise DoesNotImport(f"{self.name} does not import: {failure}") from failure
        try:
            server.run(LoadHarness(), cpu_seconds=_IMPORT_SECONDS)
        except ServerEnded:
            raise
        except TaskFailed as failure:
            raise NeedsUpdating(f"{NEEDS_UPDATING}: on {self.name}, {failure}") from failure
        try:
            if self._library:
                server.run(self._library, cpu_seconds=_IMPORT_SECONDS)
        except TaskFailed as failure:
            raise DoesNotImport(f"{self._options.load} does not import on {self.name}: {failure}") from failure
        return server

    def start(self, device: Device = "cpu") -> Future[Server]:
        with self._starting:
            if device not in self._servers:
                with_gpu = device == "cuda"
                starting = start_server(self.tree, self._host, gpu=True) if with_gpu else self._torch.start(self.tree)
                server = self.stack.enter_context(starting)
                loader = ThreadPoolExecutor(1)
                self._servers[device] = loader.submit(self._load, server)
                self._registry = self._registry or loader.submit(self._describe)
                loader.shutdown(wait=False)
        return self._servers[device]

    def run(self, task: Task[T], device: Device = "cpu") -> T:
        server = self.start(device).result()
        with self._slots.gpu if device == "cuda" else contextlib.nullcontext(), self._slots.any:
            return server.run(task, cpu_seconds=self._options.op_seconds, memory_mib=self._options.op_memory_mib)

    @property
    def registry(self) -> Registry:
        if self._registry is None:
            self.start()
        assert self._registry
        return self._registry.result()

    @property
    def is_started(self) -> bool:
        return bool(self._servers)

    def recall(self, registry: Registry) -> None:
        """From an earlier review of the same files."""
        self._registry = Future()
        self._registry.set_result(registry)

    def _describe(self) -> Registry:
        self.start().result()
        try:
            return self.run(DescribeRegistry())
        except ServerEnded:
            raise
        except TaskFailed as failure:
            raise NeedsUpdating(f"{NEEDS_UPDATING}: on {self.name}, {failure}") from failure

    @cached_property
    def gpu(self) -> str | None:
        """Its name, or None to run on the CPU alone."""
        device = self._options.device
        name = self.run(NameGpu(), "cuda") if device != "cpu" and self.run(MayHaveGpu()) else None
        if device == "cuda" and not name:
            raise UsageError(f"the device is cuda, but torch {self.tree.build.version} sees no GPU")
        return name


@contextlib.contextmanager
def open_validator(
    name: str, tree: Tree, options: Options, host: Host, slots: Slots, torch: SharedImport
) -> Iterator[Validator]:
    """`name` is what sentences call the tree: "the head"."""
    validator = Validator(name, tree, options, host, slots, torch)
    with validator.stack:
        yield validator
