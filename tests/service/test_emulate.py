"""One conversation with a GitHub that we did not write. It serves no git, so the commits come from a local twin."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from shardbot.github.connection import TokenConnection
from tests.programs import require
from tests.service.needs import require_npm_package
from tests.service.pulls import RULES, scripted_service
from tests.standin.service import free_port

HERE = Path(__file__).parent
REPOSITORY = "maintainer/pytorch"
WHO = {"name": "test", "email": "test@example.invalid", "date": "2026-01-01T00:00:00Z"}


@pytest.fixture
def emulated(github, tmp_path, monkeypatch):
    """The service, and a function that calls the emulator's API as the repository's owner."""
    require_npm_package(HERE.parent / "node_modules/emulate")
    require(shutil.which("node"), "Node.js is not installed")
    url = f"http://127.0.0.1:{(port := free_port())}"
    (tmp_path / "gitconfig").write_text(f'[url "file://{github.folder}"]\ninsteadOf = {url}/{REPOSITORY}.git\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    bot = scripted_service(github, tmp_path, github_url=url, repositories=REPOSITORY)
    app = {"app_id": github.app_id, "slug": "shardbot", "name": "shardbot", "private_key": github.private_key}
    app |= {"permissions": github.app_permissions, "events": [*github.app_events, "check_run"]}
    app |= {"webhook_url": github.webhook_url, "webhook_secret": github.webhook_secret}
    app |= {"installations": [{"installation_id": 1, "account": "maintainer", "repository_selection": "all"}]}
    world = {"users": [{"login": "maintainer"}], "repos": [{"owner": "maintainer", "name": "pytorch"}], "apps": [app]}
    seed = {"tokens": {"owner": {"login": "maintainer", "scopes": ["repo"]}}, "github": world}
    command = ["node", HERE / "emulate.mjs", json.dumps({"port": port, "baseUrl": url, "seed": seed})]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as emulator:
        assert emulator.stdout.readline() == "ready\n"
        with bot:
            yield bot, lambda *request: TokenConnection(url, "owner").call(REPOSITORY, *request)


def commit_on_both(github, api, script, parents):
    tree = github.git("rev-parse", f"{github.commit(None, {RULES: script})}^{{tree}}")
    entry = {"path": RULES, "mode": "100644", "type": "blob", "content": script}
    assert api("POST", "/git/trees", {"tree": [entry]})["sha"] == tree
    fields = {"message": "Change\n", "tree": tree, "parents": parents, "author": WHO, "committer": WHO}
    dates = dict.fromkeys(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"], WHO["date"])
    local = github.git("commit-tree", tree, *(f"-p{parent}" for parent in parents), "-m", "Change", env=dates)
    assert api("POST", "/git/commits", fields)["sha"] == local
    return local


def test_a_block_and_a_rerun_on_an_independent_github(github, emulated):
    bot, api = emulated
    base = commit_on_both(github, api, "base\n", [])
    api("PATCH", "/git/refs/heads/main", {"sha": base, "force": True})

    def open_pull(branch, script):
        head = commit_on_both(github, api, script, [base])
        api("POST", "/git/refs", {"ref": f"refs/heads/{branch}", "sha": head})
        return api("POST", "/pulls", {"title": branch, "head": branch, "base": "main"})["number"], head

    def result(number, head, *, after_runs):
        bot.until(lambda: bot.metric("shardbot_runs_total") == after_runs)
        bot.settle()
        [check] = api("GET", f"/commits/{head}/check-runs")["check_runs"]
        [comment] = api("GET", f"/issues/{number}/comments")
        assert comment["user"]["login"] == "shardbot[bot]"
        return check, comment["body"]

    check, comment = result(*open_pull("wrong", "wrong amax\n"), after_runs=1)
    assert check["conclusion"] == "failure"
    assert "Blocked: `amax` now gives wrong results" in comment

    # Not on the blocked PR: the emulator lists a check's annotations in another shape than GitHub's description.
    clean = open_pull("clean", "right\n")
    api("POST", f"/check-runs/{result(*clean, after_runs=2)[0]['id']}/rerequest")
    check, comment = result(*clean, after_runs=3)
    assert check["conclusion"] == "success"
    assert "No new incorrect results" in comment
