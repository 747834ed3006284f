"""Conversations about a PR's life, each held with the App and with Actions."""

import re
import time

import pytest

from tests.gate.conftest import says
from tests.service.pulls import RULES, commit, open_pull, open_stack, push, script_files
from tests.standin import Fault, eventually
from tests.standin.ghstack import Ghstack

SETTINGS = {"losses_block": True, "budget": 7, "jobs": 3}


@pytest.fixture
def blocked(github, bot):
    number, head = open_pull(github, "wrong amax")
    assert bot.check(head)["conclusion"] == "failure"
    return number, head


def test_a_wrong_rule_is_blocked_at_its_line_and_the_fix_edits_the_same_comment(github, bot):
    number, wrong = open_pull(github, "wrong amax")
    check = bot.check(wrong)
    assert check["history"][0] is None
    assert check["conclusion"] == "failure"
    assert says(check, "Blocked", "amax")
    assert [(a["path"], a["start_line"], a["annotation_level"]) for a in check["annotations"]] == [
        (RULES, 1, "failure")
    ]
    assert "Blocked" in bot.report(number)
    [first] = github.bot_comments(number)

    github.push(number, fixed := commit(github, parent=wrong))
    assert bot.check(fixed)["conclusion"] == "success"
    assert "Blocked" not in bot.report(number)
    assert github.comments_on(number) == [first]
    assert bot.check(wrong)["conclusion"] == "failure"


def test_another_pr_gets_a_passing_check_and_no_comment(github, bot):
    number = github.open_pull(head := github.commit("main", {"README.md": "new"}), author="stranger")
    assert bot.check(head)["history"] == ["success"]
    assert github.comments_on(number) == []


def test_a_pr_that_changes_only_the_device_mesh_gets_a_review(github, bot):
    number = github.open_pull(github.commit("main", {"torch/distributed/device_mesh.py": "x = 1"}))
    assert "No new incorrect results" in bot.report(number)


def test_a_decomposition_that_dtensor_does_not_use_is_no_change(github, bot):
    number, head = open_pull(github, "unused")
    assert (bot.check(head)["conclusion"], bot.check(head)["output"]["title"]) == ("success", "No DTensor changes")
    assert github.comments_on(number) == []
    assert "✅" in bot.ask(number, "@shardbot validate")
    assert github.bot_comments(number) == []
    assert bot.check(push(github, number, "wrong amax"))["conclusion"] == "failure"
    push(github, number, "unused")
    assert "No DTensor changes" in bot.report(number)


def test_one_404_is_no_answer(github, bot):
    github.faults += (faults := [Fault("GET .*/pulls/", 404), Fault("/compare/", 404), Fault("/permission", 404)])
    github.permissions["newcomer"] = "write"
    assert bot.check(open_pull(github, "wrong amax", author="newcomer")[1])["conclusion"] == "failure"
    assert [fault.times for fault in faults] == [0, 0, 0]


def test_a_push_that_drops_the_dtensor_changes_corrects_the_comment(github, bot):
    number, _ = open_pull(github, "wrong amax")
    bot.settle()
    github.push(number, github.commit("main", {"README.md": "only this"}))
    assert "No DTensor changes" in bot.report(number)


def test_a_push_cancels_the_old_run_and_closes_its_check(github, bot, pause):
    number, old = open_pull(github, pause.line)
    bot.reach(pause)
    new = push(github, number, "wrong amax")
    assert bot.check(new)["conclusion"] == "failure"  # The one worker got to it, with the pause never ended.
    assert bot.check(old)["history"] == [None, "neutral"]


def test_the_old_verdict_is_not_shown_while_a_new_commit_runs(github, bot, pause):
    number, _ = open_pull(github)
    bot.settle()
    head = push(github, number, pause.line)
    bot.reach(pause)
    assert f"Validating {head[:7]}" in github.bot_comments(number)[0]["body"]
    pause.end()
    assert bot.check(head)["conclusion"] == "success"


def test_a_retargeted_pr_is_judged_again(github, bot):
    github.set_branch("faulty", faulty := commit(github, "wrong amax"))
    number = github.open_pull(head := commit(github, "wrong amax", parent=faulty), base="faulty")
    assert bot.check(head)["conclusion"] == "success"
    github.retarget(number, "main")
    assert (bot.check(head)["conclusion"], github.merge_bot_would(head)) == ("failure", "refuse")


