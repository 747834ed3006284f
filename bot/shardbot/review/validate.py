"""`shardbot validate`: the rules of one tree."""

import contextlib
import threading
import time
from dataclasses import replace
from typing import Any

from shardbot.options import Options
from shardbot.review.catalog import Catalog, open_catalog
from shardbot.review.comparison import Compared
from shardbot.review.faults import confirm_faults
from shardbot.review.findings import Subject, by_rule, hangs, missing_rules, row
from shardbot.review.names import Selection
from shardbot.review.selection import (
    crash_notes,
    decomposed,
    device_name,
    in_part,
    registered,
    rows_for_empty,
    scope_for,
    scope_of,
    select_named,
)
from shardbot.review.verdict import decide
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Checker, start_checker
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build, lay_out
from shardbot.xfails import op_xfails
from shardbot_validator.names import family
from shardbot_validator.report import Report, Run
from shardbot_validator.report.rules import OpResult
from shardbot_validator.results import Registry
from shardbot_validator.scope import Scope


def _validate_op(checker: Checker, subject: Subject, recorded: list[Any], scope: Scope) -> Compared:
    try:
        survey = checker.survey(subject.op, recorded, scope)
        findings = confirm_faults(checker, subject, by_rule(survey.results), scope.device, None)
    except TaskFailed as failure:
        return Compared(OpResult(op=subject.op, not_checked=str(failure), source=subject.source))
    findings += [subject.finding("refuses", rule, None, error) for rule, error in hangs(survey).items()]
    findings += [subject.finding("missing", rule, None) for rule in sorted(missing_rules(survey))]
    return Compared(row(subject, survey, findings), findings, crashes=survey.crashes, seconds=survey.seconds)


def _validate(checker: Checker, catalog: Catalog, report: Report, options: Options, host: Host) -> Report:
    registry = checker.registry()
    scope = scope_of(options, registry)
    named = select_named(options, catalog, registry) if options.ops else Selection()
    ops = set(named.ops)
    if options.all_registered:
        ops |= registered(registry) | decomposed(catalog, registry)
    mine = in_part(sorted(ops), options)
    calls = catalog.calls(mine, named.opinfos)

    def check(op: str) -> Compared:
        return _validate_op(
            checker, Subject.of(op, registry), calls.get(family(op), []), scope_for(op, scope, registry)
        )

    done = dict(sorted(each_done(check, mine, "Checking ops", host)))
    report = replace(
        report,
        run=replace(
            report.run,
            torch=registry.torch,
            device=device_name(scope, registry),
            op_seconds={op: result.seconds for op, result in done.items()},
        ),
        ops=[replace(done[op].row, required_by=named.ops.get(op, "every op")) for op in done]
        + rows_for_empty(named.reach_nothing),
        findings=[finding for result in done.values() for finding in result.findings],
        notes=catalog.notes + crash_notes({op: result.crashes for op, result in done.items()}),
    )
    if options.ops and options.xfails and options.part[0] == 0:
        return op_xfails(checker.tree, named.opinfos, sorted(named.ops), options, host).add_to(report)
    return report


def validate_ops(change: Change | None, options: Options, host: Host) -> Report:
    """Validates the head of `change`, or the installed torch. Raises UsageError and Cancelled."""
    started = time.monotonic()
    options = options if change else replace(options, xfails=False)  # The installed torch has no test files.
    run = Run(
        command="validate", head=change.head_commit if change else None, profile=options.profile, seed=options.seed
    )
    report = Report(verdict="undecided", run=run)
    with contextlib.ExitStack() as stack:
        files, deleted = (change.head, change.base) if change else ({}, ())
        tree = stack.enter_context(lay_out(Build.of(host.python), files, deleted=deleted))
        checker = stack.enter_context(start_checker(tree, options, host, threading.Semaphore(host.jobs)))
        try:
            report = _validate(checker, stack.enter_context(open_catalog(tree, options, host)), report, options, host)
        except TaskFailed as failure:
            report = replace(report, undecided_because=f"the tree does not import: {failure}")
    Cache(host.cache).trim()
    return decide(replace(report, run=replace(report.run, seconds=round(time.monotonic() - started, 1))))


def read_registry(change: Change | None, options: Options, host: Host) -> Registry:
    """Raises TaskFailed if the tree does not import."""
    with (
        lay_out(Build.of(host.python), change.head if change else {}) as tree,
        start_checker(tree, options, host, threading.Semaphore()) as checker,
    ):
        return checker.registry()
