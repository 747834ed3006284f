"""Records about xfail entries."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot_validator.protocol.report.findings import SourceLine

FlipKind = Literal["unexpected_success", "unbacked_failure", "failure"]


@dataclass(frozen=True, kw_only=True)
class XfailEntry:
    """One `xfail(...)` or `skip(...)` in a list."""

    op: str
    """An OpInfo's name, then its variant after a dot."""
    mark: Literal["xfail", "skip"]
    set: str
    """The list's name, or that of the test whose decorator holds it."""
    source: SourceLine


@dataclass(frozen=True, kw_only=True)
class XfailFlip:
    """A test that disagrees with its mark."""

    test: str
    """`Class::method`, after `path::` for a file other than `test_dtensor_ops.py`."""
    kind: FlipKind
    change: Literal["new", "existing"]
    op: str = ""
    entries: list[XfailEntry] = field(default_factory=list)
    """The entries that mark this test. An unexpected success with none is marked by its OpInfo."""
    why: str = ""
    """Why the test was run."""
    error: str | None = None
    guard: str | None = None
    """The data-dependent expression of an unbacked failure, such as `u0 < 4`."""
    frame: SourceLine | None = None
    """The innermost DTensor line that the failure passed through."""
    regression: bool = False
    """The test passes on the base and fails on the head."""


@dataclass(frozen=True, kw_only=True)
class XfailEdit:
    """An entry that the patch adds or removes, with the tests whose marks depend on that."""

    op: str
    set: str
    action: Literal["add", "remove"]
    passing: list[str] = field(default_factory=list)
    failing: list[str] = field(default_factory=list)
    error: str | None = None
    guard: str | None = None
    frame: SourceLine | None = None
    """As in a flip, of the first failing test."""


@dataclass(frozen=True, kw_only=True)
class UnsettledTest:
    """A test that could flip, of which the run cannot say whether it does."""

    test: str
    op: str
    state: Literal["flaky", "unfinished"]
    reason: str


@dataclass(frozen=True, kw_only=True)
class CheckedEntry(XfailEntry):
    classes: list[str] = field(default_factory=list)
    """The test classes that it gates."""
    holds: bool | None = None
    """Whether every test that it gates fails. None for a skip, and where that could not be told."""


@dataclass(frozen=True, kw_only=True)
class XfailDetails:
    """What the xfail stage found besides flips."""

    tests_run: int = 0
    unsettled: list[UnsettledTest] = field(default_factory=list)
    ops_not_run: list[str] = field(default_factory=list)
    """OpInfos with a test that could flip but did not fit in the CPU budget."""
    warnings: list[str] = field(default_factory=list)
    """Sentences: an entry that names no op, a file that was not run, a flip that the patch leaves."""
    entries: list[CheckedEntry] = field(default_factory=list)
    """In `validate`, the entries of the ops that were asked for."""
    edits: list[XfailEdit] = field(default_factory=list)
    patch_is_applied: bool = False
