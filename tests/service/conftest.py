import contextlib
import os
import subprocess

import pytest

from tests.service.needs import Postgres
from tests.service.pulls import Pause, scripted_service
from tests.standin import StandIn, openapi


@contextlib.contextmanager
def tiny_github(folder):
    """A stand-in with a tiny repository. Afterwards, all that was said to it is held to GitHub's description."""
    subprocess.run(["git", "init", "-q", "-b", "main", folder], check=True)
    with StandIn(folder) as github:
        github.set_branch("main", github.commit(None, {"torch/distributed/tensor/rules.py": "", "README.md": ""}))
        yield github
    if openapi.DESCRIPTION.exists() or os.environ.get("CI") == "true":
        assert {problem for exchange in github.exchanges for problem in openapi.violations(exchange)} == set()


@pytest.fixture(scope="module")
def github(tmp_path_factory):
    with tiny_github(tmp_path_factory.mktemp("origin")) as github:
        yield github


@pytest.fixture(scope="module")
def bot(github, tmp_path_factory):
    """One `shardbot serve` for a whole file of conversations: blocking, on SQLite, with the scripted review."""
    with scripted_service(github, tmp_path_factory.mktemp("bot"), commands_per_hour=1000) as bot:
        yield bot
    assert '"level": "error"' not in bot.log()


@pytest.fixture
def pause(tmp_path):
    yield (pause := Pause(tmp_path))
    pause.end()


@pytest.fixture
def postgres():
    with Postgres() as postgres:
        yield postgres
