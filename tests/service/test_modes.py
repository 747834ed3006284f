"""Conversations under other settings than the usual ones, and what `serve` refuses to start with."""

import subprocess
import sys

import pytest

from tests.builds.index import Index, cut_nightly
from tests.service.pulls import commit, open_pull, scripted_service
from tests.standin.service import environment, free_port


def test_by_default_the_check_is_never_worse_than_neutral(github, tmp_path):
    with scripted_service(github, tmp_path, mode="", undecided="action_required") as bot:
        number, head = open_pull(github, "wrong amax")
        check = bot.check(head)
        assert (check["conclusion"], check["annotations"][0]["annotation_level"]) == ("neutral", "warning")
        assert "Would block" in bot.report(number)
        assert bot.check(open_pull(github, "undecided")[1])["conclusion"] == "neutral"


def test_outsiders_may_be_let_run_but_not_flood_the_bot(github, tmp_path):
    settings = {"outsiders": "run", "commands_per_hour": 2, "name": "meshbot", "undecided": "action_required"}
    with scripted_service(github, tmp_path, **settings) as bot:
        number, head = open_pull(github, "undecided", author="outsider")
        assert (bot.check(head)["name"], bot.check(head)["conclusion"]) == ("meshbot", "action_required")
        assert "does not import" in bot.report(number)
        replies = [bot.ask(number, "@meshbot help", by="outsider") for _ in range(3)]
        assert ["more than 2 commands" in reply for reply in replies] == [False, False, True]
        since = len(github.exchanges)
        for _ in range(10):
            github.comment(number, "@meshbot validate", by="outsider")
        bot.settle()
        assert github.exchanges[since:] == []
        assert "@meshbot waive" in bot.ask(number, "@meshbot help")


def test_the_nightly_nearest_to_the_merge_base_is_used_and_none_near_enough_is_not_validated(github, tmp_path):
    history = [github.git("rev-parse", "main")]
    for step in range(12):
        history.append(github.commit(history[-1], {"README.md": str(step)}))
    github.set_branch("main", history[-1])
    with Index(tmp_path / "index") as index:
        for day in (1, 4, 7):
            index.publish(f"2.14.0.dev2026010{day}", cut_nightly(github.git, history[day]))
        build = {"build_source": "nightly", "build_index_url": index.url, "build_max_distance": 2}
        with scripted_service(github, tmp_path, cache=tmp_path / "cache", **build) as bot:
            script = "run import torch; print('imported', torch.__version__)"
            report = bot.report(github.open_pull(commit(github, script, parent=history[5])))
            assert "torch 2.14.0.dev20260104 from the package index, 1 commit behind the merge base" in report
            assert "imported 2.14.0.dev20260104" in report

            number, head = open_pull(github)
            assert bot.check(head)["conclusion"] == "neutral"
            assert "Not validated" in bot.report(number)
            assert "2.14.0.dev20260107, is 5 commits from the merge base" in bot.report(number)


@pytest.mark.parametrize(
    ("command", "settings", "cause"),
    [
        ("serve", {"app_id": ""}, "SHARDBOT_APP_ID"),
        ("serve", {"webhook_secret": ""}, "SHARDBOT_WEBHOOK_SECRET"),
        ("serve", {"sandbox": "on"}, "bubblewrap is not installed"),
        ("serve", {"device": "cuda:99"}, "no /dev/nvidia99"),
        ("worker", {}, "PostgreSQL"),
        ("worker", {"database_url": "postgresql://bot:hush@127.0.0.1:{port}/x"}, "cannot use the database"),
    ],
)
def test_a_wrong_set_up_is_refused_in_one_line(github, tmp_path, command, settings, cause):
    settings = {name: value.format(port=free_port()) for name, value in settings.items()}
    env = environment(
        github.settings() | {"state_dir": tmp_path, "sandbox": "off", "port": 0, "metrics_port": 0} | settings
    )
    command = [sys.executable, "-m", "shardbot", command]
    done = subprocess.run(command, env=env | {"PATH": ""}, capture_output=True, text=True, timeout=120)
    [line] = done.stderr.splitlines()
    assert done.returncode == 2
    assert cause in line
    assert "hush" not in line
