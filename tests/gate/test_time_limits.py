"""Conversations, on both routes, in which a review meets its time limit or an outage."""

import math
import threading

from tests.gate.conftest import says
from tests.service.pulls import open_pull
from tests.standin import Fault

SETTINGS = {"run_timeout_seconds": 3}


def test_a_review_that_runs_out_of_time_keeps_what_it_confirmed_and_a_waiver_does_not_pass_it(github, bot, pause):
    number, head = open_pull(github, "wrong amax", pause.after_faults)
    assert says(bot.check(head), "Blocked", "amax")
    assert "did not end within 3 s" in bot.report(number)
    assert "nothing was run" not in bot.report(number).lower()
    bot.ask(number, "@shardbot waive id-amax on purpose")
    assert bot.check(head)["conclusion"] == "neutral"


def test_a_rerun_that_runs_out_of_time_leaves_the_block_and_the_wait_for_it_costs_the_next_pr_nothing(
    github, bot, pause
):
    pause.end()
    number, head = open_pull(github, pause.line, "wrong amax")
    assert bot.check(head)["conclusion"] == "failure"
    pause.again()
    comment = github.comment(number, "@shardbot validate")
    bot.reach(pause)
    _, queued = open_pull(github, "sleep 1", "wrong cumsum")
    assert (bot.check(head)["conclusion"], github.merge_bot_would(head)) == ("failure", "refuse")
    assert "Not validated" in bot.replies(number, comment)[0]
    assert says(bot.check(queued), "Blocked", "cumsum")


def test_a_git_outage_longer_than_the_limit_is_waited_out(github, bot):
    github.faults.append(Fault(r"\.git/", 503, times=math.inf))
    threading.Timer(4, github.faults.clear).start()
    _, head = open_pull(github, "wrong amax")
    assert says(bot.check(head), "Blocked", "amax")
    assert "neutral" not in bot.check(head)["history"]
