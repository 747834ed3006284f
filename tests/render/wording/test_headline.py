from dataclasses import replace

import pytest

from shardbot.render.github.comment import headline
from shardbot.render.wording.context import NO_CONTEXT, CommentContext
from shardbot.render.wording.headline import icon
from shardbot_validator.protocol.report import Effort
from shardbot_validator.protocol.report.xfails import XfailDetails
from tests.render import reports
from tests.render.reports import FLIP, change, finding, op, refusal, report, waiving

CLEAN = "No new incorrect results, no rule lost"
WRONG = "cumsum now gives wrong values"
NO_EDITS = "no xfail edits needed"
LOSS = change("lost", blocking=True)


@pytest.mark.parametrize(
    ("given", "title"),
    [
        (report(), f"{CLEAN}, {NO_EDITS}"),
        (report(xfails_not_checked="no test file"), CLEAN),
        (report(xfail_details=XfailDetails(ops_not_run=["sum"])), CLEAN),
        (report(xfails=[FLIP]), f"{CLEAN}; xfail entries need updating"),
        (report(effort=Effort(subjects_left=9)), f"{CLEAN}, {NO_EDITS}; 9 ops not checked"),
        (replace(report(xfails=[FLIP]), verdict="fail"), "Blocked: xfail entries need updating"),
        (report(finding()), f"Blocked: {WRONG}"),
        (report(finding(detail="wrong dtype after another op")), "Blocked: cumsum now gives wrong dtypes"),
        (report(finding(detail="a write is lost")), "Blocked: cumsum now gives wrong results"),
        (report(finding(), rule_changes=[LOSS]), f"Blocked: {WRONG}; cat loses a rule"),
        (report(finding(blocking=False, needs="ties")), f"Not blocking: {WRONG} in special cases; {NO_EDITS}"),
        (report(rule_changes=[change("gained")]), f"{CLEAN}, {NO_EDITS}"),
        (report(rule_changes=[change("lost")]), f"No new incorrect results, but cat loses a rule; {NO_EDITS}"),
        (report(refusal()), f"No new incorrect results, but cumsum now raises; {NO_EDITS}"),
        (
            report(refusal(op="dtensor.compile"), xfails_not_checked="no"),
            "No new incorrect results, but torch.compile meets a new data-dependent guard",
        ),
        (report(ops=[]), f"No op is affected, {NO_EDITS}"),
        (report(ops=[], uncovered_files=["a.cpp"], xfails_not_checked="no"), "Nothing was checked"),
        (report(ops=[op(not_checked="needs CUDA")], xfails_not_checked="no"), "Nothing was checked"),
        (
            report(ops=[op(), op("aten.mm.default", not_checked="crashed")], command="validate"),
            "No incorrect results; 1 op not checked",
        ),
        (report(refusal(change=None), command="validate"), "No incorrect results, but cumsum raises an error"),
        (reports.validated(), "2 incorrect rules, in cumsum; 1 more in special cases"),
        (reports.traced(), "The first incorrect result is from mse_loss_backward, at train.py:31; 1 more op after it"),
    ],
)
def test_the_headline_claims_no_more_than_was_checked(given, title):
    assert headline(given) == title


@pytest.mark.parametrize(
    ("given", "context", "title"),
    [
        (report(finding()), CommentContext(advisory=True), f"Would block: {WRONG}"),
        (report(finding()), waiving(finding()), f"Waived: {WRONG}; {NO_EDITS}"),
        (report(rule_changes=[LOSS]), waiving(LOSS), f"Waived: cat loses a rule; {NO_EDITS}"),
        (report(), CommentContext(held_by=(7,)), "Blocked: held by #7, lower in this stack"),
        (report(), CommentContext(unvalidated_below=(7,)), "Not validated: lands with #7, not validated"),
    ],
)
def test_the_headline_counts_waivers_and_the_stack(given, context, title):
    assert headline(given, context) == title


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("shardbot needs updating, since a table moved", "shardbot needs updating"),
        ("the head does not import: SyntaxError: invalid syntax", "the head does not import"),
        ("No build fits. Rebase the PR.", "No build fits"),
        ("cat: needs CUDA", "cat: needs CUDA"),
    ],
)
def test_an_undecided_headline_gives_the_reason(reason, told):
    assert headline(report(undecided_because=reason)) == f"Not validated: {told}"


def test_a_waiver_does_not_hide_that_a_changed_op_went_unchecked():
    crashed = op("aten.mm.default", not_checked="crashed", required_by="aten.mm.default")
    assert headline(report(finding(), ops=[op(), crashed]), waiving(finding())).startswith("Not validated")


def test_a_pass_that_checked_nothing_is_not_green():
    assert icon(report(ops=[op(not_checked="needs CUDA")]), NO_CONTEXT) == "⚠️"
