"""What a report says of each subject."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot_validator.protocol.report.grid import Cell

Kind = Literal["incorrect", "missing", "refuses", "unconfirmed"]
Novelty = Literal["new", "existing", "fixed"]
Needs = Literal["NaN or infinity", "ties", "overflow"]
Excuse = Literal[
    "no public function or autograd makes this call",
    "the plain kernel disagrees with itself",
    "the fault is in redistribution on a flattened mesh, not in the op",
    "the op's cache key is already incomplete at the base",
]
RuleChangeKind = Literal["gained", "lost", "raises", "communication"]
Position = Literal["before dim", "at dim", "after dim"]
"""Where a rule's first sharded input dim lies, against the op's `dim` argument."""
NEEDS_CUDA = "needs CUDA"
OWN_RULE_CHANGES = {"edited": "its rule changed", "added": "its rule is new", "removed": "its rule was removed"}
"""An op's `why`, where the change is to its own rule."""


@dataclass(frozen=True, order=True)
class SourceLine:
    path: str
    """Relative to the root of PyTorch's repository."""
    line: int


@dataclass(frozen=True, kw_only=True)
class Counts:
    correct: int = 0
    """Cases that are right with no communication, leaving out all-replicated ones."""
    incorrect: int = 0
    """Distinct rules."""
    missing: int = 0
    """Distinct rules."""
    correct_rules: list[str] = field(default_factory=list)
    """The distinct rules of the `correct` cases."""


@dataclass(frozen=True, kw_only=True)
class OpResult(Counts):
    op: str
    not_checked: str | None = None
    lost: str | None = None
    """Why some of its planned cases gave no result. Nothing passes then."""
    cases: int = 0
    decisions: int = 0
    """Further cases, which their decisions made it needless to run."""
    stood_in: bool = False
    """Plain code on the CPU did the work of CUDA's kernels in its cases."""
    unconfirmed: int = 0
    base: Counts | None = None
    why: str | None = None
    """Why a diff chose this op."""
    required_by: str | None = None
    """The name that asked for this op, or its own name if its rule changed. Some op of each name must be checked."""
    source: SourceLine | None = None
    grid: list[Cell] = field(default_factory=list)
    input_names: list[str] = field(default_factory=list)
    """Of its tensors, in the order of a rule's inputs. Empty where its calls disagree."""


@dataclass(frozen=True, kw_only=True)
class Operand:
    """A tensor of a counterexample, as text."""

    name: str
    shape: list[int]
    dtype: str
    placement: str
    value: str
    pieces: list[str]
    """What each rank holds."""


@dataclass(frozen=True, kw_only=True)
class Move:
    """An input that DTensor redistributed."""

    name: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What DTensor made of the call of a counterexample."""

    moves: list[Move]
    ran: str
    """The rule that it then applied: the placements that the kernel ran on, and those of the result."""
    is_a_view_of_a_copy: bool = False


@dataclass(frozen=True, kw_only=True)
class RegressionTest:
    """A method of a `DTensorTestBase`, in parts, so that several can share a file."""

    imports: list[str]
    """Statements, each of one name."""
    world_size: int
    body: str


@dataclass(frozen=True, kw_only=True)
class Counterexample:
    call: str
    """Python over the inputs' names, such as `aten.cumsum.default(a, -1)`; several statements are joined by `; `."""
    mesh: list[int]
    inputs: list[Operand]
    expected: str
    actual: str
    actual_pieces: list[str]
    size: int
    """Orders counterexamples, smallest first."""
    lines: list[str] = field(default_factory=list)
    """The same statements as the body of a function, with their indentation."""
    decision: Decision | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    id: str
    """Short and stable across pushes. Findings with one cause share it: it groups them, and a waiver names it."""
    op: str
    kind: Kind
    rule: str
    change: Novelty | None = None
    blocking: bool = False
    detail: str = ""
    """What goes wrong, as a phrase: `wrong values in output 1`, or the error of a refusal."""
    needs: Needs | None = None
    """What the fault needs in order to show. Such a finding never blocks."""
    excuse: Excuse | None = None
    """Why the fault is not DTensor's own, or beyond a user's reach. Such a finding never blocks."""
    rarity: int = 0
    """How many unusual things its example takes. Users are likeliest to meet the lowest."""
    condition: str | None = None
    """When a missing rule holds, if not always."""
    source: SourceLine | None = None
    """For a new fault, the changed line that its case ran, if there is one. Otherwise the rule."""
    example: Counterexample | None = None
    repro: str | None = None
    test: RegressionTest | None = None
    still_wrong: bool = False
    """An existing fault, of an op whose rule the change edits."""


@dataclass(frozen=True, kw_only=True)
class Collective:
    kind: str
    """`all-gather`, `all-reduce`, `reduce-scatter`, `all-to-all`, `broadcast`, `scatter` or `send`."""
    elements: int
    """How many the first rank puts in."""


@dataclass(frozen=True, kw_only=True)
class RuleChange:
    """One concrete rule that a case shows to differ between the trees, though neither result is wrong."""

    id: str = ""
    """Shared by an op's changes of one kind. A waiver names it."""
    op: str
    rule: str
    """The head's if gained, else the base's."""
    change: RuleChangeKind
    blocking: bool = False
    positions: list[Position] = field(default_factory=list)
    """Of the cases that changed. Empty if the op has no `dim`, or the rule no shard."""
    in_some_calls: bool = False
    """It is so for only some calls with these placements, which neither `positions` nor `condition` tells apart."""
    condition: str = ""
    """On an argument, such as `p == 1`, where that tells the calls that changed from the others."""
    before: list[Collective] = field(default_factory=list)
    after: list[Collective] = field(default_factory=list)
    """The collectives of the smallest such case, at base and at head."""
    error: str = ""
    """What the tree that raises says: the head for `raises`, the base for a gained rule that it lacked."""
    outputs_differ: bool = False
    """What communicates otherwise also places its result otherwise."""
    backward_lacks: str | None = None
    """For a gained rule, an op without a rule that the op's backward pass calls."""
    repro: str | None = None
    """On one change of each `lost` or `raises` cause, if real ranks show it at head and not at base."""
