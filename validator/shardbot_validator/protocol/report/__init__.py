"""The versioned report."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot_validator.protocol.report.findings import Finding, OpResult, RuleChange, SourceLine
from shardbot_validator.protocol.report.xfails import XfailDetails, XfailFlip

Verdict = Literal["pass", "fail", "undecided"]
UndecidedKind = Literal[
    "not covered", "not checked", "lost", "does not import", "does not fit the build", "needs updating"
]
WhyUncovered = Literal["not entered", "not run", "not compared", "not read"]


@dataclass(frozen=True, kw_only=True)
class Uncovered:
    """An edited function or definition, none of whose edits took effect in a case that was compared."""

    name: str
    source: SourceLine
    why: WhyUncovered


@dataclass(frozen=True, kw_only=True)
class Run:
    """What was run, and on what."""

    command: Literal["validate", "diff", "trace", "parity"]
    base: str | None = None
    """A commit, or the version of a built torch."""
    head: str | None = None
    """As `base`; None for the working tree or the installed torch."""
    torch: str = ""
    device: str = ""
    """`cpu`, or the GPU's name."""
    profile: str = "default"
    seed: int = 0
    seconds: float = 0
    op_seconds: dict[str, float] = field(default_factory=dict)
    """CPU time at head. Timings are kept here so that the rest of a report is the same for the same seed."""


@dataclass(frozen=True, kw_only=True)
class Effort:
    """How much of the change, and of the plan, a run covered."""

    changed_lines: int = 0
    """Changed or deleted statements of the checked code, other than messages."""
    cases: int = 0
    decisions: int = 0
    """Further cases, which their decisions made it needless to run."""
    planned_cases: int = 0
    """The cases of the subjects that ran. More than those two where the budget made the run a sample."""
    subjects_left: int = 0
    """Subjects that the change may affect, and of which the budget allowed no case."""

    @property
    def is_a_sample(self) -> bool:
        return self.subjects_left > 0 or self.cases + self.decisions < self.planned_cases


@dataclass(frozen=True, kw_only=True)
class Report:
    format: Literal[1] = 1
    verdict: Verdict
    undecided_because: str | None = None
    undecided_kind: UndecidedKind | None = None
    """None too where the run was cut short."""
    concerns_dtensor: bool = True
    """False for a change to nothing that DTensor uses."""
    run: Run
    ops: list[OpResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    rule_changes: list[RuleChange] = field(default_factory=list)
    effort: Effort = field(default_factory=Effort)
    unreached_lines: list[SourceLine] = field(default_factory=list)
    """Changed lines that took effect in no case."""
    uncovered_code: list[Uncovered] = field(default_factory=list)
    unchecked_files: list[str] = field(default_factory=list)
    """Changed Python files of torch outside the checked code."""
    uncovered_files: list[str] = field(default_factory=list)
    """Changed files that the trees cannot reflect, such as C++."""
    notes: list[str] = field(default_factory=list)
    """Sentences on how the run was made: which build, a fallback to CPU, a patch moved onto the build."""
    xfails: list[XfailFlip] = field(default_factory=list)
    xfails_not_checked: str | None = None
    xfail_patch: str | None = None
    xfail_details: XfailDetails = field(default_factory=XfailDetails)
