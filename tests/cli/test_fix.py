import subprocess

import pytest
from click.testing import CliRunner

from shardbot.cli import review
from shardbot.errors import UsageError
from shardbot.reports.verdict import decide
from shardbot_validator.protocol.report.xfails import XfailDetails, XfailEdit
from tests.render.reports import FLIP, PATCH, report

DETAILS = XfailDetails(edits=[XfailEdit(op="nansum", set="fails", action="remove")])


@pytest.fixture
def fix(tmp_path, monkeypatch):
    """Runs `diff --fix` on a list of this text, after a review that blocks on one flip."""
    found = decide(report(xfails=[FLIP], xfail_patch=PATCH, xfail_details=DETAILS), xfails_block=True)
    for name, result in {"merge_base": "", "read_change": None, "diff_change": found}.items():
        monkeypatch.setattr(review, name, lambda *_, result=result: result)
    monkeypatch.setattr(review.signal, "signal", lambda *_: None)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)

    def run(text):
        (tmp_path / "t.py").write_text(text)
        arguments = ["--repo", str(tmp_path), "--base", "main", "--fix", "--xfails-block"]
        return CliRunner().invoke(review.diff, arguments), (tmp_path / "t.py").read_text()

    return run


def test_after_a_fix_nothing_says_that_entries_need_updating(fix):
    ran, text = fix('fails = {\n    xfail("nansum"),\n')
    assert (ran.exit_code, text) == (0, "fails = {\n")
    assert "xfail entries updated" in ran.output and "need updating" not in ran.output


def test_a_patch_that_does_not_apply_is_an_error_and_the_report_is_still_printed(fix):
    ran, text = fix("something else\n")
    assert isinstance(ran.exception, UsageError) and text == "something else\n"
    assert "xfail entries need updating" in ran.output
