import io

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from shardbot.render.github.xfails import xfail_markdown
from shardbot.render.terminal.xfails import xfail_renderables
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.report.xfails import CheckedEntry, UnsettledTest, XfailDetails, XfailEntry, XfailFlip

ENTRY = XfailEntry(op="nansum", mark="xfail", set="no_strategy", source=SourceLine("test/test_ops.py", 41))
PATCH = '--- a/f\n+++ b/f\n@@ -1 +0,0 @@\n-    xfail("nansum"),\n'


def flip(op="nansum", where="TestLocalDTensorOpsCPU", kind="unexpected_success", change="new", why="calls it", **more):
    return XfailFlip(test=f"{where}::test", op=op, kind=kind, change=change, why=why, **more)


def report(*flips, patch=None, not_checked=None, **details):
    stage = {"xfails_not_checked": not_checked, "xfail_patch": patch, "xfail_details": XfailDetails(**details)}
    return Report(verdict="pass", run=Run(command="diff"), xfails=list(flips), **stage)


def in_terminal(shown):
    console = Console(file=io.StringIO(), width=200)
    console.print(*xfail_renderables(shown))
    return console.file.getvalue()


def test_each_op_has_one_row_and_the_patch_follows():
    frame = SourceLine("torch/distributed/tensor/_ops/utils.py", 7)
    shown = report(
        flip(entries=[ENTRY]),
        flip(where="TestCompiledDTensorOpsCPU", entries=[ENTRY]),
        flip("mm", "TestUnbackedDTensorOpsCPU", "unbacked_failure", guard="u0 < 4", frame=frame, regression=True),
        flip("logsumexp", kind="failure", change="existing"),
        patch=PATCH,
    )
    assert xfail_markdown(shown, 5000).split("\n\n") == [
        "#### Xfail entries to update\n| Op | Outcome | Entry | Why it was run |\n| :-- | :-- | :-- | :-- |\n"
        "| `nansum` | **unexpected success** in Local, Compiled | `no_strategy`, test_ops.py line 41 | calls it |\n"
        "| `mm` | **unbacked-symint failure** in Unbacked: cannot guard on `u0 < 4` at `_ops/utils.py:7` | none "
        "| calls it |",
        "**Regression:** the failing tests of `mm` passed on the base. "
        "You may prefer to fix that rather than add an xfail.",
        f"Save as `xfails.patch`, then run `git apply xfails.patch`:\n```diff\n{PATCH}```",
        "Already at odds with their marks on the base: `logsumexp`.",
    ]


def test_a_clean_run_adds_nothing():
    assert xfail_markdown(report(tests_run=5), 5000) == "" and xfail_renderables(report(tests_run=5)) == []


def test_whatever_was_not_checked_is_said_in_both_places():
    unsettled = [
        UnsettledTest(test="TestA::t", op="multinomial", state="flaky", reason="passed, then failed"),
        UnsettledTest(test="test/test_b.py::TestB::t", op="ormqr", state="unfinished", reason="timed out"),
    ]
    shown = report(not_checked="no file", unsettled=unsettled, ops_not_run=["svd"], warnings=["typo"])
    for text in (xfail_markdown(shown, 5000), in_terminal(shown)):
        assert all(word in text for word in ("no file", "Flaky", "multinomial", "in B (timed out)", "svd", "typo"))


@pytest.mark.parametrize("limit", [0, 30, 400, 2000, 20_000])
def test_the_section_keeps_within_its_limit_and_never_cuts_the_patch(limit):
    shown = report(*(flip(f"op{n}") for n in range(500)), patch=PATCH * 20, ops_not_run=[f"x{n}" for n in range(500)])
    text = xfail_markdown(shown, limit)
    assert len(text) <= limit
    assert text.count("+++ b/f") == (20 if limit >= 2000 else 0)
    assert limit < 400 or "more ops" in text


def test_text_from_the_tree_stays_text():
    hostile = "x` | <img src=x> [a](http://b) @octocat\n```\n# [bold]\x1b[2J"
    entry = {"op": hostile, "mark": "xfail", "set": hostile, "source": SourceLine(hostile, 1)}
    shown = report(
        flip(hostile, hostile, "failure", why=hostile, error=hostile, regression=True, entries=[XfailEntry(**entry)]),
        patch=hostile,
        not_checked=hostile,
        warnings=[hostile],
        ops_not_run=[hostile],
        unsettled=[UnsettledTest(test=hostile, op=hostile, state="flaky", reason=hostile)],
        entries=[CheckedEntry(**entry, classes=[hostile], holds=False)],
    )
    html = MarkdownIt("commonmark").enable("table").render(xfail_markdown(shown, 20_000))
    assert not any(tag in html for tag in ("<img", "<a ", "<h1")) and html.count("<td") == 8
    assert "\x1b" not in in_terminal(shown) and "[bold]" in in_terminal(shown)
