"""What the bot may ask of a tree, and the type of each reply."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar, dataclass_transform

from shardbot_validator.protocol.examples import Differentiated, Examples, RaisingBackward
from shardbot_validator.protocol.results import (
    Answer,
    Cases,
    CaseStatus,
    Checked,
    Decided,
    Json,
    Plan,
    RecordedCalls,
    Registry,
    Symptom,
    Witness,
)
from shardbot_validator.protocol.scope import Device, Scope
from shardbot_validator.protocol.strategies import FoundRules

Reply = TypeVar("Reply")
FailureKind = Literal["raised", "moved", "crashed", "out of CPU", "out of memory", "stalled"]
"""`moved`: a private name of torch's is gone. `stalled`: it waited too long for something other than a core."""

_WALL_PER_CPU_SECOND = 5


@dataclass(frozen=True, kw_only=True)
class Request:
    id: int
    handler: str
    arguments: dict[str, Any]
    in_a_fork: bool
    cpu_seconds: int
    memory_mib: int
    crashed: tuple[str, ...] = ()
    """The calls in which earlier attempts at this task died."""

    @property
    def wall_seconds(self) -> int:
        return self.cpu_seconds * _WALL_PER_CPU_SECOND


@dataclass(frozen=True)
class TaskFailure:
    kind: FailureKind
    message: str
    last_call: str = ""


class Explained(Exception):
    """An error whose message can stand in a report as it is."""

    kind: ClassVar[FailureKind] = "raised"


@dataclass_transform(frozen_default=True)
class Task(Generic[Reply]):
    """Its fields are the keyword arguments of its handler. The bot validates the reply against `Reply`."""

    handler: ClassVar[str]
    """`module:function`, below `shardbot_validator`. A name, so that the bot never imports torch."""
    in_server: ClassVar[bool] = False
    """Runs in the server itself and not in a fork, so that later forks inherit what it loads."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)


class ImportTorch(Task[list[str]]):
    """For a server that others will fork from. The reply has the path of each file that it loaded."""

    handler = "server.sharing:import_torch"
    in_server = True
    root: str
    marked: tuple[str, ...]


class ForkServer(Task[int]):
    """A server for the tree at `root`, on these three pipes. The reply is its process id."""

    handler = "server.sharing:fork_server"
    in_server = True
    root: str
    streams: list[str]


class EndServer(Task[None]):
    handler = "server.sharing:end_server"
    in_server = True
    pid: int


class ImportTree(Task[None]):
    handler = "server.importing:import_tree"
    in_server = True
    marked: tuple[str, ...]
    """Prefixes of the paths whose statements are to be marked."""


class DigestLoaded(Task[dict[str, str]]):
    """For each of these paths whose module is loaded, the SHA-256 of the file that it came from."""

    handler = "server.importing:digest_loaded"
    paths: list[str]


class LoadHarness(Task[None]):
    handler = "checks.harness:load"
    in_server = True


class ImportLibrary(Task[None]):
    """`file` is where `module` must turn out to be. Source lines are given relative to `start`."""

    handler = "library.importing:import_library"
    in_server = True
    module: str
    folders: list[str]
    file: str | None
    start: str


class RecordExamples(Task[dict[str, Examples]]):
    """For each of the library's ops, the calls that its `examples()` makes, and those of their backward."""

    handler = "library.examples:record_examples"


class TryBackward(Task[RaisingBackward | None]):
    handler = "library.backward:first_raising"
    calls: list[Differentiated]


class PlanOwnCases(Task[Plan]):
    handler = "library.planning:plan"
    name: str
    given: Examples
    count: int
    scope: Scope


class LoadPlanner(Task[None]):
    handler = "cases.planning:prepare"
    in_server = True


class MayHaveGpu(Task[bool]):
    handler = "server.importing:may_have_a_gpu"


class NameGpu(Task[str | None]):
    handler = "server.importing:gpu_name"


class DescribeRegistry(Task[Registry]):
    handler = "registry.describing:describe"


class ProveBasics(Task[None]):
    """Raises unless a backward op is recorded, and the rules of the commonest ops are found."""

    handler = "checks.self_test:prove_basics"


class PlanSelfTest(Task[Cases]):
    """A case with a right rule, then one with a planted wrong rule."""

    handler = "checks.self_test:plan"


class LoadOpInfos(Task[dict[str, list[str]]]):
    """Each OpInfo name, with the families of ops that it is written for."""

    handler = "cases.ops.recording:load"
    in_server = True


class Record(Task[dict[str, dict[str, RecordedCalls]]]):
    """For each OpInfo name, the calls of each op that it reaches."""

    handler = "cases.ops.recording:record"
    names: list[str]
    scope: Scope
    allow_composite: bool


class TraceDecompositions(Task[dict[str, dict[str, list[str]]]]):
    """For each op, given its family's calls, the ops that each step of its decomposition calls."""

    handler = "cases.ops.decompositions:trace"
    recorded: dict[str, list[Json]]


class PlanCases(Task[dict[str, Plan]]):
    """The first `counts[subject]` cases of each subject. `recorded` holds the calls of each op's family."""

    handler = "cases.planning:plan"
    counts: dict[str, int]
    recorded: dict[str, list[Json]]
    scope: Scope
    device: Device


class Mutate(Task[Cases]):
    """New cases, each a step or two away from one of `near`."""

    handler = "cases.planning:mutate"
    near: Cases
    count: int
    seed: int


class Decide(Task[list[Decided]]):
    handler = "checks.deciding:decide"
    batch: list[Cases]
    watched: list[str]
    speed_ups: bool
    infers_shapes: bool
    """If not, DTensor is told the plain result's shape, and spared half its work."""


class Check(Task[list[Checked]]):
    handler = "checks.checking:check"
    batch: list[Cases]
    scope: Scope
    watched: list[str]
    speed_ups: bool


class FindMissing(Task[dict[str, str]]):
    """The rules that hold though DTensor lacks them, each with its condition or an empty text. Runs plain ops only."""

    handler = "checks.missing.search:missing_rules"
    plan: Cases
    without_a_rule: list[str]
    """The ids of the cases in which DTensor communicated, or said that it has no rule."""
    scope: Scope


class WriteUp(Task[list[list[Witness]]]):
    """For each case its smallest form and then itself, or nothing if it does not have that `status` this time."""

    handler = "checks.witnesses:write_up"
    batch: list[tuple[Cases, int]]
    """Single cases, each with the number of simpler ones to try."""
    speed_ups: bool
    status: CaseStatus = "incorrect"


class FindRulelessBackwards(Task[list[str | None]]):
    """For each op, the op without a rule at which the backward pass of one of its cases stops."""

    handler = "checks.backward:lacking_rules"
    batch: list[Cases]
    speed_ups: bool


class Confirm(Task[list[Answer]]):
    """Writes each case's repro in this tree, and runs it on real ranks."""

    handler = "checks.confirmation:confirm"
    faults: list[tuple[Cases, Symptom]]


class FindRules(Task[FoundRules]):
    """The general rules that a strategy could state. Runs plain ops only."""

    handler = "checks.missing.search:general_rules"
    plan: Cases
    without_a_rule: list[str] | None
    """As for `FindMissing`. None to find every rule, whatever DTensor has."""
    scope: Scope
