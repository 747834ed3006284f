"""What the bot may ask about a test file, and the replies."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.tasks import Task

Mark = Literal["xfail", "skip"]
Mode = Literal["eager", "compiled", "backward"]


def full_name(name: str, variant: str) -> str:
    return f"{name}.{variant}" if variant else name


@dataclass(frozen=True, kw_only=True)
class GeneratedTest:
    family: str
    """Shared by the tests that one method generates, which differ only in their OpInfo."""
    mark: Mark | None = None
    name: str = ""
    variant: str = ""
    simple: bool = False
    """Its OpInfo is a differentiable elementwise op of one tensor."""

    @property
    def op(self) -> str:
        """Empty for a test that takes no OpInfo."""
        return full_name(self.name, self.variant)


@dataclass(frozen=True, kw_only=True)
class Listing:
    tests: dict[str, GeneratedTest] = field(default_factory=dict)
    opinfos: list[str] = field(default_factory=list)
    ops_with_strategy: list[str] = field(default_factory=list)
    import_error: str | None = None
    """What the file's own code raised. Any other failure fails the task."""
    warnings: list[str] = field(default_factory=list)

    def tests_of(self, ops: Iterable[str]) -> dict[str, GeneratedTest]:
        wanted = set(ops) - {""}
        return {name: test for name, test in self.tests.items() if test.op in wanted}


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a test's body did, whatever its mark."""

    status: Literal["passed", "failed", "skipped", "unfinished"]
    error: str | None = None
    guard: str | None = None
    frame: SourceLine | None = None
    seconds: float = 0
    reached: dict[Mode, list[str]] = field(default_factory=dict)
    """In a traced run, the ops whose sharding was propagated."""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class OpInfoCalls:
    calls: dict[Mode, list[str]]
    sample_digest: str = ""


@dataclass(frozen=True, kw_only=True)
class Index:
    opinfos: dict[str, OpInfoCalls] = field(default_factory=dict)
    decompositions: dict[str, list[str]] = field(default_factory=dict)
    """For each op, those that its decomposition calls on any sample."""


class LoadTests(Task[Listing]):
    handler = "xfails.loading:load"
    in_server = True
    root: str
    path: str


class ReadMarks(Task[dict[str, Mark | None]]):
    """The marks on the tests of `ops` if the test file, and the modules that it takes lists from, held `sources`."""

    handler = "xfails.loading:marks_with"
    root: str
    path: str
    sources: dict[str, str]
    ops: list[str]


class RecordIndex(Task[Index]):
    handler = "xfails.reach:record"
    tests: list[str]


class RunTest(Task[Result]):
    handler = "xfails.running:run_test"
    name: str
    traced: bool = False
