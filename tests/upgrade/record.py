"""Records what an earlier release leaves behind, by running it. From a checkout of that commit:

    PYTHONPATH=bot:validator:. python PATH/TO/THIS/FILE COMMIT

Each recording has the stand-in's repository and state, and the service's database as SQL.
"""

import base64
import contextlib
import gzip
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from shardbot.review import diff
from tests.actions.runner import Run
from tests.service import scripted
from tests.service.needs import Postgres
from tests.service.pulls import RULES, commit, open_pull, scripted_service
from tests.standin import StandIn


def converse(github, settle):
    """PR 1 has a waiver, 2 a block, and 3 a block that a command found. 5 is green above 4, which is undecided."""
    for script in (["wrong amax"], ["wrong cumsum"], ["hidden prod"]):
        open_pull(github, *script)
        settle()
    for number, line in ((1, "waive id-amax agreed in *review*"), (3, "validate prod")):
        github.comment(number, f"@shardbot {line}")
        settle()
    lower = commit(github, "undecided")
    for number, base, head in ((4, "main", lower), (5, lower, github.commit(lower, {"README.md": "top"}))):
        github.set_branch(f"gh/me/{number}/base", base)
        github.open_pull(head, base=f"gh/me/{number}/base", body="* #5\n* #4")
        settle()


def with_service(github, folder, **settings):
    with scripted_service(github, folder, **settings) as bot:
        converse(github, bot.settle)
        started = bot.log().count("review started")
        open_pull(github, "sleep 2", "wrong mm")
        bot.until(lambda: bot.log().count("review started") > started)
        bot.kill()


def sqlite(github, folder):
    with_service(github, folder)
    return "\n".join(sqlite3.connect(folder / "state/jobs.sqlite").iterdump())


def postgresql(github, folder):
    with Postgres() as server:
        with_service(github, folder, database_url=server.url)
        command = [Path(server._pg_ctl).resolve().with_name("pg_dump"), "--no-owner", "--inserts", server.url]
        dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return "".join(line for line in dump.splitlines(keepends=True) if not line.startswith("\\"))


def actions(github, folder):
    def with_a_second_op_and_rule(change, options, host):
        report = scripted.diff_change(change, options, host)
        more = [replace(it, op="aten.max.dim", rule="S(1) -> R") for it in report.findings if it.id == "id-amax"]
        return replace(report, findings=report.findings + more)

    diff.diff_change = with_a_second_op_and_rule
    converse(github, lambda: Run(folder, github=github, settings="sandbox = false\nmode = 'blocking'").all())


@contextlib.contextmanager
def new_github(folder):
    subprocess.run(["git", "init", "-q", "-b", "main", folder], check=True)
    with StandIn(folder) as github:
        github.set_branch("main", github.commit(None, {RULES: ""}))
        yield github


if __name__ == "__main__":
    for record in (sqlite, postgresql, actions):
        with tempfile.TemporaryDirectory() as scratch, new_github(Path(scratch, "origin")) as github:
            recording = {"sql": record(github, Path(scratch)), "at": time.time()}
            github.git("bundle", "create", bundle := Path(scratch, "bundle"), "--all")
            recording["bundle"] = base64.b64encode(bundle.read_bytes()).decode()
            recording |= {name: list(getattr(github, name).values()) for name in ("pulls", "comments", "check_runs")}
        Path(__file__).with_name(f"{sys.argv[1]}-{record.__name__}.json.gz").write_bytes(
            gzip.compress(json.dumps(recording).encode())
        )
