"""The service's rules, as functions from values to values."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from shardbot.github.records import Pull
from shardbot.review.verdict import decide, merge_parts
from shardbot.runner.cache import digest
from shardbot.service.records import Device, Run
from shardbot_validator.report import Report

OPS_PER_PART = 40  # Each part imports torch twice, which costs about as much as checking this many ops.


def fingerprint(pull: Pull | None) -> str:
    """Changes when a look at the PR could end differently, comments aside."""
    if pull is None or pull.state == "closed":
        return ""
    return digest(pull.head.sha, pull.base.ref, pull.base.sha, pull.draft, pull.below)


def wants_gpu(setting: str, *, known: Collection[Device]) -> bool:
    return setting.startswith("cuda") or (setting == "auto" and "cuda" in known)


def choose_device(setting: str, *, known: Collection[Device], alive: Collection[Device], fall_back: bool) -> Device:
    """Where runs go, given the devices of the workers ever seen and of those that are up."""
    falls_back = fall_back and "cuda" not in alive and "cpu" in alive
    return "cuda" if wants_gpu(setting, known=known) and not falls_back else "cpu"


def count_parts(*, ops: int, workers: int) -> int:
    return max(1, min(workers, math.ceil(ops / OPS_PER_PART)))


def whole_report(run: Run, parts: Sequence[tuple[Report, Device | None]], *, wanted_gpu: bool) -> Report:
    report = merge_parts([report for report, _ in parts], xfails_block=run.order.options.xfails_block)
    if wanted_gpu and any(device == "cpu" for _, device in parts):
        return replace(report, notes=[*report.notes, "No GPU worker was up, so this ran on CPU."])
    return report


def gate_report(runs: Sequence[Run], *, xfails_block: bool) -> tuple[Run, Report] | None:
    """What the check rests on, given the runs at one pair of commits, oldest first.

    That is the latest full run that could tell. Any run can add a block, and only a later full run that checked the
    same op can take one away.
    """
    ended = [(run, run.report) for run in runs if run.report]
    full = [(run, report) for run, report in ended if run.order.full]
    decided = [(run, report) for run, report in full if report.verdict != "undecided"]
    blocked = [(run, report) for run, report in ended if report.verdict == "fail"]
    if not (full or blocked):
        return None
    chosen, report = (decided or full or blocked)[-1]
    checked = {op.op for op in report.ops if op.not_checked is None}
    for run, other in blocked:
        known = {(f.op, f.rule) for f in report.findings if f.blocking}
        extra = [f for f in other.findings if f.blocking and (f.op, f.rule) not in known]
        if extra := [f for f in extra if not (run.order.full and f.op in checked)]:
            rows = {op.op: op for op in report.ops} | {op.op: op for op in other.ops if op.op in {f.op for f in extra}}
            joined = replace(report, findings=report.findings + extra, ops=list(rows.values()))
            report = decide(joined, xfails_block=xfails_block)
    return chosen, report
