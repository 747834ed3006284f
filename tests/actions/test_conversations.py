"""From GitHub's event files, through the steps of review.yml, to the stand-in: what only Actions has.

The review itself is scripted. tests/gate has the conversations of both routes.
"""

import copy
import json
import subprocess
from types import SimpleNamespace

import pytest

from shardbot.actions import review, update
from tests.actions.runner import Actions, Run, scripted_actions
from tests.service import scripted
from tests.service.pulls import RULES, Pause, commit, open_pull, push, script_files
from tests.standin import Fault, StandIn
from tests.standin.ghstack import Ghstack

STATUS = "shardbot / may merge"


@pytest.fixture
def github(tmp_path):
    subprocess.run(["git", "init", "-q", "-b", "main", tmp_path / "origin"], check=True)
    with scripted_actions(tmp_path), StandIn(tmp_path / "origin") as github:
        github.set_branch("main", github.commit(github.commit(None, {}), {RULES: ""}))
        yield github


@pytest.fixture
def start(github, tmp_path):
    """The workflow run of the latest event."""
    return lambda mode="blocking", **more: Run(
        tmp_path, github=github, **more, settings=f"sandbox = false\nmode = '{mode}'"
    )


@pytest.fixture
def ask(github, start):
    def replies(number, text, **who):
        comment = github.comment(number, text, **who)
        start().all()
        return "".join(reply["body"] for reply in github.bot_comments(number, f"<!-- shardbot reply {comment}-"))

    return replies


def conclusion(github, head):
    return github.check_on(head)["conclusion"]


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
    assert "Blocked" not in report(github, number)


def test_advisory_mode_never_holds_up_a_merge_even_if_publishing_never_happens(github, start):
    number, head = open_pull(github, "wrong amax")
    (run := start("advisory")).job("plan")
    assert (conclusion(github, head), github.statuses[head]) == ("neutral", {STATUS: "success"})
    run.finish()
    github.comment(number, "@shardbot validate")
    start("advisory").all()
    assert [check["conclusion"] for check in github.checks_on(head)] == ["neutral"]
    assert "Would block" in report(github, number)


def test_comments_that_need_no_run_start_none(github, ask):
    number, head = open_pull(github)
    assert "Shows this table" in ask(number, "@shardbot help")
    assert "Did you mean `validate`?" in ask(number, "@shardbot valdiate")
    assert ask(number, "> @shardbot validate") == ""
    assert github.checks_on(head) == []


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
    assert "Blocked" not in report(github, number)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["lower first", "upper first"])
def test_the_top_of_a_stack_is_held_whichever_pr_finishes_first(github, start, order):
    stack = Ghstack(github)
    for _ in order:
        stack.add(script_files("wrong amax"))
    stack.submit()
    opened = [delivery for delivery in github.deliveries if delivery.payload["action"] == "opened"]
    runs, upper = [start(delivery=delivery) for delivery in opened], stack.head(2)
    for index in order:
        runs[index].all()
    assert conclusion(github, upper) == "failure"
    assert "#1" in github.check_on(upper)["output"]["title"]


def test_the_merge_bot_waits_for_a_review_and_an_edit_does_not_hide_it(github, tmp_path):
    bot = Actions(github, tmp_path)
    number, head = open_pull(github, "wrong amax")
    github.change_pull(number, "edited", body="cc someone")
    assert (github.merge_bot_would(head), head in github.statuses) == ("wait", False)
    bot.settle()
    assert github.statuses[head] == {STATUS: "failure"}


def test_where_a_newer_run_hides_the_open_check_a_status_holds_the_merge_and_the_review_goes_on(github, start):
    number, head = open_pull(github)
    (first := start()).job("plan")
    github.change_pull(number, "edited")  # As with a caller that has this event in the same workflow.
    assert start().job("plan") == {}
    assert github.merge_bot_would(head) == "refuse"
    first.finish()
    assert github.merge_bot_would(head) == "merge"


def test_a_run_for_an_edit_does_what_a_failed_run_left_undone(github, start):
    number, head = open_pull(github, "wrong amax")
    start().on_github.conclusion = "failure"
    github.change_pull(number, "edited")
    start().all()
    assert github.merge_bot_would(head) == "refuse"


def test_a_token_that_may_not_update_a_conclusion_makes_a_new_check(github, start):
    github.refuses_conclusions = True
    number, head = open_pull(github, "wrong amax")
    start().all()
    assert (github.checks_on(head)[-1]["conclusion"], github.merge_bot_would(head)) == ("failure", "refuse")
    github.comment(number, "@shardbot waive id-amax on purpose")
    start().all()
    assert (github.checks_on(head)[-1]["conclusion"], github.merge_bot_would(head)) == ("success", "merge")


def test_two_quick_pushes_review_the_commit_once(github, start):
    number, _ = open_pull(github)
    runs = [start() for _ in range(2) if push(github, number)]
    assert [bool(run.job("plan")) for run in runs] == [True, False]


def test_a_waiver_outlasts_a_record_that_github_has_expired(github, start, ask):
    number, _ = open_pull(github, "wrong amax")
    start().all()
    ask(number, "@shardbot waive id-amax on purpose")
    github.check_runs.clear()
    head = push(github, number, "wrong amax")
    start().all()
    assert conclusion(github, head) == "success"


def test_a_review_ends_soon_after_a_block_so_that_it_can_be_shown(github, start, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "AFTER_A_BLOCK_SECONDS", 0)
    number, head = open_pull(github, "wrong amax", Pause(tmp_path).after_faults)
    start().all()
    assert conclusion(github, head) == "failure"
    assert "stopped early" in report(github, number)


def test_a_review_job_that_is_killed_leaves_what_it_had_confirmed(github, start, monkeypatch):
    def killed(change, options, host):
        scripted.diff_change(change, options, host)
        raise SystemExit(137)

    monkeypatch.setattr(review.diff, "diff_change", killed)
    number, head = open_pull(github, "wrong amax")
    (run := start()).job("plan")
    run.job("review", status=137)
    run.job("publish")
    assert conclusion(github, head) == "failure"
    assert "ended before the review did" in report(github, number)


def test_a_result_that_another_workflow_run_overwrites_is_written_again(github, start, monkeypatch):
    _, head = open_pull(github, "wrong amax")
    (run := start()).job("plan")
    stale = [copy.deepcopy(github.check_runs)]
    monkeypatch.setattr(
        update, "time", SimpleNamespace(sleep=lambda _: stale and github.check_runs.update(stale.pop()))
    )
    run.finish()
    assert (stale, conclusion(github, head)) == ([], "failure")


def test_a_second_pr_at_one_commit_does_not_clear_the_block_of_the_first(github, start):
    github.set_branch("shared", faulty := commit(github, "wrong amax"))
    github.open_pull(head := commit(github, "wrong amax", parent=faulty))
    start().all()
    github.open_pull(head, base="shared")
    start().all()
    assert {*github.check_on(head)["history"]} == {None, "failure"}


def test_data_in_anyone_elses_comment_is_not_believed(github, start, ask):
    number, _ = open_pull(github, "wrong amax")
    start().all()
    ask(number, "@shardbot waive id-amax on purpose")
    genuine = report(github, number)
    other, head = open_pull(github, "wrong amax", f"says {genuine.splitlines()[-1]}")
    run = start()
    github.comment(other, genuine, by="stranger")
    run.all()
    ask(other, "@shardbot validate")
    assert conclusion(github, head) == "failure"
