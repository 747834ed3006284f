"""`shardbot` with a quick review in place of the real one: it does what the PR's `rules.py` says, line by line.

wrong OP        a new wrong rule            hidden OP     one that shows only when OP is asked for by name
ops N           N more affected ops         says TEXT     the detail of each finding
wait FILE       until that file exists      undecided     the head does not import
raise           the job fails               die           the worker is killed
sleep SECONDS   the review takes that long  linger FILE   as wait, once its faults are confirmed
cause ID        the ID of every finding     loses OP      a rule that the base had
garble          the report is malformed     run CODE      Python, started as a tree's code would be
rule TEXT       the rule of each finding    unused        DTensor does not use what was edited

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
from shardbot.reports.verdict import decide
from shardbot.review import diff
from shardbot_validator.protocol.checked_code import DTENSOR
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.report.findings import Counts, Finding, OpResult, RuleChange, SourceLine
from tests.service.pulls import RULES

RULE = "S(0) -> S(0)"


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
    notes += [f"Budget {options.budget}, jobs {host.jobs}"]
    notes += [f"Worker {os.getpid()}", f"Read: {' '.join(sorted(Path(path).stem for path in head))}"]
    _wait_for(_said(head, "wait"), host)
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
            id="".join(_said(head, "cause")) or f"id-{op}",
            op=f"aten.{op}.default",
            kind="incorrect",
            rule="".join(_said(head, "rule")) or RULE,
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
        concerns_dtensor=not _said(head, "unused"),
        rule_changes=[
            RuleChange(
                id=f"lost-{op}", op=f"aten.{op}.default", rule=RULE, change="lost", blocking=options.losses_block
            )
            for op in _said(head, "loses")
        ],
        notes=[7] if _said(head, "garble") else notes,
    )
    if findings:
        host.found(decide(report))
    _wait_for(_said(head, "linger"), host)
    return decide(report)


def _wait_for(files, host):
    for file in files:
        Path(f"{file}.started-by-{os.getpid()}").touch()
        while not Path(file).exists():
            if host.cancelled.wait(0.05):
                raise Cancelled


def _set_clock_back_by(file):
    """As many seconds as the file has bytes."""
    real = time.time
    time.time = lambda: real() - file.stat().st_size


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
    if "SCRIPTED_CLOCK" in os.environ:
        _set_clock_back_by(Path(os.environ["SCRIPTED_CLOCK"]))
    main(prog_name="shardbot")
