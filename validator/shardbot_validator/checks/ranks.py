"""Simulated ranks with working collectives: one thread per rank, only one of them running at a time.

Each thread has its own process group, mesh and sharding caches, so DTensor behaves as it does in separate
processes. A rank runs until it must wait for another, which makes runs repeatable and a hang detectable at once.
"""

import functools
import itertools
import math
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed import multi_threaded_pg as threaded

_BACKEND = "shardbot"
_current = threading.local()


class Stopped(Exception):
    """Ends a rank that waits for a peer which will never come, or whose communication is not wanted."""


@dataclass
class _Meeting:
    kind: type
    data: dict[int, Any] = field(default_factory=dict)
    done: bool = False


class _Rank:
    def __init__(self, world: "World", number: int) -> None:
        self.world = world
        self.number = number
        self.mesh: Any = None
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
    """The ranks of one mesh."""

    def __init__(self, shape: tuple[int, ...], device: str) -> None:
        _install()
        self.turn = threading.Lock()
        self.turn.acquire()
        self._ranks = [_Rank(self, number) for number in range(math.prod(shape))]
        store = dist.HashStore()

        def join(rank: int, _: Any) -> None:
            dist.init_process_group(_BACKEND, rank=rank, world_size=len(self._ranks), store=store)
            if device == "cuda":
                torch.cuda.set_device(0)  # Or the mesh would look for one GPU per rank.
            mesh = self._ranks[rank].mesh = init_device_mesh(device, shape)
            # Meshes must differ between ranks, or process-wide caches would hand one rank's plans to another.
            mesh._thread_id, mesh._hash = threading.get_ident(), None
            for name in ("get_coordinate", "_sym_get_coordinate"):
                setattr(mesh, name, _noting_the_question(getattr(mesh, name)))

        for failure in filter(None, self.run(join)):
            raise failure

    def run(self, job: Callable[[int, Any], Any], *, collectives: bool = True) -> list[Any]:
        """Each rank's result of `job(rank, mesh)`, or its exception. Without `collectives`, the first ends the run."""
        self.collectives = collectives
        self.communicated = False
        self.stranded: set[int] = set()
        self.meetings: dict[str, _Meeting] = {}
        self.mail: dict[tuple[str, int, int], deque[Any]] = defaultdict(deque)
        for rank in self._ranks:
            rank.result = Stopped()
            rank.job = functools.partial(job, rank.number, rank.mesh)
        while (busy := [rank for rank in self._ranks if rank.job]) and (collectives or not self.communicated):
            next((rank for rank in busy if rank.can_continue()), busy[0]).turn.release()
            self.turn.acquire()
        return [rank.result for rank in self._ranks]


def times_asked_who_i_am() -> int:
    """If this has not changed over a computation, every rank would have computed the same."""
    return int(_current.rank.questions)


def _noting_the_question(ask: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*arguments: Any) -> Any:
        # Pricing a redistribution plans it for this rank, but the price is the same for all.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        if not any(frame.f_code.co_name == "redistribute_cost" for frame in itertools.islice(frames, 10)):
            _current.rank.questions += 1
        return ask(*arguments)

    return noted


def _communicating_rank() -> Any:
    rank = _current.rank
    rank.world.communicated = True
    if not rank.world.collectives:
        raise Stopped
    return rank


class _Collective:
    """Stands in for the threaded group's rendezvous, which would block forever on a missing rank."""

    def __init__(self, operation: Any, group: Any) -> None:
        self._operation = operation
        self._group = group

    def join(self, member: int, data: Any) -> Any:
        rank, name, size = _communicating_rank(), self._group.key, self._group.size()
        meeting = rank.world.meetings.setdefault(name, _Meeting(type(self._operation)))
        if meeting.kind is type(self._operation):
            meeting.data[member] = data
        if len(meeting.data) == size:
            del rank.world.meetings[name]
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


class _Group(threaded.ProcessLocalGroup):  # type: ignore[misc]
    """torch's threaded group, with what it lacks: point-to-point, and reduce-scatter for every reduction."""

    @property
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
        self.allreduce(pieces, options)
        outputs[0].copy_(pieces[self._rank])
        return threaded.ret_work(outputs)

    def send(self, tensors: Any, destination: int, tag: int) -> Any:
        _communicating_rank().world.mail[self.key, self._rank, destination].append(tensors[0].clone())
        return _Receipt(lambda: None)

    def recv(self, tensors: Any, source: int, tag: int) -> Any:
        rank = _communicating_rank()
        mailbox = rank.world.mail[self.key, source, self._rank]

        def finish() -> None:
            rank.wait_until(lambda: bool(mailbox))
            tensors[0].copy_(mailbox.popleft())

        return _Receipt(finish)


def _install() -> None:
    if isinstance(dist.distributed_c10d._world, threaded.ThreadLocalWorld):
        return
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threaded._install_threaded_pg()
    threaded.ProcessLocalGroup._start_coll = _Collective
    threaded.ProcessLocalGroup._end_coll = lambda collective, group: None
    dist.Backend.register_backend(_BACKEND, lambda _, rank, size, __: _Group(rank, size), devices=["cpu", "cuda"])
