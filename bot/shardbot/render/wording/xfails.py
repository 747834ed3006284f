"""The xfail section's sentences and cells."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePosixPath

from shardbot.render.wording.text import plural
from shardbot.reports.verdict import flips_to_mend
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.xfails import CheckedEntry, XfailEdit, XfailEntry, XfailFlip

_KINDS = {
    "unexpected_success": "unexpected success",
    "unbacked_failure": "unbacked-symint failure",
    "failure": "failure",
}
_FLIP_COLUMNS = ("Op", "Outcome", "Entry", "Why it was run")
_ENTRY_COLUMNS = ("Op", "Entry", "Classes", "Still holds")
MOST_ITEMS = 100

Quote = Callable[[str], str]
Row = list[list[str]]
"""The lines of each cell."""


class XfailWording:
    """The section's sentences and cells, for one way of quoting untrusted `text` and `code`."""

    def __init__(self, report: Report, most: int, *, text: Quote, code: Quote, strong: Quote) -> None:
        self._report, self._most = report, most
        self._text, self._code, self._strong = text, code, strong
        self._new: defaultdict[str, list[XfailFlip]] = defaultdict(list)
        for flip in report.xfails:
            if flip.change == "new":
                self._new[flip.op or flip.test].append(flip)

    def tables(self) -> Iterable[tuple[str, Sequence[str], list[Row], list[str]]]:
        """Each table's title, columns and rows, and the sentences below it."""
        if self._new:
            rows = [self._flip_row(op, flips) for op, flips in list(self._new.items())[: self._most]]
            notes = self._left_out(len(self._new), "op") + self._regressions()
            title = "Xfail entries to update" if flips_to_mend(self._report) else "Xfail entries that were updated"
            yield title, _FLIP_COLUMNS, rows, notes
        if entries := self._report.xfail_details.entries:
            rows = [self._entry_row(entry) for entry in entries[: self._most]]
            yield "Xfail entries", _ENTRY_COLUMNS, rows, self._left_out(len(entries), "row")

    def caveats(self) -> list[str]:
        report, details = self._report, self._report.xfail_details
        lines = []
        if report.xfails_not_checked:
            lines.append(f"{self._strong('Xfail entries not checked:')} {self._text(report.xfails_not_checked)}")
        lines += [f"{self._strong('Warning:')} {self._text(warning)}" for warning in details.warnings[: self._most]]
        lines += self._left_out(len(details.warnings), "warning")
        for state, label in (("flaky", "Flaky"), ("unfinished", "Not finished")):
            tests = [
                f"{self._code(test.op or test.test)} in {self._classes([test.test])} ({self._text(test.reason)})"
                for test in details.unsettled
                if test.state == state
            ]
            if tests:
                lines.append(f"{self._strong(f'{label}, so may flip:')} {self._some(tests)}.")
        if details.ops_not_run:
            label = f"Tests of {plural(len(details.ops_not_run), 'op')} could flip but did not fit in the time allowed:"
            lines.append(f"{self._strong(label)} {self._some(map(self._code, details.ops_not_run))}.")
        existing = [flip.op or flip.test for flip in report.xfails if flip.change == "existing"]
        if existing and report.run.command == "diff":
            lines.append(f"Already at odds with their marks on the base: {self._some(map(self._code, existing))}.")
        return lines

    def _flip_row(self, op: str, flips: Sequence[XfailFlip]) -> Row:
        outcomes = []
        for kind, label in _KINDS.items():
            if alike := [flip for flip in flips if flip.kind == kind]:
                classes = self._classes(flip.test for flip in alike)
                outcomes.append(f"{self._strong(label)} in {classes}{self._cause(alike[0])}")
        edits = [edit for edit in self._report.xfail_details.edits if edit.op == op]
        marking = [entry for flip in flips for entry in flip.entries]
        entries = [self._edit(edit) for edit in edits] or list(map(self._entry, marking))
        reasons = [self._text(flip.why) for flip in flips]
        return [[self._code(op)], outcomes, _distinct(entries) or ["none"], _distinct(reasons)[:2]]

    def _edit(self, edit: XfailEdit) -> str:
        reasons = [f"it passes in {self._classes(edit.passing)}"] if edit.passing else []
        if edit.failing:
            is_new = any(flip.test in edit.failing for flip in self._new[edit.op])
            cause = "" if is_new else self._cause(edit)
            reasons.append(f"it {'fails' if is_new else 'still fails'} in {self._classes(edit.failing)}{cause}")
        where = f"{self._strong(edit.action)} {'to' if edit.action == 'add' else 'from'} {self._code(edit.set)}"
        return f"{where}, since {', and '.join(reasons)}" if reasons else where

    def _entry_row(self, entry: CheckedEntry) -> Row:
        passing = self._classes(flip.test for flip in self._report.xfails if flip.op == entry.op)
        unknown = "skipped, so not run" if entry.mark == "skip" else "could not tell"
        holds = {True: "yes", False: f"{self._strong('no')}: passes in {passing}", None: unknown}[entry.holds]
        gated = f"{entry.mark} in {self._classes(entry.classes)}" if entry.classes else "none"
        return [[self._code(entry.op)], [self._entry(entry)], [gated], [holds]]

    def _cause(self, flip: XfailFlip | XfailEdit) -> str:
        cause = flip.guard or flip.error
        said = f": {'cannot guard on ' if flip.guard else ''}{self._code(cause)}" if cause else ""
        if flip.frame:
            said += " at " + self._code(
                f"{flip.frame.path.removeprefix('torch/distributed/tensor/')}:{flip.frame.line}"
            )
        return said

    def _entry(self, entry: XfailEntry) -> str:
        return f"{self._code(entry.set)}, {self._text(PurePosixPath(entry.source.path).name)} line {entry.source.line}"

    def _classes(self, tests: Iterable[str]) -> str:
        names = (next((part for part in test.split("::") if not part.endswith(".py")), test) for test in tests)
        return ", ".join(_distinct(self._text(re.sub("^Test|DTensorOps|CPU$", "", name) or name) for name in names))

    def _regressions(self) -> list[str]:
        ops = [self._code(op) for op, flips in self._new.items() if any(flip.regression for flip in flips)]
        advice = "passed on the base. You may prefer to fix that rather than add an xfail."
        return [f"{self._strong('Regression:')} the failing tests of {self._some(ops)} {advice}"] if ops else []

    def _some(self, items: Iterable[str]) -> str:
        items = _distinct(items)
        shown = items[: min(max(self._most, 1), 15)]
        return ", ".join(shown) + (f" and {len(items) - len(shown)} more" if len(items) > len(shown) else "")

    def _left_out(self, count: int, noun: str) -> list[str]:
        return [f"The full report has {plural(count - self._most, f'more {noun}')}."] if count > self._most else []


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
