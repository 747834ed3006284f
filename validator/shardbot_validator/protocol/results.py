"""What the validator's tasks take and reply."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardbot_validator.protocol.report.findings import (
    Collective,
    Counterexample,
    Excuse,
    Needs,
    Position,
    RegressionTest,
    SourceLine,
)
from shardbot_validator.protocol.rules import Rule
from shardbot_validator.protocol.scope import Device

Json = dict[str, Any]
CaseStatus = Literal["correct", "communicates", "incorrect", "refuses", "crashes", "no result"]
"""`no result` is shardbot's own failure, and says nothing about DTensor."""
ErrorKind = Literal["raises", "no rule", "hangs", "guard", "no kernel", "ours"]
"""`hangs`: only some ranks raise. `guard`: on a size that depends on data. `no kernel`: for the plain call."""
Answer = Literal["mismatch", "right", "raises", "none"]
"""What real ranks say to a repro. `mismatch`: it shows its symptom."""
COMMUNICATES, RAISES = "communicates", "raises"
"""The symptoms of a lost rule, and of a new error."""


@dataclass(frozen=True, kw_only=True)
class Cases:
    """Cases of one subject, as data that any tree can run. They hold no code, so no tree runs what another wrote."""

    subject: str
    cases: list[Json] = field(default_factory=list)
    """Each has an `id`, and may name a `program`."""
    programs: dict[str, Json] = field(default_factory=dict)
    """An op's calls, which many cases share."""
    device: Device = "cpu"

    def only(self, cases: Iterable[Json]) -> "Cases":
        kept = list(cases)
        names = dict.fromkeys(case["program"] for case in kept if "program" in case)
        return replace(self, cases=kept, programs={name: self.programs[name] for name in names})

    def with_others(self, *others: "Cases") -> "Cases":
        every = (self, *others)
        programs = {name: program for own in every for name, program in own.programs.items()}
        return replace(self, cases=[case for own in every for case in own.cases], programs=programs)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The first of a subject's cases. Any start of them is a fair sample."""

    cases: Cases
    is_whole: bool = True
    why_empty: str | None = None
    input_names: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RecordedCalls:
    calls: list[Json]
    named: bool
    """Whether the OpInfo's name selects this op."""


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    id: str
    status: CaseStatus
    inputs: list[str] = field(default_factory=list)
    outputs: str = "?"
    compared: bool = False
    problem: str = ""
    """What is incorrect, or the error's text."""
    error: ErrorKind | None = None
    fingerprint: str = ""
    """Of a wrong result. Two trees that give the same one have the same fault."""
    needs: Needs | None = None
    excuse: Excuse | None = None
    size: int = 0
    rarity: int = 0
    shows_a_rule: bool = True
    """False where earlier calls or a later write take part in what it communicates."""
    position: Position | None = None
    collectives: list[Collective] = field(default_factory=list)
    frame: SourceLine | None = None
    """Where a guard failed."""
    watched: list[int] = field(default_factory=list)
    """Which of the watched lines it executed."""

    @property
    def rule(self) -> Rule:
        return Rule.between(self.inputs, self.outputs)

    @property
    def is_placed(self) -> bool:
        """Whether some input is sharded or partial."""
        return any("(" in placement for placement in self.inputs)

    @property
    def is_special(self) -> bool:
        """Whether its fault needs edge values or has an excuse, and so cannot block."""
        return bool(self.needs or self.excuse)

    @property
    def is_right(self) -> bool:
        return self.status in ("correct", "communicates")

    @property
    def lacks_a_rule(self) -> bool:
        return (self.status == "communicates" and self.shows_a_rule) or self.error == "no rule"


@dataclass(frozen=True, kw_only=True)
class Checked:
    """Some cases of one subject, on one tree."""

    results: list[CaseResult] = field(default_factory=list)
    executed: list[str] = field(default_factory=list)
    """`path:line` of each statement that ran."""
    seconds: float = 0


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What DTensor makes of a case before any kernel runs."""

    digest: str = ""
    """Of all of it. Empty where only a run can tell, as for an op with a handler of its own."""
    kernels: str = ""
    """A digest of the calls, with the placements that their kernels would run on. Empty if DTensor refuses."""
    move: str = ""
    """A digest of how it would redistribute the inputs, or refuse them, whatever the call. Empty if it does neither."""
    watched: list[int] = field(default_factory=list)
    """Which of the watched lines it executed."""


@dataclass(frozen=True)
class Decided:
    by_case: dict[str, Decision]
    """Leaves out the cases that cost DTensor too much to decide."""


@dataclass(frozen=True, kw_only=True)
class Symptom:
    """What a repro looks at."""

    problem: str
    output: int = 0
    is_one_of_several: bool = False
    relative_tolerance: float = 0
    absolute_tolerance: float = 0


@dataclass(frozen=True, kw_only=True)
class Witness:
    """A case that is incorrect, or that has lost its rule, written up."""

    case: Cases
    symptom: Symptom
    rule: str
    detail: str
    gist: str
    """The part of `detail` that all cases with one cause share."""
    is_on_a_warm_cache: bool
    needs: Needs | None
    excuse: Excuse | None
    rarity: int
    example: Counterexample
    repro: str
    test: RegressionTest | None = None


@dataclass(frozen=True, kw_only=True)
class Definition:
    """A function, class or table that DTensor's behaviour depends on."""

    name: str
    digest: str
    path: str = ""
    line: int = 0
    entry: int = 0
    """The line of a function's first statement."""


@dataclass(frozen=True, kw_only=True)
class RuleEntry:
    kind: str | None
    """The registry that holds the op's rule. None for an op that only appears in other tables."""
    entries: str
    """A digest of the op's entries in the dispatcher's tables."""
    own_functions: list[int]
    """Those that the entries hold."""
    function: int | None
    tables: list[str]
    """The tables that name the op."""
    uses: list[int]
    """Indices into `Registry.definitions`."""


@dataclass(frozen=True, kw_only=True)
class Library:
    """What the file of `--load` adds to torch."""

    ops: list[str] = field(default_factory=list)
    """Those that it defines, or gives a rule."""
    rules: dict[str, SourceLine] = field(default_factory=dict)
    """Where each rule is that it registers or replaces."""
    unused: dict[str, str] = field(default_factory=dict)
    """Why DTensor never asks some of those."""


@dataclass(frozen=True, kw_only=True)
class Registry:
    torch: str
    overloads: list[str]
    """Every overload that torch knows, with or without a rule."""
    decomposed: list[str]
    composite: list[str]
    """Decomposed before DTensor sees them."""
    views: list[str]
    pointwise: list[str]
    need_cuda: list[str]
    """They have a rule, and neither a CPU kernel nor a plain one to stand in."""
    stood_in_for: list[str]
    definitions: list[Definition]
    rules: dict[str, RuleEntry]
    core: list[int]
    """The definitions that any op may execute."""
    executed_on_import: list[str]
    """`path:line` of the statements that ran as DTensor was imported."""
    library: Library = field(default_factory=Library)
