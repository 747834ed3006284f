"""Conversations in which people give commands: those that the App alone has."""

import pytest

from tests.service.pulls import open_pull


@pytest.fixture
def blocked(github, bot):
    number, head = open_pull(github, "wrong amax")
    assert bot.check(head)["conclusion"] == "failure"
    return number, head


def test_validate_reacts_at_once_and_answers_with_the_table(github, bot, pause):
    number, _ = open_pull(github, pause.line)
    text = "Hm.\r\n@SHARDBOT  Validate `squeeze`, mm --dtype float64 --world-size 3 --max-samples 5\r\n"
    comment = github.comment(number, text)
    assert bot.until(lambda: github.reactions.get(comment)) == {"eyes"}
    assert bot.replies(number, comment) == []
    pause.end()
    bot.settle()
    [reply] = bot.replies(number, comment)
    assert "`squeeze`" in reply
    assert "`mm`" in reply
    assert "float64 3 5" in reply


@pytest.mark.parametrize("event", ["check_run", "check_suite"])
def test_the_rerun_button_opens_a_new_check(github, bot, blocked, event):
    number, head = blocked
    github.rerun(head, event=event)
    check = bot.check(head)
    assert check["history"] == [None, "failure"]
    assert len(github.checks_on(head)) == 2
    assert len(check["annotations"]) == 1
    assert len(github.comments_on(number)) == 1


def test_quotes_code_bots_issues_and_edits_do_nothing(github, bot, blocked):
    number, _ = blocked
    since = len(github.exchanges)
    github.comment(number, "> @shardbot validate")
    edited = github.comment(number, "```\n@shardbot validate\n```")
    github.comment(9999, "@shardbot validate")
    issue, comment = {"number": number, "pull_request": {"url": ""}}, github.comments[edited] | {"body": "@shardbot"}
    github.announce("issue_comment", "edited", "maintainer", issue=issue, comment=comment)
    by_bot = comment | {"user": {"login": "other[bot]", "type": "Bot"}}
    github.announce("issue_comment", "created", "other[bot]", issue=issue, comment=by_bot)
    bot.settle()
    assert github.exchanges[since:] == []


def test_one_user_has_only_a_few_runs_at_once_and_repeats_share_a_run(github, bot, pause):
    runs = bot.metric("shardbot_runs_total")
    number, _ = open_pull(github, pause.line)
    for op in ("a", "a", "b", "c", "", ""):
        github.comment(number, f"@shardbot validate {op}")
    assert "3 runs under way" in bot.ask(number, "@shardbot validate d")
    pause.end()
    bot.settle()
    assert bot.metric("shardbot_runs_total") - runs == 4
    assert len(github.bot_comments(number, "<!-- shardbot reply")) == 7


def test_the_rerun_button_does_not_let_an_outsider_run(github, bot):
    _, head = open_pull(github, "wrong amax", author="outsider")
    bot.settle()
    github.rerun(head, by="outsider")
    assert bot.check(head)["history"] == ["neutral"]
