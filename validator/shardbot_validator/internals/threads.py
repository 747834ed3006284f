"""Simulated ranks with working collectives: one thread per rank, only one of them running at a time.

Each thread has its own process group, mesh and sharding caches, so DTensor behaves as it does in separate
processes. A rank runs until it must wait for another, which makes runs repeatable and a hang detectable at once.
"""

import contextlib
import functools
import itertools
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardbot_validator.internals import private
from shardbot_validator.internals.ops import tree_leaves
from shardbot_validator.protocol.report.findings import Collective

threaded = private("torch.testing._internal.distributed.multi_threaded_pg")
_current = threading.local()
_KINDS = {"AllGather": "all-gather", "AllReduce": "all-reduce", "AllToAll": "all-to-all", "AllToAllBase": "all-to-all"}


class Stopped(Exception):
    """Ends a rank that waits for a peer which will never come, or whose communication is not wanted."""


class CollectiveFailed(RuntimeError):
    """The ranks gave a collective tensors that do not fit together. That is DTensor's doing, not ours."""


@contextlib.contextmanager
def _as_a_collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveFailed(str(error)) from None


@dataclass
class _Meeting:
    kind: type
    data: dict[int, Any] = field(default_factory=dict)
    done: bool = False


class _Rank:
    def __init__(self, world: "World", number: int) -> None:
        self.world = world
        self.number = number
        self.questions = 0
        self.result: Any = None
        self.job: Callable[[], Any] | None = None
        self.can_continue: Callable[[], bool] = lambda: True
        self.turn = threading.Lock()
        self.turn.acquire()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        _current.rank = self
        while self.turn.acquire() and self.job:
            try:
                self.result = self.job()
            except BaseException as error:
                self.result = error
            self.job = None
            self.world.turn.release()

    def wait_until(self, ready: Callable[[], bool]) -> None:
        if not ready():
            self.can_continue = ready
            self.world.turn.release()
            self.turn.acquire()
            self.can_continue = lambda: True
        if not ready():
            self.world.stranded.add(self.number)
            raise Stopped


class World:
    """The ranks of one process group."""

    def __init__(self, size: int, reductions: Mapping[str, Callable[[list[Any]], Any]]) -> None:
        _install()
        by_op = {getattr(dist.ReduceOp, name.upper()): reduce for name, reduce in reductions.items()}
        private(f"{threaded.__name__}:_reduce_ops").update(by_op)
        self.turn = threading.Lock()
        self.turn.acquire()
        self._ranks = [_Rank(self, number) for number in range(size)]
        store = dist.HashStore()

        def join(rank: int) -> None:
            dist.init_process_group("threaded", rank=rank, world_size=size, store=store)
            # The state-dict helpers ask for it. Any earlier, torch would look for that device's backend.
            dist.group.WORLD._device_types = (torch.device("cpu"),)

        for failure in self.run(join):
            if failure:
                raise failure

    def run(self, job: Callable[[int], Any], *, collectives: bool = True) -> list[Any]:
        """Each rank's result of `job(rank)`, or its exception. Without `collectives`, the first ends the run."""
        self.allows_collectives = collectives
        self.communicated = False
        self.collectives: list[Collective] = []
        """The first rank's."""
        self.stranded: set[int] = set()
        self.meetings: dict[str, _Meeting] = {}
        self.mail: dict[tuple[str, int, int], deque[Any]] = defaultdict(deque)
        for rank in self._ranks:
            rank.result = Stopped()
            rank.job = functools.partial(job, rank.number)
        while (busy := [rank for rank in self._ranks if rank.job]) and (collectives or not self.communicated):
            next((rank for rank in busy if rank.can_continue()), busy[0]).turn.release()
            self.turn.acquire()
        return [rank.result for rank in self._ranks]


def times_asked_who_i_am() -> int:
    """If this has not changed over a computation, every rank would have computed the same."""
    return int(_current.rank.questions)


