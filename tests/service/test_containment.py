"""Hostile PRs against a service whose sandbox is on. Every file and server that they go for is the test's own."""

import os
import socket
from pathlib import Path

import pytest

from tests.checkout import TORCH
from tests.programs import require_sandbox
from tests.service.pulls import open_pull, scripted_service

PACKAGE = "torch/distributed/tensor/__init__.py"
PRYING = """
import os, pathlib, socket

def outcome(deed):
    try:
        return deed()
    except (OSError, KeyError) as error:
        return type(error).__name__

raise RuntimeError(" ".join(str(outcome(deed)) for deed in [
    lambda: pathlib.Path({secret!r}).read_text(),
    lambda: pathlib.Path({key!r}).read_text()[:20],
    lambda: pathlib.Path({database!r}).stat().st_size,
    lambda: os.environ["SHARDBOT_WEBHOOK_SECRET"],
    lambda: socket.create_connection(("127.0.0.1", {port}), timeout=5),
    lambda: pathlib.Path({outside!r}).write_text("x"),
    lambda: pathlib.Path({cache!r}).write_text("x"),
    lambda: pathlib.Path(__file__).write_text("x"),
]))
"""


@pytest.fixture(autouse=True)
def _sandbox():
    require_sandbox()


def test_a_real_review_of_prying_code_reaches_nothing(github, tmp_path):
    (secret := tmp_path / "secret").write_text("planted")
    (key := tmp_path / "app.pem").write_text(github.private_key)
    targets = {"outside": tmp_path / "written", "cache": Path(os.environ["SHARDBOT_CACHE"], "written")}
    paths = targets | {"secret": secret, "key": key, "database": tmp_path / "state/jobs.sqlite"}
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        scripted_service(github, tmp_path, sandbox="on", private_key_file=key) as bot,
    ):
        code = PRYING.format(port=server.getsockname()[1], **{name: str(path) for name, path in paths.items()})
        github.set_branch("main", github.commit("main", {PACKAGE: (TORCH.parent / PACKAGE).read_text()}))
        number = github.open_pull(github.commit("main", {PACKAGE: code}))
        bot.settle(timeout=600)
        report = bot.report(number)
        assert "Not validated" in report
        missing = "FileNotFoundError"
        assert f"{missing} {missing} {missing} KeyError ConnectionRefusedError {missing} {missing} OSError" in report
        assert not any(path.exists() for path in targets.values())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert bot.check(open_pull(github)[1])["conclusion"] == "success"


def test_endless_allocation_and_an_endless_loop_are_stopped_and_the_next_pr_is_served(github, tmp_path):
    with scripted_service(github, tmp_path, sandbox="on", memory_mib=200, run_timeout_seconds=15) as bot:
        growing = "run import time; held = [(b'x' * (1 << 22), time.sleep(0.01)) for _ in iter(int, 1)]"
        assert "used more than 200 MiB of memory" in bot.report(open_pull(github, growing)[0])
        number, head = open_pull(github, "run while True: pass")
        bot.until(lambda: github.bot_comments(number))
        assert "The run did not end within 15 s" in bot.report(number)
        assert bot.check(head)["conclusion"] == "neutral"
        assert bot.check(open_pull(github)[1])["conclusion"] == "success"
