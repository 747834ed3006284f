"""Conversations about a PR's life: those that the App alone has. tests/gate has those of both routes."""

import pytest

from tests.service.pulls import RULES, commit, open_pull, push


def test_the_details_link_leads_to_the_page_and_a_guess_does_not(github, bot):
    address = bot.check(open_pull(github, "wrong amax")[1])["details_url"].removeprefix(bot.url)
    status, page, headers = bot.request(address)
    assert (status, headers.get_content_type()) == (200, "text/html")
    assert "aten.amax.default" in page
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert len(token := address.rpartition("/")[2]) == 32
    assert token not in bot.log()
    assert bot.request(f"/reports/{'0' * 32}")[0] == 404


@pytest.mark.parametrize(
    "files",
    [
        {"test/distributed/tensor/test_dtensor_ops.py": "x"},
        {"torch/testing/_internal/common_ops_unbacked.py": "x"},
        {"torch/testing/_internal/opinfo/definitions/fft.py": "x"},
        {RULES: None, "torch/moved.py": ""},
    ],
    ids=["xfail lists", "unbacked list", "OpInfo", "renamed away"],
)
def test_each_watched_path_starts_a_run(github, bot, files):
    assert "✅" in bot.report(github.open_pull(github.commit("main", files)))


def test_a_pr_with_more_files_than_github_lists_is_judged_by_all_of_them(github, bot):
    many = {f"docs/{index}.md": "text" for index in range(3100)}
    github.open_pull(harmless := github.commit("main", many))
    github.open_pull(wrong := github.commit("main", many | {RULES: "wrong amax"}))
    assert bot.check(harmless)["output"]["title"] == "No DTensor changes"
    assert bot.check(wrong)["conclusion"] == "failure"


def test_a_late_result_is_not_published_though_the_push_was_never_announced(github, bot, pause, monkeypatch):
    number, old = open_pull(github, pause.line)
    bot.until(pause.workers)
    monkeypatch.setattr(github, "on_delivery", lambda delivery: None)
    new = push(github, number, "wrong amax")
    pause.end()
    assert bot.check(new)["conclusion"] == "failure"
    assert bot.check(old)["conclusion"] == "neutral"
    assert "Blocked" in bot.report(number)


def test_late_and_repeated_deliveries_change_nothing(github, bot):
    first = len(github.deliveries)
    number, _ = open_pull(github, "wrong amax")
    head = push(github, number)
    bot.ask(number, "@shardbot help")
    bot.settle()
    since = len(github.exchanges)
    for delivery in reversed(github.deliveries[first:]):
        assert github.deliver(delivery) == 202
        delivery.id += "-again"
        assert github.deliver(delivery) == 202
    assert bot.check(head)["conclusion"] == "success"
    assert {exchange.verb for exchange in github.exchanges[since:]} == {"GET"}


def test_the_baseline_is_the_merge_base_not_the_tip_of_the_base_branch(github, bot):
    head = commit(github, "wrong amax")
    github.set_branch("ahead", commit(github, "wrong amax"))
    number = github.open_pull(head, base="ahead")
    assert bot.check(head)["conclusion"] == "failure"
    assert github.git("rev-parse", "main")[:7] in bot.report(number)


def test_closing_stops_the_run_and_reopening_starts_it_again(github, bot, pause):
    number, head = open_pull(github, pause.line, "wrong amax")
    bot.until(pause.workers)
    github.close(number)
    assert bot.check(head)["conclusion"] == "neutral"
    assert "is closed" in bot.ask(number, "@shardbot validate")
    pause.end()
    github.reopen(number)
    assert bot.check(head)["conclusion"] == "failure"


def test_a_malformed_report_is_not_believed(github, bot):
    number, head = open_pull(github, "garble")
    assert bot.check(head)["conclusion"] == "neutral"
    assert "not a shardbot report" in bot.report(number)


def test_two_prs_at_one_commit_share_the_worse_check(github, bot):
    github.set_branch("shared", faulty := commit(github, "wrong amax"))
    blocked = github.open_pull(head := commit(github, "wrong amax", parent=faulty))
    bot.settle()
    github.open_pull(head, base="shared")
    assert bot.check(head)["history"][-1] == "failure"
    assert "success" not in bot.check(head)["history"]
    github.close(blocked)
    assert bot.check(head)["conclusion"] == "success"


def test_a_locked_conversation_still_gets_its_check(github, bot, pause):
    number, head = open_pull(github, pause.line, "wrong amax")
    github.locked.add(number)
    github.comment(number, "@shardbot help")
    pause.end()
    assert bot.check(head)["conclusion"] == "failure"
