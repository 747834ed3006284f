"""Conversations about a PR's life: pushes, drafts, stacks and the merge queue."""

import pytest

from tests.service.pulls import RULES, commit, open_pull, push


def test_a_wrong_rule_is_blocked_at_its_line_and_the_fix_edits_the_same_comment(github, bot):
    number, wrong = open_pull(github, "wrong amax")
    check = bot.check(wrong)
    assert check["history"] == [None, "failure"]
    assert check["output"]["title"] == "Blocked: amax now gives wrong results"
    assert [(a["path"], a["start_line"], a["annotation_level"]) for a in check["annotations"]] == [
        (RULES, 1, "failure")
    ]
    assert "### ❌ Blocked" in bot.report(number)
    [first] = github.bot_comments(number)

    github.push(number, fixed := commit(github, parent=wrong))
    assert bot.check(fixed)["conclusion"] == "success"
    assert "### ✅ No new incorrect results" in bot.report(number)
    assert github.comments_on(number) == [first]
    assert bot.check(wrong)["conclusion"] == "failure"


def test_the_details_link_leads_to_the_page_and_a_guess_does_not(github, bot):
    address = bot.check(open_pull(github, "wrong amax")[1])["details_url"].removeprefix(bot.url)
    status, page, headers = bot.request(address)
    assert (status, headers.get_content_type()) == (200, "text/html")
    assert "aten.amax.default" in page
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert len(token := address.rpartition("/")[2]) == 32
    assert token not in bot.log()
    assert bot.request(f"/reports/{'0' * 32}")[0] == 404


def test_another_pr_gets_a_passing_check_and_no_comment(github, bot):
    number = github.open_pull(head := github.commit("main", {"README.md": "new"}), author="stranger")
    assert bot.check(head)["history"] == ["success"]
    assert github.comments_on(number) == []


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
    assert "No new incorrect" in bot.report(github.open_pull(github.commit("main", files)))


def test_a_pr_with_more_files_than_github_lists_is_judged_by_all_of_them(github, bot):
    many = {f"docs/{index}.md": "text" for index in range(3100)}
    github.open_pull(harmless := github.commit("main", many))
    github.open_pull(wrong := github.commit("main", many | {RULES: "wrong amax"}))
    assert bot.check(harmless)["output"]["title"] == "No DTensor changes"
    assert bot.check(wrong)["conclusion"] == "failure"


def test_a_push_that_drops_the_dtensor_changes_corrects_the_comment(github, bot):
    number, _ = open_pull(github, "wrong amax")
    bot.settle()
    github.push(number, github.commit("main", {"README.md": "only this"}))
    assert "No DTensor changes" in bot.report(number)


def test_a_push_cancels_the_old_run_and_closes_its_check(github, bot, pause):
    number, old = open_pull(github, pause.line)
    bot.until(pause.workers)
    new = push(github, number, "wrong amax")
    assert bot.check(new)["conclusion"] == "failure"  # The one worker got to it, with the pause never ended.
    assert bot.check(old)["history"] == [None, "neutral"]


def test_a_late_result_is_not_published_though_the_push_was_never_announced(github, bot, pause, monkeypatch):
    number, old = open_pull(github, pause.line)
    bot.until(pause.workers)
    monkeypatch.setattr(github, "on_delivery", lambda delivery: None)
    new = push(github, number, "wrong amax")
    pause.end()
    assert bot.check(new)["conclusion"] == "failure"
    assert bot.check(old)["conclusion"] == "neutral"
    assert "Blocked" in bot.report(number)


def test_the_old_verdict_is_not_shown_while_a_new_commit_runs(github, bot, pause):
    number, _ = open_pull(github)
    bot.settle()
    head = push(github, number, pause.line)
    bot.until(lambda: github.checks_on(head))
    assert f"Validating {head[:7]}" in github.bot_comments(number)[0]["body"]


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
    assert f"base `{github.git('rev-parse', 'main')[:7]}`" in bot.report(number)


def test_a_retargeted_pr_is_judged_again_in_the_same_check(github, bot):
    github.set_branch("faulty", faulty := commit(github, "wrong amax"))
    number = github.open_pull(head := commit(github, "wrong amax", parent=faulty), base="faulty")
    assert bot.check(head)["conclusion"] == "success"
    github.retarget(number, "main")
    assert bot.check(head)["history"] == [None, "success", None, "failure"]


def test_a_draft_waits_until_it_is_ready_or_asked(github, bot):
    number, head = open_pull(github, "wrong amax", draft=True)
    assert bot.check(head)["output"]["title"] == "Not validated: this PR is a draft"
    assert github.comments_on(number) == []
    bot.ask(number, "@shardbot validate")
    assert bot.check(head)["conclusion"] == "failure"
    assert bot.check(head := push(github, number))["conclusion"] == "neutral"
    github.change_pull(number, "ready_for_review", draft=False)
    assert bot.check(head)["conclusion"] == "success"


