"""From GitHub's event files, through the steps of review.yml, to the stand-in. The review itself is scripted."""

import json
import subprocess

import pytest

from shardbot.review import diff
from tests.actions.runner import Run
from tests.service import scripted
from tests.service.pulls import RULES, commit, open_pull, push
from tests.standin import Fault, StandIn


@pytest.fixture
def github(tmp_path, monkeypatch):
    monkeypatch.setattr(diff, "diff_change", scripted.diff_change)
    monkeypatch.setenv("SHARDBOT_CACHE", str(tmp_path / "cache"))
    subprocess.run(["git", "init", "-q", "-b", "main", tmp_path / "origin"], check=True)
    with StandIn(tmp_path / "origin") as github:
        github.set_branch("main", github.commit(None, {RULES: ""}))
        yield github


@pytest.fixture
def start(github, tmp_path):
    """The workflow run of the latest event."""
    return lambda mode="blocking": Run(tmp_path, github=github, settings=f"sandbox = false\nmode = '{mode}'")


@pytest.fixture
def ask(github, start):
    def replies(number, text, **who):
        comment = github.comment(number, text, **who)
        start().all()
        return "".join(reply["body"] for reply in github.bot_comments(number, f"<!-- shardbot reply {comment}-"))

    return replies


def conclusion(github, head):
    [check] = github.checks_on(head)
    return check["conclusion"]


def report(github, number):
    [comment] = github.bot_comments(number)
    return comment["body"]


def test_a_wrong_rule_is_blocked_and_the_fix_edits_the_same_comment(github, start):
    number, wrong = open_pull(github, "wrong amax")
    github.faults.append(Fault("POST .*/comments", after_effect=True))
    run = start().all()
    assert github.checks_on(wrong)[0]["history"] == [None, "failure"]
    assert "Blocked" in report(github, number)
    assert f"/actions/runs/{run.id})" in report(github, number)
    assert "Blocked" in (run.artifact / "report.html").read_text()
    fixed = push(github, number)
    start().all()
    assert conclusion(github, fixed) == "success"
    assert "No new incorrect" in report(github, number)


def test_advisory_mode_is_never_worse_than_neutral(github, start):
    _, head = open_pull(github, "wrong amax")
    start("advisory").all()
    assert conclusion(github, head) == "neutral"


def test_unrelated_prs_and_drafts_get_a_check_but_no_run_and_no_comment(github, start):
    for head, draft, wanted in (
        (github.commit("main", {"a.md": ""}), False, "success"),
        (commit(github), True, "neutral"),
    ):
        number = github.open_pull(head, draft=draft)
        assert start().job("plan") == {}
        assert (conclusion(github, head), github.comments_on(number)) == (wanted, [])


def test_an_outsiders_pr_waits_for_a_maintainer_and_then_runs_on_every_push(github, start, ask):
    number, head = open_pull(github, "wrong amax", author="stranger")
    assert start().job("plan") == {}
    assert "waiting for a maintainer" in report(github, number)
    assert "cannot run until" in ask(number, "@shardbot validate", by="stranger")
    assert "Blocked" in ask(number, "@shardbot validate")
    assert conclusion(github, head) == "failure"
    assert "Only this PR's author" in ask(number, "@shardbot validate", by="bystander")
    head = push(github, number)
    start().all()
    assert conclusion(github, head) == "success"


def test_a_run_of_named_ops_can_add_a_block_but_not_clear_one(github, start, ask):
    number, head = open_pull(github, "hidden amax")
    start().all()
    assert "Blocked" in ask(number, "@ShardBot  validate `amax`\r\nthanks")
    assert conclusion(github, head) == "failure"
    reply = ask(number, "@shardbot validate squeeze --dtype float64")
    assert "| `squeeze` |" in reply
    assert "Options: float64" in reply
    assert conclusion(github, head) == "failure"


def test_comments_that_need_no_run_start_none(github, ask):
    number, head = open_pull(github)
    assert "Shows this table" in ask(number, "@shardbot help")
    assert "Did you mean `validate`?" in ask(number, "@shardbot valdiate")
    assert ask(number, "> @shardbot validate") == ""
    assert github.checks_on(head) == []


def test_only_a_maintainers_waiver_counts_and_it_outlasts_a_push(github, start, ask):
    number, head = open_pull(github, "wrong amax")
    assert "Only people with write permission" in ask(number, "@shardbot waive id-amax mine", by="stranger")
    assert "Did you mean `id-amax`?" in ask(number, "@shardbot waive id-amx known")
    assert conclusion(github, head) == "failure"
    assert "is waived by `maintainer`" in ask(number, "@shardbot waive id-amax known")
    assert conclusion(github, head) == "success"
    head = push(github, number, "wrong amax")
    start().all()
    assert conclusion(github, head) == "success"
    assert "**Waived** by `maintainer`: known" in report(github, number)


@pytest.mark.parametrize(
    ("forge", "said"),
    [
        (None, "left no report"),
        (lambda found: "[" * 100_000, "not a shardbot report"),
        (lambda found: json.dumps(found | {"verdict": "pass"}), "does not follow from its findings"),
        (lambda found: json.dumps(found | {"run": found["run"] | {"head": "f" * 40}}), "about other commits"),
    ],
)
def test_a_report_that_is_absent_or_wrong_is_not_validated(github, start, forge, said):
    number, head = open_pull(github, "wrong amax")
    (run := start()).job("plan")
    if forge:
        run.job("review")
        (file := run.artifact / "report.json").write_text(forge(json.loads(file.read_text())))
    run.job("publish")
    assert conclusion(github, head) == "neutral"
    assert said in report(github, number)


def test_a_review_that_cannot_start_says_why(github, start):
    number, _ = open_pull(github)
    github.comment(number, "@shardbot validate sqeeze")
    start().all()
    assert "did you mean squeeze?" in github.comments_on(number)[-1]["body"]


def test_a_late_result_never_overwrites_a_newer_one(github, start):
    number, old = open_pull(github, "wrong amax")
    (late := start()).job("plan")
    late.job("review")
    new = push(github, number)
    (cancelled := start()).job("plan")
    github.comment(number, "@shardbot validate")
    start().all()
    late.job("publish")
    cancelled.job("publish")
    assert (conclusion(github, old), conclusion(github, new)) == ("neutral", "success")
    assert "No new incorrect" in report(github, number)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["lower first", "upper first"])
def test_the_top_of_a_stack_is_held_whichever_pr_finishes_first(github, start, order):
    lower = commit(github, "wrong amax")
    upper = commit(github, "wrong amax", parent=lower)
    runs = []
    for number, base, head, body in ((1, "main", lower, "* #2\n* __->__ #1"), (2, lower, upper, "* __->__ #2\n* #1")):
        github.set_branch(f"gh/me/{number}/base", base)
        github.open_pull(head, base=f"gh/me/{number}/base", body=body)
        runs.append(start())
    for index in order:
        runs[index].all()
    assert conclusion(github, upper) == "failure"
    assert "held by #1" in github.checks_on(upper)[0]["output"]["title"]


def test_a_merge_queue_gets_its_check_and_no_comment(github, start):
    number, _ = open_pull(github)
    github.queue_for_merge(number, merged := commit(github, "wrong amax"))
    start().all()
    assert (conclusion(github, merged), github.comments_on(number)) == ("failure", [])