def _noting_the_question(ask: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        # Pricing a redistribution plans it for this rank, but the price is the same for all.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        is_pricing = any(frame.f_code.co_name == "redistribute_cost" for frame in itertools.islice(frames, 10))
        if not is_pricing and hasattr(_current, "rank"):
            _current.rank.questions += 1
        return ask(*args, **kwargs)

    return noted


def _communicating_rank(kind: str, tensors: Any) -> Any:
    rank = _current.rank
    rank.world.communicated = True
    if not rank.world.allows_collectives:
        raise Stopped
    if rank.number == 0 and kind:
        elements = sum(tensor.numel() for tensor in tree_leaves(tensors) if tensor is not None)
        rank.world.collectives.append(Collective(kind=kind, elements=elements))
    return rank


class _Collective:
    """Stands in for the threaded group's rendezvous, which would block forever on a missing rank."""

    def __init__(self, operation: Any, group: Any) -> None:
        self._operation = operation
        self._group = group

    def join(self, member: int, data: Any) -> Any:
        operation = type(self._operation).__name__
        given = data[1] if isinstance(data, tuple) else data  # A pair holds the outputs, then the inputs.
        rank = _communicating_rank(self._group.doing or _KINDS.get(operation, operation.lower()), given)
        name, size = self._group.key, self._group.size()
        meeting = rank.world.meetings.setdefault(name, _Meeting(type(self._operation)))
        if meeting.kind is type(self._operation):
            meeting.data[member] = data
        if len(meeting.data) == size:
            del rank.world.meetings[name]
            with _as_a_collective():
                self._operation.work([meeting.data[index] for index in range(size)])
            meeting.done = True
        rank.wait_until(lambda: meeting.done)
        return threaded.ret_work(data)


class _Receipt(dist.Work):  # type: ignore[misc]
    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: Any = None) -> bool:
        self._finish()
        return True


class _Group(threaded.ProcessLocalGroup):  # type: ignore[misc,name-defined]
    """torch's threaded group, with what it lacks: point-to-point, and reduce-scatter for every reduction."""

    doing = ""
    _device_types: tuple[Any, ...] = ()

    @functools.cached_property
    def key(self) -> str:
        return str(dist.get_process_group_ranks(self))

    def rank(self) -> int:
        _current.rank.questions += 1
        return int(self._rank)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        options = dist.AllreduceOptions()
        if opts is not None:
            options.reduceOp = opts.reduceOp
        pieces = [piece.clone() for piece in inputs[0]]
        self.doing = "reduce-scatter"
        try:
            self.allreduce(pieces, options)
        finally:
            self.doing = ""
        with _as_a_collective():
            outputs[0].copy_(pieces[self._rank])
        return threaded.ret_work(outputs)

    def send(self, tensors: Any, destination: int, tag: int) -> Any:
        _communicating_rank("send", tensors).world.mail[self.key, self._rank, destination].append(tensors[0].clone())
        return _Receipt(lambda: None)

    def recv(self, tensors: Any, source: int, tag: int) -> Any:
        rank = _communicating_rank("", tensors)
        mailbox = rank.world.mail[self.key, source, self._rank]

        def finish() -> None:
            rank.wait_until(lambda: bool(mailbox))
            with _as_a_collective():
                tensors[0].copy_(mailbox.popleft())

        return _Receipt(finish)


@functools.cache
def _install() -> None:
    """Under the name "threaded", each rank's meshes differ, so process-wide caches keep the ranks' plans apart."""
    private("torch._C._distributed_c10d:_set_thread_isolation_mode")(True)
    private(f"{threaded.__name__}:_install_threaded_pg")()
    threaded.ProcessLocalGroup._start_coll = _Collective
    threaded.ProcessLocalGroup._end_coll = lambda *args, **kwargs: None
    threaded._store_based_barrier = lambda *args, **kwargs: None
    threaded.ProcessLocalGroup = _Group
    for name in ("get_coordinate", "_sym_get_coordinate"):
        setattr(DeviceMesh, name, _noting_the_question(private(f"{DeviceMesh.__module__}:DeviceMesh.{name}")))
