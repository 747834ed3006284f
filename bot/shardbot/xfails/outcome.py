"""What the xfail stage adds to a report."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardbot.runner.server import TaskFailed
from shardbot.trees.overlay import Tree
from shardbot.xfails.lists import MAIN_FILE, Unreadable, files_with_lists
from shardbot.xfails.patch import unified_diff
from shardbot_validator.report import Report
from shardbot_validator.report.xfails import CheckedEntry, UnsettledTest, XfailDetails, XfailFlip


@dataclass
class XfailOutcome:
    """Filled in as the stage goes, so that a late fault loses nothing found before it."""

    flips: list[XfailFlip] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    tests_run: int = 0
    unsettled: list[UnsettledTest] = field(default_factory=list)
    ops_not_run: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    entries: list[CheckedEntry] = field(default_factory=list)
    patched: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each patched file's text, before and after."""

    @classmethod
    def of_each_file(cls, tree: Tree, check: Callable[[str, "XfailOutcome"], None]) -> "XfailOutcome":
        """Call `check` on each test file that has lists. A fault in one becomes a statement of that fault."""
        outcome = cls()
        if tree.read(MAIN_FILE) is None:
            outcome.not_checked.append(f"there is no {MAIN_FILE}")
        for path in files_with_lists(tree):
            try:
                check(path, outcome)
            except (Unreadable, TaskFailed) as error:
                outcome.not_checked.append(f"{path} could not be loaded: {error}")
        return outcome

    def add_to(self, report: Report) -> Report:
        return replace(
            report,
            xfails=sorted(self.flips, key=lambda flip: (flip.op, flip.test)),
            xfails_not_checked="; ".join(self.not_checked) or None,
            xfail_patch="".join(unified_diff(path, *texts) for path, texts in sorted(self.patched.items())) or None,
            xfail_details=XfailDetails(
                tests_run=self.tests_run,
                unsettled=sorted(self.unsettled, key=lambda test: (test.op, test.test)),
                ops_not_run=sorted(self.ops_not_run),
                warnings=list(dict.fromkeys(self.warnings)),
                entries=self.entries,
            ),
        )
