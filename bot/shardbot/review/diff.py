"""`shardbot diff`: what a change does to the sharding rules and the xfail lists."""

import contextlib
import time
from contextlib import AbstractContextManager
from dataclasses import replace

from shardbot.options import Options
from shardbot.review.comparison import Compared, Comparer
from shardbot.review.lines import unreached_lines
from shardbot.review.pair import Pair, Plan, pair_of_builds, pair_of_commits
from shardbot.review.selection import crash_notes, device_name, in_part, rows_for_empty, scope_of
from shardbot.review.verdict import decide
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import Change
from shardbot.xfails import compare_xfails
from shardbot_validator.names import family, packet
from shardbot_validator.report import Report, Run
from shardbot_validator.report.rules import OpResult

_STOPPED = "stopped at the first blocking finding"


def _compare_ops(pair: Pair, plan: Plan, comparer: Comparer, options: Options, host: Host) -> dict[str, Compared]:
    """Leaves out the ops that turn out never to execute the changed part of the core."""
    affected = plan.affected
    ops = in_part([*affected.ops, *plan.maybe], options)
    calls = pair.calls(ops, plan.named)

    def compare(op: str) -> Compared | None:
        recorded = calls.get(family(op), [])
        try:
            if op in affected.ops or affected.core_entries is None:
                return comparer.compare(op, recorded)
            baseline = comparer.baseline(op, recorded)
            if affected.reaches_core(baseline.survey.executed):
                return comparer.compare(op, recorded, baseline)
        except TaskFailed as failure:
            return Compared(OpResult(op=op, not_checked=str(failure)))
        return None

    done: dict[str, Compared | None] = {op: Compared(OpResult(op=op, not_checked=_STOPPED)) for op in ops}
    with contextlib.closing(each_done(compare, ops, "Comparing ops", host)) as results:
        for op, result in results:
            done[op] = result
            if options.fail_fast and result and any(finding.blocking for finding in result.findings):
                break
    return {op: result for op, result in sorted(done.items()) if result}


def _review(pair: Pair, report: Report, options: Options, host: Host) -> Report:
    scope = scope_of(options, pair.head_registry)
    plan = pair.plan(options)
    affected = plan.affected
    comparer = Comparer(
        base=pair.base,
        head=pair.head,
        base_registry=pair.base_registry,
        head_registry=pair.head_registry,
        scope=scope,
        cache=Cache(host.cache),
        fail_fast=options.fail_fast,
        through=affected.through,
    )
    done = _compare_ops(pair, plan, comparer, options, host)
    required = {op: packet(op) for op in affected.own} | plan.named.ops
    if affected.core and done and all(result.row.not_checked for result in done.values()):
        required = dict.fromkeys(done, "every op")
    rows = [
        replace(result.row, why=affected.ops.get(op, affected.core), required_by=required.get(op))
        for op, result in done.items()
    ]
    run = replace(
        report.run,
        torch=pair.head_registry.torch,
        device=device_name(scope, pair.head_registry),
        op_seconds={op: result.seconds for op, result in done.items()},
    )
    report = replace(
        report,
        run=run if pair.change else replace(run, base=pair.base_registry.torch, head=pair.head_registry.torch),
        ops=rows + rows_for_empty(plan.named.reach_nothing),
        findings=[finding for result in done.values() for finding in result.findings],
        notes=pair.notes
        + [note for catalog in pair.catalogs for note in catalog.notes]
        + crash_notes({op: result.crashes for op, result in done.items()}),
    )
    if pair.change is None:
        return replace(report, xfails_not_checked="built torches have no test files")
    if options.fail_fast and any(finding.blocking for finding in report.findings):
        return replace(report, xfails_not_checked=_STOPPED)
    if not options.ops:
        report = replace(report, unreached_lines=unreached_lines(pair.change, (r.executed for r in done.values())))
    if not options.xfails or options.part[0] != 0:
        return replace(report, xfails_not_checked="they were not asked for")
    xfails = compare_xfails(pair.base.tree, pair.head.tree, affected.ops, options, host, any_op=affected.core)
    return xfails.add_to(report)


def _diff(opening: AbstractContextManager[Pair], change: Change | None, options: Options, host: Host) -> Report:
    started = time.monotonic()
    base, head = (change.base_commit, change.head_commit) if change else (None, None)
    run = Run(command="diff", base=base, head=head, profile=options.profile, seed=options.seed)
    report = Report(verdict="undecided", run=run, uncovered_files=change.uncovered if change else [])
    try:
        with opening as pair:
            report = _review(pair, report, options, host)
    except TaskFailed as failure:
        report = replace(report, undecided_because=str(failure), xfails_not_checked="no rule could be checked either")
    Cache(host.cache).trim()
    report = replace(report, run=replace(report.run, seconds=round(time.monotonic() - started, 1)))
    return decide(report, xfails_block=options.xfails_block)


def diff_change(change: Change, options: Options, host: Host) -> Report:
    """Raises UsageError and Cancelled. A tree that does not import gives an undecided report."""
    return _diff(pair_of_commits(change, options, host), change, options, host)


def diff_builds(base_python: str, head_python: str, options: Options, host: Host) -> Report:
    """As `diff_change`, for the torches of two interpreters."""
    return _diff(pair_of_builds(base_python, head_python, options, host), None, options, host)


def affected_ops(change: Change, options: Options, host: Host) -> list[str]:
    """The ops that `diff_change` would look at. Empty if a tree does not import."""
    try:
        with pair_of_commits(change, options, host) as pair:
            plan = pair.plan(options)
            return [*plan.affected.ops, *plan.maybe]
    except TaskFailed:
        return []
