from dataclasses import replace

import pytest

from shardbot.render.github.comment import headline, render_comment, render_reply
from shardbot.render.page.document import render_page
from shardbot.reports.verdict import decide
from shardbot_validator.protocol.report import Effort, Uncovered
from shardbot_validator.protocol.report.findings import NEEDS_CUDA, SourceLine
from tests.render.reports import op, report

LINE = SourceLine("torch/distributed/tensor/_api.py", 7)
NOT_COVERED = report(uncovered_code=[Uncovered(name="rare", source=LINE, why="not entered")], unreached_lines=[LINE])


def failed(kind):
    return decide(replace(report(), undecided_because="it went wrong", undecided_kind=kind))


@pytest.mark.parametrize(
    ("undecided", "advice", "may_retry"),
    [
        (NOT_COVERED, "a test of your own", False),
        (report(ops=[op(not_checked=NEEDS_CUDA, required_by="sum")]), "on a machine with a GPU", False),
        (failed("does not import"), "Mend the import", False),
        (failed("does not fit the build"), "Rebase", False),
        (failed("needs updating"), "whoever runs shardbot", False),
        (report(ops=[op(lost="timed out")]), "a hang or a crash", True),
        (failed(None), "Retry", True),
    ],
)
def test_the_comment_and_the_page_say_what_to_do_and_offer_a_retry_only_where_it_could_help(
    undecided, advice, may_retry
):
    comment = render_comment(undecided)
    assert advice in comment and advice in render_page(undecided)
    assert ("`@shardbot validate`" in comment) == may_retry


def test_what_is_not_covered_is_named_outside_the_folds_with_the_reason():
    assert (
        "**Not covered:** `rare` at `_api.py:7` (no case enters it)."
        in render_comment(NOT_COVERED).split("<details>")[0]
    )


def test_a_reply_about_named_ops_need_not_cover_the_change():
    assert "Not validated" not in render_reply(NOT_COVERED)


def test_the_headline_of_a_pass_counts_the_lines_that_no_case_reached():
    passed = report(effort=Effort(changed_lines=3), unreached_lines=[LINE])
    assert headline(passed).endswith("; 1 changed line not reached")
