"""`shardbot` with a quick review in place of the real one: it does what the PR's `rules.py` says, line by line.

wrong OP        a new wrong rule            hidden OP     one that shows only when OP is asked for by name
ops N           N more affected ops         says TEXT     the detail of each finding
wait FILE       until that file exists      undecided     the head does not import
raise           the job fails               die           the worker is killed
sleep SECONDS   the review takes that long
garble          the report is malformed     run CODE      Python, started as a tree's code would be

A PR that changes a DTensor file whose name starts with `_`, as most real ones do, gets the real review.
"""

import os
import signal
import sys
import time
from pathlib import Path

from shardbot import machine
from shardbot.cli import main
from shardbot.errors import Cancelled, UsageError
from shardbot.review import diff
from shardbot.review.verdict import decide
from shardbot.trees.changes import DTENSOR
from shardbot_validator.report import Report, Run
from shardbot_validator.report.rules import Counts, Finding, OpResult, SourceLine
from tests.service.pulls import RULES


def _said(files, verb):
    lines = (line.partition(" ") for line in files.get(RULES, b"").decode().splitlines())
    return [rest for first, _, rest in lines if first == verb]


def affected_ops(change, options, host):
    if "sqeeze" in options.ops:
        raise UsageError("unknown op 'sqeeze'; did you mean squeeze?")
    more = [f"op{index}" for count in _said(change.head, "ops") for index in range(int(count))]
    return list(options.ops) or sorted({"squeeze", *_said(change.head, "wrong"), *more})


def diff_change(change, options, host):
    head, notes = change.head, [f"Options: {options.dtype} {options.world_size} {options.max_samples}"]
    notes += [f"Worker {os.getpid()}", f"Read: {' '.join(sorted(Path(path).stem for path in head))}"]
    for file in _said(head, "wait"):
        Path(f"{file}.started-by-{os.getpid()}").touch()
        while not Path(file).exists():
            if host.cancelled.wait(0.05):
                raise Cancelled
    time.sleep(sum(map(float, _said(head, "sleep"))))
    notes += [_run(code, host) for code in _said(head, "run")]
    if _said(head, "raise"):
        raise RuntimeError("scripted failure")
    if _said(head, "die"):
        os.kill(os.getpid(), signal.SIGKILL)
    ops = affected_ops(change, options, host)[options.part[0] :: options.part[1]]
    wrong = {*_said(head, "wrong"), *(_said(head, "hidden") if options.ops else ())} - {*_said(change.base, "wrong")}
    if _said(head, "undecided"):
        ops = []
    findings = [
        Finding(
            id=f"id-{op}",
            op=f"aten.{op}.default",
            kind="incorrect",
            rule="S(0) -> S(0)",
            change="new",
            blocking=True,
            detail="".join(_said(head, "says")),
            source=SourceLine(RULES, line),
        )
        for line, op in enumerate(ops, 1)
        if op in wrong
    ]
    report = Report(
        verdict="pass",
        undecided_because="the head does not import" if _said(head, "undecided") else None,
        run=Run(command="diff", base=change.base_commit, head=change.head_commit, device=options.device),
        ops=[OpResult(op=f"aten.{op}.default", correct=7, incorrect=int(op in wrong), base=Counts()) for op in ops],
        findings=findings,
        notes=[7] if _said(head, "garble") else notes,
    )
    return decide(report)


def _run(code, host):
    readable = [Path(sys.prefix), Path(sys.base_prefix)]
    with host.launcher([host.python, "-c", code], env={}, readable=readable) as process:
        while process.poll() is None:
            if host.cancelled.wait(0.05):
                raise Cancelled
        return f"Printed: {(process.stdout.read() + process.stderr.read()).decode()[-300:]}"


def _either(scripted, real):
    def review(change, options, host):
        is_real = any(path.startswith(DTENSOR) and path.rpartition("/")[2].startswith("_") for path in change.changed)
        return (real if is_real else scripted)(change, options, host)

    return review


if __name__ == "__main__":
    diff.affected_ops = _either(affected_ops, diff.affected_ops)
    diff.diff_change = _either(diff_change, diff.diff_change)
    machine.gpus = lambda: [int(gpu) for gpu in os.environ.get("SCRIPTED_GPUS", "").split()]
    main(prog_name="shardbot")