def test_a_draft_waits_until_it_is_ready_or_asked(github, bot):
    number, head = open_pull(github, "wrong amax", draft=True)
    assert bot.check(head)["output"]["title"] == "Not validated: this PR is a draft"
    assert github.comments_on(number) == []
    bot.ask(number, "@shardbot validate")
    assert bot.check(head)["conclusion"] == "failure"
    assert bot.check(head := push(github, number))["conclusion"] == "neutral"
    github.change_pull(number, "ready_for_review", draft=False)
    assert bot.check(head)["conclusion"] == "success"


def test_a_head_that_does_not_import_is_not_validated(github, bot):
    number, head = open_pull(github, "undecided")
    assert bot.check(head)["conclusion"] == "neutral"
    assert "Not validated" in bot.check(head)["output"]["title"]
    assert "the head does not import" in bot.report(number)


def test_a_pr_with_no_merge_base_is_not_validated(github, bot):
    github.open_pull(head := commit(github, parent=None))
    assert bot.check(head)["output"]["title"] == "Not validated: no merge base"


def test_a_huge_report_fits_and_can_be_waived_in_part(github, bot):
    number, head = open_pull(github, *(f"wrong op{index}" for index in range(600)), "says " + "字" * 300)
    assert len(bot.check(head)["annotations"]) >= 50
    bot.ask(number, "@shardbot waive id-op7 one of many")
    assert says(bot.check(head), "Blocked", "597 more")


def test_text_from_a_pr_stays_text(github, bot):
    number, _ = open_pull(github, "wrong amax", "says @everyone <img src=x> [a](https://example.invalid) ``` #1")
    report = bot.report(number)
    assert "everyone" in report
    shown = re.sub(r"<!--.*?-->", "", report)
    assert not any(live in shown for live in ("@everyone", "<img", "[a](", "https://example", "```", " #1"))


@pytest.mark.parametrize("direct", [False, True], ids=["ghstack", "ghstack --direct"])
def test_the_top_of_a_stack_is_held_while_a_pr_below_is_blocked(github, bot, direct):
    lower, upper = open_stack(github, ["wrong amax"], {"torch/distributed/tensor/other.py": "x"}, direct=direct)
    github.change_pull(lower + 1, "edited", body="A description with no list")
    check = bot.check(upper)
    assert (check["conclusion"], check["annotations"]) == ("failure", [])
    assert says(check, "Blocked", f"#{lower}")
    assert "Read: helper other rules" in bot.report(lower + 1)  # It ran on top of the lower PR's files.
    bot.ask(lower, "@shardbot waive id-amax on purpose")
    assert bot.check(upper)["conclusion"] == "success"


def test_an_unrelated_top_waits_for_the_pr_below(github, bot, pause):
    lower, upper = open_stack(github, ["wrong amax", pause.line], {"README.md": "top"})
    bot.reach(pause)
    assert github.merge_bot_would(upper) == "wait"
    pause.end()
    assert bot.check(upper)["conclusion"] == "failure"
    assert f"#{lower}" in bot.report(lower + 1)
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


def test_commands_work_on_a_pr_that_does_not_touch_dtensor(github, bot):
    number = github.open_pull(head := github.commit("main", {"torch/other.py": "x"}))
    assert "`mm`" in bot.ask(number, "@shardbot validate mm")
    assert bot.check(head)["output"]["title"] == "No DTensor changes"
    bot.ask(number, "@shardbot validate")
    assert "No DTensor changes" not in bot.report(number)


@pytest.mark.parametrize("command", ["validate squeeze", "validate squeeze --max-samples 1"])
def test_a_clean_run_of_one_op_leaves_the_block_on_another(bot, blocked, command):
    number, head = blocked
    assert "Blocked" not in bot.ask(number, f"@shardbot {command}")
    assert bot.check(head)["conclusion"] == "failure"


def test_a_fault_that_a_command_finds_blocks_and_a_rerun_does_not_clear_it(github, bot):
    number, head = open_pull(github, "hidden squeeze")
    assert bot.check(head)["conclusion"] == "success"
    bot.ask(number, "@shardbot validate squeeze")
    assert bot.check(head)["conclusion"] == "failure"
    bot.ask(number, "@shardbot validate")
    assert bot.check(head)["conclusion"] == "failure"


