"""Adds to a report what a library's examples show beside their cases: a backward that raises, or a call left out."""

from shardbot.review.findings.draft import Draft
from shardbot.review.findings.rows import finding
from shardbot.review.planning.library import OwnPlanner
from shardbot.review.planning.subjects import Subjects


def add_gaps_of_examples(draft: Draft, own: OwnPlanner, subjects: Subjects) -> None:
    """Raises TaskFailed."""
    for op, examples in own.of(row.op for row in draft.ops if not row.not_checked).items():
        if why := examples.why_incomplete:
            draft.notes.append(f"An example of {op} was not checked in full: {why}.")
        if raising := own.raising_backward(op):
            draft.findings.append(finding(op, subjects[op].origin, "refuses", raising.rule, None, raising.detail))
            why = raising.detail
        if why:
            draft.undecided_because = draft.undecided_because or f"{op}: {why}"
