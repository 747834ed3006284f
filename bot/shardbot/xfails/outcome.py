"""What the xfail stage adds to a report."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import NEEDS_UPDATING
from shardbot.trees.overlay import Tree
from shardbot.xfails.controls import Control
from shardbot.xfails.lists import MAIN_FILE, Unreadable, files_with_lists
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.xfails import CheckedEntry, UnsettledTest, XfailDetails, XfailEdit, XfailFlip


@dataclass
class XfailOutcome:
    """Filled in as the stage goes, so that a late fault loses nothing found before it."""

    must_finish: bool = False
    """Flips block, so planned work that is lost leaves the verdict undecided."""
    flips: list[XfailFlip] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    tests_run: int = 0
    unsettled: list[UnsettledTest] = field(default_factory=list)
    ops_not_run: set[str] = field(default_factory=set)
    targeted_not_run: int = 0
    """Of the tests that did not fit, those that were chosen for a reason of their own, and not as a sample."""
    warnings: list[str] = field(default_factory=list)
    entries: list[CheckedEntry] = field(default_factory=list)
    edits: list[XfailEdit] = field(default_factory=list)
    patches: dict[str, str] = field(default_factory=dict)
    """The diff of each edited file."""

    @classmethod
    def of_each_file(
        cls, tree: Tree, check: Callable[[str, "XfailOutcome"], None], *, must_finish: bool = False
    ) -> "XfailOutcome":
        """Call `check` on each test file that has lists. A fault in one becomes a statement of that fault."""
        outcome = cls(must_finish=must_finish)
        if tree.read(MAIN_FILE) is None:
            outcome.not_checked.append(f"there is no {MAIN_FILE}")
        for path in files_with_lists(tree):
            try:
                check(path, outcome)
            except (Unreadable, TaskFailed) as error:
                cause = f"{NEEDS_UPDATING}: {error}" if getattr(error, "kind", None) == "moved" else str(error)
                outcome.not_checked.append(f"{path} could not be run: {cause}")
        return outcome

    def add_controls(self, controls: Iterable[Control]) -> None:
        for control in sorted(controls, key=lambda control: control.test):
            self.warnings += control.result.warnings
            if control.shows_its_class_broken:
                name, error = control.test.partition("::")[0], control.result.error
                self.not_checked.append(f"{name} does not work here, even for {control.op}: {error}")

    def lost_work(self) -> str | None:
        """Why a flip may have gone unseen. A flaky test did run, and a sample is all that was planned of the rest."""
        lost = list(self.not_checked)
        if unfinished := sorted(f"{t.test} ({t.reason})" for t in self.unsettled if t.state == "unfinished"):
            lost.append(f"{len(unfinished)} did not finish, such as {unfinished[0]}")
        if self.targeted_not_run:
            lost.append(f"{self.targeted_not_run} did not fit in the time allowed")
        return f"xfail flips block, and not every test was checked: {'; '.join(lost)}" if lost else None

    def add_to(self, report: Report) -> Report:
        return replace(
            report,
            undecided_because=report.undecided_because or (self.lost_work() if self.must_finish else None),
            xfails=sorted(self.flips, key=lambda flip: (flip.op, flip.test)),
            xfails_not_checked="; ".join(self.not_checked) or None,
            xfail_patch="".join(self.patches[path] for path in sorted(self.patches)) or None,
            xfail_details=XfailDetails(
                tests_run=self.tests_run,
                unsettled=sorted(self.unsettled, key=lambda test: (test.op, test.test)),
                ops_not_run=sorted(self.ops_not_run),
                warnings=list(dict.fromkeys(self.warnings)),
                entries=self.entries,
                edits=self.edits,
            ),
        )
