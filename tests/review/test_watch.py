import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time

import psutil

from tests.checkout import Checkout
from tests.command import MATH_OPS, RIGHT_AMIN, WRONG_AMIN, shardbot


def test_each_save_is_answered_and_an_interrupt_leaves_nothing(tmp_path):
    checkout, out, scratch = Checkout(tmp_path / "pytorch"), tmp_path / "report.json", tmp_path / "scratch"
    scratch.mkdir()

    def answer(verdict):
        deadline = time.monotonic() + 600
        while watching.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, ValueError):
                if (report := json.loads(out.read_text()))["verdict"] == verdict:
                    return report
            time.sleep(0.1)
        raise AssertionError(f"no {verdict}")

    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    options = ["--repo", checkout.root, "--base", "HEAD", "--budget", "1", "--incorrect-only", "--json", out]
    command = [sys.executable, "-m", "shardbot", "diff", "--watch", *options]
    env = os.environ | {"TMPDIR": str(scratch)}
    heeds_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, preexec_fn=heeds_ctrl_c) as watching:
        try:
            assert any(found["blocking"] for found in answer("fail")["findings"])
            checkout.edit(MATH_OPS, WRONG_AMIN, "aten.amin.default: (")
            assert f"of {MATH_OPS} does not parse" in answer("undecided")["undecided_because"]
            checkout.edit(MATH_OPS, "aten.amin.default: (", 'aten.amin.default: "avg"')
            answer("fail")
            started = psutil.Process(watching.pid).children(recursive=True)
        finally:
            watching.send_signal(signal.SIGINT)
        printed, _ = watching.communicate()
    assert "that failed last time still fail" in printed
    assert watching.returncode == 128 + signal.SIGINT
    assert started
    assert all(own.status() == psutil.STATUS_ZOMBIE for own in psutil.wait_procs(started, timeout=5)[1])
    assert not list(scratch.iterdir())


def test_it_follows_only_the_working_tree():
    ran = shardbot("diff", "--watch", "--base", "HEAD", "--head", "HEAD")
    assert (ran.status, "takes no --head" in ran.stderr) == (2, True)