def test_a_typo_gets_a_suggestion_and_help_gets_the_commands(bot, blocked):
    number, head = blocked
    assert "Did you mean `validate`?" in bot.ask(number, "@shardbot valdiate squeeze")
    assert "did you mean squeeze?" in bot.ask(number, "@shardbot validate sqeeze")
    assert "Did you mean `id-amax`?" in bot.ask(number, "@shardbot waive id-amx on purpose")
    assert "@shardbot waive ID reason" in bot.ask(number, "@shardbot help", by="stranger")
    assert bot.check(head)["conclusion"] == "failure"


def test_a_waiver_shows_who_and_why_and_lasts_as_long_as_its_finding(github, bot, blocked):
    number, head = blocked
    bot.ask(number, "@shardbot waive id-amax agreed with @everyone")
    assert bot.check(head)["conclusion"] == "success"
    assert "agreed with @\N{ZERO WIDTH SPACE}everyone" in bot.report(number)
    assert bot.check(push(github, number, "wrong amax", "wrong cumsum"))["conclusion"] == "failure"
    assert bot.check(push(github, number, "undecided"))["conclusion"] == "neutral"
    assert bot.check(push(github, number, "wrong amax"))["conclusion"] == "success"
    assert bot.check(push(github, number))["conclusion"] == "success"
    assert bot.check(push(github, number, "wrong amax"))["conclusion"] == "failure"


def test_a_command_overtaken_by_a_push_is_run_on_the_new_commit(github, bot, pause):
    number, _ = open_pull(github, pause.line)
    comment = github.comment(number, "@shardbot validate mm")
    eventually(lambda: github.reactions.get(comment))
    assert says(bot.check(push(github, number, "hidden mm")), "Blocked", "mm")
    assert "Blocked" in bot.replies(number, comment)[0]


def test_an_outsiders_pr_waits_for_a_maintainer_and_then_its_author_may_run_it(github, bot):
    github.permissions |= {"triager": "triage", "lead": "maintain"}
    number, head = open_pull(github, "wrong amax", author="outsider")
    assert bot.check(head)["conclusion"] == "neutral"
    assert "waiting for a maintainer" in bot.report(number)
    assert "cannot run until" in bot.ask(number, "@shardbot validate", by="outsider")
    assert "Only this PR's author" in bot.ask(number, "@shardbot validate", by="triager")
    assert bot.check(head)["conclusion"] == "neutral"

    bot.ask(number, "@shardbot validate", by="lead")
    assert bot.check(head)["conclusion"] == "failure"
    assert "`mm`" in bot.ask(number, "@shardbot validate mm", by="outsider")
    assert "Only this PR's author" in bot.ask(number, "@shardbot validate mm", by="stranger")
    assert "Only people with write" in bot.ask(number, "@shardbot waive id-amax trust me", by="outsider")
    assert bot.check(head)["conclusion"] == "failure"
    assert bot.check(push(github, number))["conclusion"] == "success"


def test_a_waiver_covers_no_other_op_that_later_gets_its_id(github, bot):
    number, head = open_pull(github, "cause 203421", "wrong amin")
    bot.settle()
    assert "`amin`" in bot.ask(number, "@shardbot waive 203421 on purpose")
    assert bot.check(head)["conclusion"] == "success"
    check = bot.check(push(github, number, "cause 203421", "wrong amin", "wrong prod"))
    assert (check["conclusion"], says(check, "prod"), says(check, "amin")) == ("failure", True, False)
    assert bot.check(push(github, number, "cause another", "wrong amin"))["conclusion"] == "success"
    assert bot.check(push(github, number, "cause 203421", "wrong amin", "rule S(1) -> R"))["conclusion"] == "success"
    assert bot.check(push(github, number, "cause another", "wrong amin", "rule S(1) -> R"))["conclusion"] == "failure"


def test_a_waiver_that_arrives_late_covers_only_what_its_author_saw(github, bot, monkeypatch):
    number, _ = open_pull(github, "cause 203421", "wrong amin")
    bot.settle()
    with monkeypatch.context() as patch:
        patch.setattr(github, "on_delivery", (late := []).append)
        github.comment(number, "@shardbot waive 203421 on purpose")
    time.sleep(1.1)  # GitHub's times are whole seconds.
    head = push(github, number, "cause 203421", "wrong amin", "wrong prod")
    bot.settle()
    github.on_delivery(late[0])
    assert says(bot.check(head), "Blocked", "prod")


