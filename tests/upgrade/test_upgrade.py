"""This version, started on what earlier releases left behind. `record.py` says what is in the recordings."""

import base64
import contextlib
import gzip
import itertools
import json
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest

from shardbot.actions.upgrade import recover
from shardbot.actions.workflow import Workflow
from shardbot.github.client import Client
from shardbot.github.connection import TokenConnection
from shardbot.settings import Settings
from tests.actions.runner import Actions, scripted_actions
from tests.gate.conftest import says
from tests.service.needs import Postgres
from tests.service.pulls import push, scripted_service
from tests.standin import StandIn

RELEASES = ("7ea7c13", "eb256d7")
WAIVED, BLOCKED, FOUND_BY_COMMAND, UNDECIDED, TOP, UNDER_WAY = range(1, 7)


@contextlib.contextmanager
def restored(release, name, folder):
    """The stand-in as it was, and the SQL that restores the database with its times moved up to now."""
    recording = json.loads(gzip.decompress(Path(__file__).with_name(f"{release}-{name}.json.gz").read_bytes()))
    (bundle := folder / "bundle").write_bytes(base64.b64decode(recording["bundle"]))
    subprocess.run(["git", "clone", "--quiet", "--mirror", bundle, folder / "origin"], check=True)
    since = time.time() - recording["at"]
    schema = "public." if name == "postgresql" else ""
    later = "".join(
        f"UPDATE {schema}shardbot_{it} SET created_at = created_at + {since};" for it in ("runs", "requests")
    )
    with StandIn(folder / "origin") as github:
        github.pulls = {pull["number"]: pull for pull in recording["pulls"]}
        github.comments, github.check_runs = ({it["id"]: it for it in recording[k]} for k in ("comments", "check_runs"))
        github.ids = itertools.count(5000)
        add_ghstacks_branches(github)
        yield github, f"{recording['sql']}\n{later}"


def add_ghstacks_branches(github):
    """The recordings leave them out, since those releases read a stack from its descriptions."""
    orig = "main"
    for number in (UNDECIDED, TOP):
        github.pulls[number]["head"]["ref"] = f"gh/me/{number}/head"
        orig = github.commit(orig, {}, message=f"Pull-Request: https://github.com/{github.repository}/pull/{number}")
        github.set_branch(f"gh/me/{number}/orig", orig)


def head(github, number):
    return github.pulls[number]["head"]["sha"]


def assert_waiver_and_command_outlast_a_push(github, bot):
    assert bot.check(push(github, WAIVED, "wrong amax", "rule S(7) -> R"))["conclusion"] == "success"
    assert bot.check(push(github, WAIVED, "cause a-new-id", "wrong amax"))["conclusion"] == "success"
    assert "agreed in" in bot.report(WAIVED)
    check = bot.check(push(github, WAIVED, "cause id-amax", "wrong amax", "wrong prod"))
    assert (says(check, "Blocked", "prod"), says(check, "amax")) == (True, False)
    assert says(bot.check(push(github, FOUND_BY_COMMAND, "hidden prod")), "Blocked", "prod")


@pytest.mark.parametrize(
    ("release", "kind", "moves"),
    [*itertools.product(RELEASES, ["sqlite", "postgresql"], [False]), ("eb256d7", "sqlite", True)],
)
def test_a_waiver_a_stored_report_and_a_job_under_way_survive(tmp_path, release, kind, moves):
    """With `moves`, the operator also goes over to PostgreSQL."""
    with restored(release, kind, tmp_path) as (github, sql), contextlib.ExitStack() as stack:
        if kind == "sqlite":
            url = stack.enter_context(Postgres()).url if moves else ""
            (tmp_path / "state").mkdir()
            with contextlib.closing(sqlite3.connect(tmp_path / "state/jobs.sqlite")) as database:
                database.executescript(sql)
        else:
            url = (server := stack.enter_context(Postgres())).url
            server.run("psql", "--set=ON_ERROR_STOP=1", stdin=sql)
        assert github.check_on(head(github, UNDER_WAY))["conclusion"] is None
        bot = stack.enter_context(scripted_service(github, tmp_path, database_url=url))

        bot.until(lambda: github.checks_on(head(github, UNDER_WAY))[-1]["conclusion"])
        assert says(bot.check(head(github, UNDER_WAY)), "Blocked", "mm")
        assert '"run started"' not in bot.log()
        token = github.check_on(head(github, BLOCKED))["details_url"].rpartition("/")[2]
        assert "aten.cumsum.default" in bot.request(f"/reports/{token}")[1]
        assert "is waived" in bot.ask(BLOCKED, "@shardbot waive id-cumsum on purpose")
        assert bot.check(head(github, BLOCKED))["conclusion"] == "success"
        bot.until(lambda: says(github.checks_on(head(github, TOP))[-1], "Not validated", f"#{UNDECIDED}"))
        assert_waiver_and_command_outlast_a_push(github, bot)
        assert '"level": "error"' not in bot.log()


@pytest.mark.parametrize("release", RELEASES)
def test_what_actions_left_in_comments_and_checks_survives(tmp_path, release):
    with restored(release, "actions", tmp_path) as (github, _), scripted_actions(tmp_path):
        client = Client(TokenConnection(github.url, github.issue_token()), github.repository)
        [waiver] = recover(Workflow(Settings(), client, 1, 1, ""), client.pull(WAIVED), None).memory.waivers
        assert (waiver.by, waiver.reason, waiver.finding) == ("maintainer", "agreed in *review*", "id-amax")
        assert {fault.op for fault in waiver.covers} == {"aten.amax.default", "aten.max.dim"}
        bot = Actions(github, tmp_path)
        assert_waiver_and_command_outlast_a_push(github, bot)

        github.comment(BLOCKED, "@shardbot validate")
        bot.waiting.pop().job("publish")  # With no report, as when the review job runs out of time.
        assert says(bot.check(head(github, BLOCKED)), "Blocked", "cumsum")
        github.change_pull(TOP, "reopened")
        assert says(bot.check(head(github, TOP)), "Not validated", f"#{UNDECIDED}")