def test_closing_stops_the_run_and_reopening_starts_it_again(github, bot, pause):
    number, head = open_pull(github, pause.line, "wrong amax")
    bot.until(pause.workers)
    github.close(number)
    assert bot.check(head)["conclusion"] == "neutral"
    assert "is closed" in bot.ask(number, "@shardbot validate")
    pause.end()
    github.reopen(number)
    assert bot.check(head)["conclusion"] == "failure"


def test_a_head_that_does_not_import_is_not_validated(github, bot):
    number, head = open_pull(github, "undecided")
    assert bot.check(head)["conclusion"] == "neutral"
    assert "Not validated" in bot.check(head)["output"]["title"]
    assert "the head does not import" in bot.report(number)


def test_a_malformed_report_is_not_believed(github, bot):
    number, head = open_pull(github, "garble")
    assert bot.check(head)["conclusion"] == "neutral"
    assert "not a shardbot report" in bot.report(number)


def test_a_pr_with_no_merge_base_is_not_validated(github, bot):
    github.open_pull(head := commit(github, parent=None))
    assert bot.check(head)["output"]["title"] == "Not validated: no merge base"


def test_two_prs_at_one_commit_share_the_worse_check(github, bot):
    github.set_branch("shared", faulty := commit(github, "wrong amax"))
    blocked = github.open_pull(head := commit(github, "wrong amax", parent=faulty))
    bot.settle()
    github.open_pull(head, base="shared")
    assert bot.check(head)["history"][-1] == "failure"
    assert "success" not in bot.check(head)["history"]
    github.close(blocked)
    assert bot.check(head)["conclusion"] == "success"


def open_stack(github, lower_script, upper_files):
    """Two PRs as ghstack makes them, the upper one announced first. Returns the lower's number and the upper's head."""
    upper_number = len(github.pulls) + 1
    listed = "Stack from [ghstack](https://github.com/ezyang/ghstack) (oldest at bottom):\r\n* {}#{}\r\n* {}#{}\r\n"
    lower = github.commit(commit(github, *lower_script), {"torch/helper.py": "from below"})
    bases = [f"gh/maintainer/{upper_number + offset}/base" for offset in (0, 1)]
    github.set_branch(bases[0], lower)
    github.set_branch(bases[1], "main")
    upper = github.commit(lower, upper_files)
    github.open_pull(upper, base=bases[0], body=listed.format("__->__ ", upper_number, "", upper_number + 1))
    return github.open_pull(
        lower, base=bases[1], body=listed.format("", upper_number, "__->__ ", upper_number + 1)
    ), upper


def test_the_top_of_a_stack_is_held_while_a_pr_below_is_blocked(github, bot):
    lower, upper = open_stack(github, ["wrong amax"], {"torch/distributed/tensor/other.py": "x"})
    check = bot.check(upper)
    assert (check["conclusion"], check["annotations"]) == ("failure", [])
    assert check["output"]["title"] == f"Blocked: held by #{lower}, lower in this stack"
    assert "Read: helper other rules" in bot.report(lower - 1)  # It ran on top of the lower PR's files.
    bot.ask(lower, "@shardbot waive id-amax on purpose")
    assert bot.check(upper)["conclusion"] == "success"


def test_an_unrelated_top_waits_for_the_pr_below(github, bot, pause):
    lower, upper = open_stack(github, ["wrong amax", pause.line], {"README.md": "top"})
    bot.until(pause.workers)
    bot.settle(queue="looks")
    assert [check["status"] for check in github.checks_on(upper)] == ["in_progress"]
    pause.end()
    assert bot.check(upper)["conclusion"] == "failure"
    assert f"held by #{lower}" in bot.report(lower - 1)
    github.close(lower)
    assert bot.check(upper)["conclusion"] == "success"


def test_a_merge_group_is_validated_with_the_waivers_of_its_pr(github, bot):
    number, _ = open_pull(github, "wrong amax")
    bot.settle()
    bot.ask(number, "@shardbot waive id-amax on purpose")
    comments = [dict(comment) for comment in github.comments_on(number)]
    github.queue_for_merge(number, waived := commit(github, "wrong amax"))
    assert bot.check(waived)["conclusion"] == "success"
    github.queue_for_merge(number, worse := commit(github, "wrong amax", "wrong cumsum", parent=waived))
    assert bot.check(worse)["conclusion"] == "failure"
    assert github.comments_on(number) == comments


def test_a_huge_report_fits_and_says_what_was_cut(github, bot):
    number, head = open_pull(github, *(f"wrong op{index}" for index in range(600)), "says " + "字" * 300)
    assert len(bot.check(head)["annotations"]) == 50
    assert "more ops, in the" in bot.report(number)


def test_text_from_a_pr_stays_text(github, bot):
    number, _ = open_pull(github, "wrong amax", "says @everyone <img src=x> [a](https://example.invalid) ``` #1")
    report = bot.report(number)
    assert "everyone" in report
    assert not any(live in report for live in ("@everyone", "<img", "[a](", "https://example", "```", " #1"))


def test_a_locked_conversation_still_gets_its_check(github, bot, pause):
    number, head = open_pull(github, pause.line, "wrong amax")
    github.locked.add(number)
    github.comment(number, "@shardbot help")
    pause.end()
    assert bot.check(head)["conclusion"] == "failure"
