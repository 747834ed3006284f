"""Status 1 means that a rule is wrong, so nothing else may end with it."""

import os
import signal
import subprocess
import sys

import pytest

_COMMAND = """
import os, signal, time
import shardbot.cli.review
from rich.console import Console

def read_change(*arguments, **keywords):
    {body}

shardbot.cli.review.read_change = read_change
shardbot.cli.main()
"""


def diff(body, *flags, stdout=subprocess.PIPE):
    return subprocess.run(
        [sys.executable, "-c", _COMMAND.format(body=body), "diff", "--base", "main", *flags],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
        check=False,
    )


def test_ctrl_c_exits_130():
    done = diff("os.kill(os.getpid(), signal.SIGINT); time.sleep(60)")
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize("flags", [(), ("-v",)])
def test_an_error_of_our_own_exits_3_with_one_line_and_a_traceback_on_request(flags):
    done = diff("raise ValueError('two\\nlines')", *flags)
    first, *rest = done.stderr.splitlines()
    assert done.returncode == 3 and "shardbot itself failed: ValueError: two lines" in first
    assert rest[:1] == (["Traceback (most recent call last):"] if flags else [])


def test_a_reader_that_leaves_is_no_verdict():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        assert diff("Console().print('report')", stdout=closed).returncode == 141
