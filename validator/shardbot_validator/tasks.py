"""What the bot may ask of a tree, and the type of each reply. Standard library only: both sides import it."""

from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from shardbot_validator.results import Answer, Cases, Checked, Json, Plan, RecordedCalls, Registry, Symptom, Witness
from shardbot_validator.scope import Device, Scope
from shardbot_validator.strategies import FoundRules

Reply = TypeVar("Reply")


@dataclass(frozen=True)
class Task(Generic[Reply]):
    """Its fields are the keyword arguments of its handler. The bot validates the reply against `Reply`."""

    handler: ClassVar[str]
    """`module:function`, below `shardbot_validator`. A name, so that the bot never imports torch."""
    in_server: ClassVar[bool] = False
    """Runs in the server itself and not in a fork, so that later forks inherit what it loads."""


@dataclass(frozen=True)
class ImportTree(Task[None]):
    handler = "startup:import_tree"
    in_server = True
    measure_coverage: bool


@dataclass(frozen=True)
class LoadHarness(Task[None]):
    handler = "startup:load_harness"
    in_server = True


@dataclass(frozen=True)
class ImportLibrary(Task[None]):
    """`file` is where `module` must turn out to be. Source lines are given relative to `start`."""

    handler = "loading.importing:import_library"
    in_server = True
    module: str
    folders: list[str]
    file: str | None
    start: str


@dataclass(frozen=True)
class RecordExamples(Task[dict[str, list[list[Json]]]]):
    """For each of the library's ops, each call that its `examples()` makes, in several small forms."""

    handler = "loading.samples:record_examples"
    crashing: list[str]


@dataclass(frozen=True)
class PlanOwnCases(Task[Plan]):
    handler = "loading.planning:plan"
    op: str
    examples: list[list[Json]]
    count: int
    scope: Scope
    crashing: list[str]


@dataclass(frozen=True)
class LoadPlanner(Task[None]):
    handler = "startup:load_plain"
    in_server = True


@dataclass(frozen=True)
class MayHaveGpu(Task[bool]):
    handler = "startup:may_have_a_gpu"


@dataclass(frozen=True)
class NameGpu(Task[str | None]):
    handler = "startup:gpu_name"


@dataclass(frozen=True)
class DescribeRegistry(Task[Registry]):
    handler = "registry:describe"


@dataclass(frozen=True)
class ProveBasics(Task[None]):
    """Raises unless a backward op is recorded, and the rules of the commonest ops are found."""

    handler = "self_test:prove_basics"


@dataclass(frozen=True)
class PlanSelfTest(Task[Cases]):
    """A case with a right rule, then one with a planted wrong rule."""

    handler = "self_test:plan"


@dataclass(frozen=True)
class LoadOpInfos(Task[dict[str, list[str]]]):
    """Each OpInfo name, with the families of ops that it is written for."""

    handler = "cases.ops.recording:load"
    in_server = True


@dataclass(frozen=True)
class Record(Task[dict[str, dict[str, RecordedCalls]]]):
    """For each OpInfo name, the calls of each op that it reaches."""

    handler = "cases.ops.recording:record"
    names: list[str]
    scope: Scope
    allow_composite: bool


@dataclass(frozen=True)
class TraceDecompositions(Task[dict[str, dict[str, list[str]]]]):
    """For each op, given its family's calls, the ops that each step of its decomposition calls."""

    handler = "cases.ops.decompositions:trace"
    recorded: dict[str, list[Json]]
    crashing: list[str]


@dataclass(frozen=True)
class PlanCases(Task[dict[str, Plan]]):
    """The first `counts[subject]` cases of each subject. `recorded` holds the calls of each op's family."""

    handler = "cases.planning:plan"
    counts: dict[str, int]
    recorded: dict[str, list[Json]]
    scope: Scope
    device: Device
    crashing: list[str]


@dataclass(frozen=True)
class Mutate(Task[Cases]):
    """New cases, each a step or two away from one of `near`."""

    handler = "cases.planning:mutate"
    near: Cases
    count: int
    seed: int


@dataclass(frozen=True)
class Check(Task[list[Checked]]):
    """`crashing` holds what earlier attempts were doing when they died."""

    handler = "checks.checking:check"
    batch: list[Cases]
    scope: Scope
    watched: list[str]
    speed_ups: bool
    crashing: list[str]


@dataclass(frozen=True)
class FindMissing(Task[dict[str, str]]):
    """The rules that hold though DTensor lacks them, each with its condition or an empty text. Runs plain ops only."""

    handler = "checks.missing.search:missing_rules"
    plan: Cases
    without_a_rule: list[str]
    """The ids of the cases in which DTensor communicated, or said that it has no rule."""
    scope: Scope


@dataclass(frozen=True)
class WriteUp(Task[list[list[Witness]]]):
    """For each case its smallest form and then itself, or nothing if it is not incorrect this time."""

    handler = "checks.witnesses:write_up"
    batch: list[tuple[Cases, int]]
    """Single cases, each with the number of simpler ones to try."""
    speed_ups: bool
    crashing: list[str]


@dataclass(frozen=True)
class Confirm(Task[list[Answer]]):
    """Writes each case's repro in this tree, and runs it on real ranks."""

    handler = "checks.confirmation:confirm"
    faults: list[tuple[Cases, Symptom]]


@dataclass(frozen=True)
class FindRules(Task[FoundRules]):
    """The general rules that a strategy could state. Runs plain ops only."""

    handler = "checks.missing.search:general_rules"
    plan: Cases
    without_a_rule: list[str] | None
    """As for `FindMissing`. None to find every rule, whatever DTensor has."""
    scope: Scope