def test_a_lost_rule_blocks_where_that_is_set_and_its_waiver_does_not_cover_a_wrong_one(github, bot):
    number, head = open_pull(github, "loses amax")
    assert bot.check(head)["conclusion"] == "failure"
    assert "Budget 7, jobs 3" in bot.report(number)
    bot.ask(number, "@shardbot waive lost-amax on purpose")
    assert bot.check(head)["conclusion"] == "success"
    assert bot.check(push(github, number, "loses amax", "wrong amax"))["conclusion"] == "failure"


@pytest.mark.parametrize("files", [{"README.md": "top"}, {RULES: "right"}], ids=["other", "own"])
@pytest.mark.parametrize(("script", "draft"), [(["undecided"], False), ([], True)], ids=["undecided", "draft"])
def test_the_top_of_a_stack_is_not_green_above_a_pr_that_was_not_validated(github, bot, files, script, draft):
    lower, upper = open_stack(github, script, files, draft=draft)
    assert bot.check(upper)["conclusion"] == "neutral"
    assert says(bot.check(upper), "Not validated", f"#{lower}")
    assert all("success" not in run["history"] for run in github.checks_on(upper))
    github.change_pull(lower, "ready_for_review", draft=False) if draft else push(github, lower)
    assert bot.check(upper)["conclusion"] == "success"


def test_a_block_travels_up_a_whole_stack_and_so_does_its_fix(github, bot):
    stack = Ghstack(github)
    numbers = [stack.add(script_files()) for _ in range(3)]
    stack.submit()
    head = stack.head(numbers[-1])
    assert bot.check(head)["conclusion"] == "success"
    push(github, numbers[0], "wrong amax")
    assert says(bot.check(head), "Blocked", f"#{numbers[0]}")
    assert github.merge_bot_would(head) == "refuse"
    push(github, numbers[0])
    assert (bot.check(head)["conclusion"], github.merge_bot_would(head)) == ("success", "merge")


def test_a_fault_that_a_command_found_is_looked_for_after_a_push_and_in_the_merge_queue(github, bot):
    number, _ = open_pull(github, "hidden prod")
    bot.settle()
    assert "Blocked" in bot.ask(number, "@shardbot validate prod --dtype float64")
    assert says(bot.check(push(github, number, "hidden prod")), "Blocked", "prod")
    assert bot.check(push(github, number))["conclusion"] == "success"
    github.queue_for_merge(number, group := commit(github, "hidden prod"))
    assert says(bot.check(group), "Blocked", "prod")


def test_an_old_success_does_not_stand_while_a_new_review_runs(github, bot, pause):
    pause.end()
    number, head = open_pull(github, pause.line)
    assert bot.check(head)["conclusion"] == "success"
    pause.again()
    github.comment(number, "@shardbot validate")
    bot.reach(pause)
    assert (github.check_on(head)["status"], github.merge_bot_would(head)) == ("in_progress", "wait")
    pause.end()
    assert (bot.check(head)["conclusion"], github.merge_bot_would(head)) == ("success", "merge")


def test_a_deleted_report_comes_back_with_its_waiver(github, bot, blocked):
    number, head = blocked
    bot.ask(number, "@shardbot waive id-amax see [the issue](https://example.invalid/issues/4711)")
    report = bot.report(number)
    assert "example.invalid/issues/4711" in report
    github.delete_comment(number, github.bot_comments(number)[0]["id"])
    assert bot.report(number) == report
    assert bot.check(head)["conclusion"] == "success"


def test_each_command_is_answered_and_a_sixth_is_not_dropped_in_silence(github, bot, blocked):
    lines = ["validate mm", "validate bmm", "help", "waive nothing x", "vlidate", "validate sixth", "validate seventh"]
    comment = github.comment(blocked[0], "\n".join(f"@shardbot {line}" for line in lines))
    bot.settle()
    replies = bot.replies(blocked[0], comment)
    assert len(replies) == 6
    assert [sum(word in reply for reply in replies) for word in ("`mm`", "`bmm`", "takes 5 commands")] == [1, 1, 1]
    assert any("validate sixth" in reply for reply in replies)


def test_too_much_python_is_refused_by_its_size(github, bot):
    files = dict.fromkeys((f"torch/distributed/tensor/big{index}.py" for index in range(700)), "#" * (1 << 20))
    number = github.open_pull(head := github.commit("main", files))
    assert bot.check(head)["conclusion"] == "neutral"
    assert "more than 64 MiB" in bot.report(number)
