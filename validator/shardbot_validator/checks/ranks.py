"""Runs a case on all its ranks: as threads, or as processes for the subjects that threads would distort."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch

from shardbot_validator.cases import planning
from shardbot_validator.cases.gpu import kernels_on
from shardbot_validator.cases.pieces import REDUCTIONS
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.stand_ins import standing_in
from shardbot_validator.checks.processes import RankProcesses, Silent
from shardbot_validator.checks.rank import Failure, Held, RankRun, make_setting
from shardbot_validator.internals import dtensor, sharing
from shardbot_validator.internals.threads import World
from shardbot_validator.protocol.placement import Mesh
from shardbot_validator.protocol.report.findings import Collective
from shardbot_validator.protocol.results import Cases
from shardbot_validator.protocol.scope import Device
from shardbot_validator.protocol.subjects import OPERATIONS
from shardbot_validator.server import marks

T = TypeVar("T")
Around = Callable[[], contextlib.AbstractContextManager[Any]]


@dataclass(frozen=True)
class Ran:
    labels: list[str]
    held: list[list[Held]] = field(default_factory=list)
    """For each rank of the world, each output. Empty if it failed, or was ended at its first collective."""
    failure: Failure | None = None
    communicated: bool = False
    collectives: list[Collective] = field(default_factory=list)
    executed: set[str] = field(default_factory=set)


class Ranks(Protocol):
    device: Device
    """Where kernels run. Meshes are always on the CPU."""

    def run(self, case: Case) -> Ran: ...


def _failure(failures: list[Failure], world_size: int) -> Failure:
    """`failures` leaves out the ranks that only waited for one that failed."""
    first = next((failure for failure in failures if failure.kind == "ours"), failures[0] if failures else None)
    if first and (first.kind == "ours" or len(failures) == world_size):
        return first
    return Failure.on_some_ranks(first)


@functools.cache
def _world(size: int) -> World:
    return World(size, REDUCTIONS)


@functools.cache
def _settings(mesh: Mesh) -> list[dict[str, Any]]:
    return _raising(_world(mesh.world_size).run(functools.partial(make_setting, mesh)))


def _raising(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def on_simulated_ranks(mesh: Mesh, job: Callable[[int, dict[str, Any]], T]) -> list[T]:
    """Each rank's result of `job(rank, setting)`."""
    settings = _settings(mesh)
    return _raising(_world(mesh.world_size).run(lambda rank: job(rank, settings[rank])))


class Threads:
    def __init__(self, device: Device, *, collectives: bool = True) -> None:
        self.device, self._collectives = device, collectives

    def run(self, case: Case, around: Around = contextlib.nullcontext) -> Ran:
        world, settings = _world(case.mesh.world_size), _settings(case.mesh)
        # Some of DTensor's caches change its decisions, and a case must not depend on those that ran before it.
        dtensor.clear_caches()

        def on_rank(rank: int) -> RankRun:
            dtensor.clear_sharding_cache()
            with kernels_on(self.device), around():
                return RankRun(case, settings[rank])

        runs = world.run(on_rank, collectives=self._collectives)
        if world.communicated and not self._collectives:
            return Ran(_raising(runs[:1])[0].labels, communicated=True, executed=marks.take())
        ran = functools.partial(
            Ran, _raising(runs)[0].labels, communicated=world.communicated, collectives=world.collectives
        )
        if any(isinstance(run.held, Failure) for run in runs):
            failed = [
                run.held for at, run in enumerate(runs) if isinstance(run.held, Failure) and at not in world.stranded
            ]
            return ran(failure=_failure(failed, len(runs)), executed=marks.take())
        if any(run.needs_gathering for run in runs):
            _raising(world.run(lambda rank: runs[rank].gather()))
        return ran([run.held for run in runs], executed=marks.take())


@functools.cache
def _own_setting(mesh: Mesh) -> dict[str, Any]:
    return make_setting(mesh, torch.distributed.get_rank())


def calls_compile(source: str) -> bool:
    return "torch.compile" in source


def forget_earlier_calls(source: str) -> None:
    dtensor.clear_caches()
    if calls_compile(source):
        torch.compiler.reset()


@functools.cache
def prepare_to_compile() -> None:
    """Once, before the ranks are forked: the first compilation of a process imports for seconds."""
    marks.mark_through(dtensor.constant_under_dynamo)
    torch.compile(lambda x: x.sin(), backend="aot_eager", dynamic=True)(torch.ones(2, requires_grad=True))


def _in_a_process(stored: Cases) -> tuple[list[str], list[Held] | Failure, set[str]]:
    [case] = planning.load(stored)
    setting = _own_setting(case.mesh)
    forget_earlier_calls("".join(case.program.body))
    with dtensor.restoring_tables():
        run = RankRun(case, setting)
    if run.needs_gathering:
        run.gather()
    return run.labels, run.held, marks.take()


class Processes:
    """They keep no account of collectives."""

    def __init__(self, device: Device, stack: contextlib.ExitStack) -> None:
        self.device = device

        def start(size: int) -> RankProcesses:
            return stack.enter_context(
                RankProcesses(size, _in_a_process, lambda a: bool(a) and isinstance(a[1], Failure))
            )

        self._group = functools.cache(start)

    def run(self, case: Case) -> Ran:
        if compiles := calls_compile("".join(case.program.body)):
            prepare_to_compile()
        answers = self._group(case.mesh.world_size).ask(
            planning.store(case.subject, [case], self.device), compiles=compiles
        )
        given = [answer for answer in answers if answer is not Silent]
        executed = set().union(*(own for _, _, own in given))
        if failed := [held for _, held, _ in given if isinstance(held, Failure)]:
            return Ran(case.labels, failure=_failure(failed, len(answers)), executed=executed)
        if len(given) < len(answers):
            return Ran(case.labels, failure=Failure("a real rank died or gave no answer", "ours"), executed=executed)
        return Ran(given[0][0], [held for _, held, _ in given], executed=executed)


@contextlib.contextmanager
def ranks_for(cases: Cases, *, speed_ups: bool, collectives: bool = True) -> Iterator[Ranks]:
    """A process can serve subjects of one kind only: threads replace torch's process groups for good."""
    if cases.subject in OPERATIONS and OPERATIONS[cases.subject].real_ranks:
        with contextlib.ExitStack() as stack:
            yield Processes(cases.device, stack)
        return
    if speed_ups:
        sharing.share_propagation()
    sharing.forget_all_but(cases.subject)
    with standing_in(cases.subject):
        yield Threads(cases.device, collectives=collectives)
