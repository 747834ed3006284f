"""Runs the real command, and the repros that it writes."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from shardbot.trees.changes import read_change
from shardbot.trees.overlay import Build, lay_out

MATH_OPS = "torch/distributed/tensor/_ops/_math_ops.py"
RIGHT_AMIN, WRONG_AMIN = 'aten.amin.default: "min"', 'aten.amin.default: "max"'


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    report: dict

    def findings(self, **wanted):
        return [finding for finding in self.report["findings"] if wanted.items() <= finding.items()]

    @property
    def ops(self):
        return {op["op"]: op for op in self.report["ops"]}


def shardbot(*arguments, **env):
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        command = [sys.executable, "-m", "shardbot", *arguments, "--json", report]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=False)
        return Ran(done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else {})


def run_script(source, checkout=None):
    """On the installed torch, or under a checkout's working tree."""
    files = read_change(checkout.root, "HEAD", None).head if checkout else {}
    with lay_out(Build.of(sys.executable), files) as tree:
        (script := tree.root / "repro.py").write_text(source)
        command, env = [sys.executable, script], os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run(command, capture_output=True, text=True, env=env, check=False)


def run_repro(finding, checkout=None):
    """Its exit status and output."""
    done = run_script(finding["repro"], checkout)
    return done.returncode, done.stdout
