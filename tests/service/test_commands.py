"""Conversations in which people give commands."""

import pytest

from tests.service.pulls import open_pull, push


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
    assert "| `squeeze` | 7" in reply
    assert "| `mm` | 7" in reply
    assert "float64 3 5" in reply


def test_commands_work_on_a_pr_that_does_not_touch_dtensor(github, bot):
    number = github.open_pull(head := github.commit("main", {"torch/other.py": "x"}))
    assert "| `mm` | 7" in bot.ask(number, "@shardbot validate mm")
    assert bot.check(head)["output"]["title"] == "No DTensor changes"
    bot.ask(number, "@shardbot validate")
    assert "No new incorrect" in bot.report(number)


@pytest.mark.parametrize("command", ["validate squeeze", "validate squeeze --max-samples 1"])
def test_a_clean_run_of_one_op_leaves_the_block_on_another(bot, blocked, command):
    number, head = blocked
    assert "✅" in bot.ask(number, f"@shardbot {command}")
    assert bot.check(head)["history"] == [None, "failure"]


def test_a_fault_that_a_command_finds_blocks_and_a_rerun_does_not_clear_it(github, bot):
    number, head = open_pull(github, "hidden squeeze")
    assert bot.check(head)["conclusion"] == "success"
    bot.ask(number, "@shardbot validate squeeze")
    assert bot.check(head)["conclusion"] == "failure"
    bot.ask(number, "@shardbot validate")
    assert bot.check(head)["conclusion"] == "failure"


@pytest.mark.parametrize("event", ["check_run", "check_suite"])
def test_the_rerun_button_resets_the_same_check(github, bot, blocked, event):
    number, head = blocked
    github.rerun(head, event=event)
    check = bot.check(head)
    assert check["history"] == [None, "failure", None, "failure"]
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


def test_a_typo_gets_a_suggestion_and_help_gets_the_commands(bot, blocked):
    number, head = blocked
    assert "Did you mean `validate`?" in bot.ask(number, "@shardbot valdiate squeeze")
    assert "did you mean squeeze?" in bot.ask(number, "@shardbot validate sqeeze")
    assert "Did you mean `id-amax`?" in bot.ask(number, "@shardbot waive id-amx on purpose")
    assert "@shardbot waive ID reason" in bot.ask(number, "@shardbot help", by="stranger")
    assert bot.check(head)["conclusion"] == "failure"


def test_each_command_in_a_comment_is_answered(github, bot, blocked):
    comment = github.comment(blocked[0], "@shardbot validate mm\n@shardbot help")
    bot.settle()
    assert len(bot.replies(blocked[0], comment)) == 2


def test_an_outsiders_pr_waits_for_a_maintainer_and_then_its_author_may_run_it(github, bot):
    github.permissions |= {"triager": "triage", "lead": "maintain"}
    runs = bot.metric("shardbot_runs_total")
    number, head = open_pull(github, "wrong amax", author="outsider")
    assert bot.check(head)["history"] == ["neutral"]
    assert "waiting for a maintainer" in bot.report(number)
    assert "cannot run until" in bot.ask(number, "@shardbot validate", by="outsider")
    assert "Only this PR's author" in bot.ask(number, "@shardbot validate", by="triager")
    github.rerun(head, by="outsider")
    bot.settle()
    assert bot.metric("shardbot_runs_total") == runs

    bot.ask(number, "@shardbot validate", by="lead")
    assert bot.check(head)["conclusion"] == "failure"
    assert "| `mm` |" in bot.ask(number, "@shardbot validate mm", by="outsider")
    assert "Only this PR's author" in bot.ask(number, "@shardbot validate mm", by="stranger")
    assert "Only people with write" in bot.ask(number, "@shardbot waive id-amax trust me", by="outsider")
    assert bot.check(head)["conclusion"] == "failure"
    assert bot.check(push(github, number))["conclusion"] == "success"


def test_a_waiver_shows_who_and_why_and_lasts_as_long_as_its_finding(github, bot, blocked):
    number, head = blocked
    bot.ask(number, "@shardbot waive id-amax agreed with @everyone")
    assert bot.check(head)["conclusion"] == "success"
    assert "by `maintainer`: agreed with @\N{ZERO WIDTH SPACE}everyone" in bot.report(number)
    assert bot.check(push(github, number, "wrong amax", "wrong cumsum"))["conclusion"] == "failure"
    assert bot.check(push(github, number, "undecided"))["conclusion"] == "neutral"
    assert bot.check(push(github, number, "wrong amax"))["conclusion"] == "success"
    assert bot.check(push(github, number))["conclusion"] == "success"
    assert bot.check(push(github, number, "wrong amax"))["conclusion"] == "failure"


def test_a_command_overtaken_by_a_push_says_so(github, bot, pause):
    number, _ = open_pull(github, pause.line)
    comment = github.comment(number, "@shardbot validate mm")
    bot.until(lambda: github.reactions.get(comment))
    push(github, number)
    bot.settle()
    assert "That run was stopped" in bot.replies(number, comment)[0]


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
