"""Conversations in which GitHub, the network or the service itself fails."""

import math

import pytest

from tests.service.pulls import commit, open_pull, push, scripted_service
from tests.standin import Fault


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    """The service's clock is behind by as many seconds as this file has bytes."""
    (file := tmp_path_factory.mktemp("clock") / "behind").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCRIPTED_CLOCK", str(file))
        yield file


@pytest.fixture(scope="module")
def bot(github, tmp_path_factory, clock):
    with scripted_service(github, tmp_path_factory.mktemp("bot"), sweep_seconds=1) as bot:
        yield bot


@pytest.fixture(autouse=True)
def _no_faults_left(github):
    yield
    github.faults.clear()


def concluded(bot, head):
    bot.until(lambda: any(check["conclusion"] for check in bot.github.checks_on(head)))
    return bot.check(head)["conclusion"]


def test_the_timer_makes_up_for_lost_deliveries(github, bot, monkeypatch):
    monkeypatch.setattr(github, "on_delivery", lambda delivery: None)
    number, head = open_pull(github, "wrong amax")
    assert concluded(bot, head) == "failure"
    assert "is waived" in bot.ask(number, "@shardbot waive id-amax on purpose")
    assert bot.check(head)["conclusion"] == "success"
    github.queue_for_merge(number, group := commit(github, "wrong cumsum"))
    assert concluded(bot, group) == "failure"
    assert len(github.comments_on(number)) == 3


def test_errors_rate_limits_and_expired_tokens_leave_no_duplicate(github, bot):
    bot.check(open_pull(github)[1])
    github.tokens.clear()
    github.faults += [
        Fault("POST .*/issues/.*/comments", 502, times=2, after_effect=True),
        Fault("POST .*/check-runs", None, after_effect=True),
        Fault("PATCH .*/check-runs", 500, after_effect=True),
        Fault("GET .*/compare", 429, headers={"retry-after": "1"}),
        Fault("GET .*/pulls/", 403, message="secondary rate limit", headers={"retry-after": "1"}),
        Fault("git-upload-pack", 503),
    ]
    number, head = open_pull(github, "wrong amax")
    assert concluded(bot, head) == "failure"
    assert len(bot.check(head)["annotations"]) == 1
    bot.ask(number, "@shardbot help")
    assert len(github.comments_on(number)) == 3
    assert [fault for fault in github.faults if fault.times] == []


def test_the_listener_starts_and_stores_while_github_is_down(github, bot):
    github.faults.append(Fault("", 503, times=math.inf))
    bot.kill()
    bot.start()
    number, head = open_pull(github, "wrong amax")
    comment = github.comment(number, "@shardbot help")
    assert bot.metric("shardbot_deliveries_total", status="202") == 2
    bot.until(lambda: bot.metric("shardbot_looks_failed_total"))
    github.faults.clear()
    assert concluded(bot, head) == "failure"
    assert len(bot.replies(number, comment)) == 1


def test_a_service_that_is_killed_mid_run_finishes_the_run_after_a_restart(github, bot, pause):
    number, head = open_pull(github, pause.line, "wrong amax")
    bot.until(pause.workers)
    bot.kill()
    pause.end()
    bot.start()
    assert concluded(bot, head) == "failure"
    assert "Blocked" in bot.report(number)


def test_a_job_that_keeps_failing_ends_as_not_validated_and_the_next_pr_is_served(github, bot):
    number, head = open_pull(github, "raise")
    assert concluded(bot, head) == "neutral"
    assert "Not validated" in bot.report(number)
    assert "failed 4 times" in bot.report(number)
    assert concluded(bot, open_pull(github)[1]) == "success"


def test_a_fault_blocks_as_soon_as_it_is_confirmed_and_orderly_restarts_cost_the_review_nothing(github, bot, pause):
    number, head = open_pull(github, "wrong amax", pause.after_faults)
    bot.until(lambda: github.merge_bot_would(head) == "refuse")
    assert "has not ended" in github.bot_comments(number)[0]["body"]
    assert "amax" in bot.request(github.check_on(head)["details_url"].removeprefix(bot.url))[1]
    for _ in range(4):
        bot.stop()
        bot.start()
        bot.until(lambda: bot.process.pid in pause.workers())
    pause.end()
    assert bot.check(head)["history"] == [None, "failure", "failure"]
    assert "Retry" not in bot.report(number)


def test_after_the_clock_steps_back_pushes_get_their_checks_whether_announced_or_not(github, bot, clock, monkeypatch):
    number, head = open_pull(github)
    assert concluded(bot, head) == "success"
    clock.write_bytes(bytes(3600))
    try:
        assert concluded(bot, push(github, number, "wrong amax")) == "failure"
        assert "is waived" in bot.ask(number, "@shardbot waive id-amax on purpose")
        monkeypatch.setattr(github, "on_delivery", lambda delivery: None)
        assert concluded(bot, push(github, number, "wrong cumsum")) == "failure"
    finally:
        clock.write_bytes(b"")
