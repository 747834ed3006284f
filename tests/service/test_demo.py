"""The demo is also the whole conversation with nothing scripted: real torch, real xfail tests, the real sandbox."""

import re
import subprocess
import sys

from tests.standin.service import ROOT


def test_the_demo_blocks_a_wrong_rule_answers_a_command_and_passes_the_fix():
    done = subprocess.run([sys.executable, "-m", "demo"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    blocked, reply, fixed = done.stdout.split("==>")[-3:]
    assert re.search(r"Blocked: `amin`.* now gives? wrong values", blocked)
    assert all(words in blocked for words in ("unexpected success", "unbacked-symint", "```diff", "MISMATCH"))
    assert re.search(r"hardsigmoid\n\+ +P\(max", blocked)
    assert re.search(r"flip\n- +P\(sum", blocked)
    assert "| `amax` |" in reply
    assert "No new incorrect results" in fixed
    assert "no xfail edits needed" in fixed
    assert len(set(re.findall(r"Comment (\d+)", blocked + fixed))) == 1
