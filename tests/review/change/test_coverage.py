"""Whether a change is covered, judged from the lines that real calls of a small file execute."""

import sys
from dataclasses import fields

import pytest

from shardbot.review.change.affected_ops import Affected
from shardbot.review.change.coverage import Executed, coverage_of
from shardbot_validator.protocol.results import CaseResult, Registry
from tests.review.sources import PATH, edits

SOURCE = """\
LIMIT = 3
def scale(x, is_random=False):
    offset = 1
    shifted = offset + 1
    if x > 100:
        x = 100
    if is_random:
        return x + shifted
    return x * 2
def rare(x):
    return x - LIMIT
def factory():
    def inner(x):
        return x + 5
    return [inner]
class Piece:
    def __init__(self):
        self.size = 7
    def length(self):
        return self.size
"""
NOTHING_REGISTERED = Registry(**{field.name: () for field in fields(Registry)})


def executed(source, calls, watched, compared):
    exec(compile(source, PATH, "exec"), names := {})
    found = Executed()
    for call in calls:
        lines = set()

        def note(frame, event, _, lines=lines):
            lines.update([f"{PATH}:{frame.f_lineno}"] * (event == "line" and frame.f_code.co_filename == PATH))
            return note

        sys.settrace(note)
        try:
            eval(call, names)
        finally:
            sys.settrace(None)
        found.lines |= lines
        found.by_compared_cases |= {frozenset(lines.intersection(watched))} if compared else set()
    return found


def gaps(replacements, *calls, compared=True):
    head = SOURCE
    for old, new in replacements.items():
        head = head.replace(old, new)
    coverage = coverage_of(edits(head, SOURCE), Affected(), NOTHING_REGISTERED, NOTHING_REGISTERED)
    sides = (
        executed(head, calls, coverage.watched, compared),
        executed(SOURCE, calls, coverage.watched_at_base, compared),
    )
    return coverage.gaps(*sides, checked=set(), refused=set())


@pytest.mark.parametrize(
    ("replacements", "calls", "uncovered"),
    [
        ({"x * 2": "2 * x"}, ["scale(1)"], {}),
        ({"x * 2": "2 * x", "x - LIMIT": "x + LIMIT"}, ["scale(1)"], {"rare": "not entered"}),
        ({"x = 100": "x = 99"}, ["scale(1)"], {"scale": "not run"}),
        ({"offset = 1": "offset = 2"}, ["scale(1)"], {"scale": "not read"}),
        ({"offset = 1": "offset = 2"}, ["scale(1, True)"], {}),
        ({"x = 100": "shifted = 0"}, ["scale(101)", "scale(1, True)"], {"scale": "not read"}),
        ({"[inner]": "(inner,)", "x + 5": "x + 6"}, ["factory()"], {"factory.inner": "not entered"}),
        ({"size = 7": "size = 8"}, ["Piece()"], {"Piece.__init__": "not read"}),
        ({"size = 7": "size = 8"}, ["Piece().length()"], {}),
        ({"LIMIT = 3": "LIMIT = 4"}, ["scale(1)"], {"LIMIT": "not read"}),
        ({"LIMIT = 3": "LIMIT = 4"}, ["rare(1)"], {}),
        ({"LIMIT = 3": "LIMIT = 3\nNEW = 4"}, [], {}),
        ({"LIMIT = 3": "LIMIT = 3\nsorted([])"}, ["rare(1)"], {"line 2 of _api.py": "not read"}),
        ({"    if x > 100:\n        x = 100\n": ""}, ["scale(1)"], {}),
        ({"    if x > 100:\n        x = 100\n": ""}, ["rare(1)"], {"scale": "not entered"}),
    ],
)
def test_each_edited_function_needs_an_edit_that_took_effect(replacements, calls, uncovered):
    assert {own.name: own.why for own in gaps(replacements, *calls).uncovered} == uncovered


def test_a_case_that_was_not_compared_covers_nothing():
    assert [own.why for own in gaps({"x * 2": "2 * x"}, "scale(1)", compared=False).uncovered] == ["not compared"]


def test_the_other_edits_of_a_covered_function_are_listed():
    found = gaps({"x * 2": "2 * x", "x = 100": "x = 99"}, "scale(1)")
    assert (found.uncovered, len(found.changed_lines), [own.line for own in found.unreached_lines]) == ([], 2, [6])


def test_the_base_is_spared_only_a_right_case_that_went_past_every_edit():
    change = edits(SOURCE.replace("x = 100", "x = 99"), SOURCE)
    coverage = coverage_of(change, Affected(), NOTHING_REGISTERED, NOTHING_REGISTERED)
    entry, edit = (coverage.watched.index(f"{PATH}:{line}") for line in (3, 6))
    cases = [("correct", [entry]), ("correct", [entry, edit]), ("refuses", [])]
    met = [coverage.may_have_met_an_edit(CaseResult(id="", status=status, watched=lines)) for status, lines in cases]
    assert met == [False, True, True]
