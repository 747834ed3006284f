"""`shardbot suggest`. Standard output is a Python module, and all else goes to standard error."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from shardbot.cli.review import open_host
from shardbot.options import Options
from shardbot.render.wording.text import one_line, printable
from shardbot.reports.verdict import EXIT_STATUS
from shardbot.runner.server import TaskFailed
from shardbot.suggest.source import comment, module_of
from shardbot.suggest.trying import suggest_strategies
from shardbot.trees.changes import read_change
from shardbot_validator.protocol.report import Report

_STATUS = {"lacks nothing": 0, "no rule": 1, "undecided": EXIT_STATUS["undecided"]}


def _xfail_edits(report: Report | None) -> Iterator[str]:
    if report is None or report.xfails_not_checked:
        yield from comment(f"The xfail tests were not run{f': {report.xfails_not_checked}' if report else ''}.")
        return
    flips = [flip for flip in report.xfails if flip.change == "new"]
    for warning in report.xfail_details.warnings:
        yield from comment(warning)
    yield from comment(f"Of {report.xfail_details.tests_run} xfail tests that ran, {len(flips)} flip.")
    for flip in flips:
        yield from comment(f"{flip.test} now {'passes' if flip.kind == 'unexpected_success' else 'fails'}.")
    if report.xfail_patch:
        yield "# These edits go with it. To apply them: sed -n 's/^#| //p' THIS_FILE | git apply"
        yield from (f"#| {line}" for line in report.xfail_patch.splitlines())


@click.command()
@click.argument("ops", nargs=-1, required=True, metavar="OP...")
@click.option("--repo", type=click.Path(path_type=Path), help="A PyTorch checkout, laid over the built torch.")
@click.option("--python", default=sys.executable, metavar="EXE", help="The Python whose torch is the build.")
@click.option("--load", metavar="FILE", help="A file or module that defines the op.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--xfails/--no-xfails", default=True, help="Run the checkout's xfail tests.")
@click.option("--jobs", type=click.IntRange(min=1), help="Ops checked at once.  [default: one per core]")
@click.option("-v", "--verbose", count=True, help="Log more; twice for the validator's own output.")
@click.option("-q", "--quiet", is_flag=True, help="No progress bar, and only errors in the log.")
def suggest(ops: tuple[str, ...], repo: Path | None, load: str | None, seed: int, xfails: bool, **given: Any) -> None:
    """Print a sharding strategy for an op, once it has passed in a scratch tree.

    Exits 0 if each op got one or lacks no rule, 1 if no rule holds for one, 3 if that could not be told.
    """
    options = Options(ops=ops, load=load, seed=seed, xfails=xfails, device="cpu")
    checkout = read_change(repo, "HEAD", None) if repo else None
    try:
        with open_host(given) as host:
            # A fault in a strategy that is being tried is no news: its rule is left out, with a remark.
            suggested = suggest_strategies(checkout, options, replace(host, found=lambda partial: None))
    except TaskFailed as failure:
        click.echo(f"Nothing is suggested: {one_line(str(failure), 1000)}", err=True)
        sys.exit(_STATUS["undecided"])
    if suggested.strategies:
        has_tests = repo and any(strategy.form != "register_sharding" for strategy in suggested.strategies)
        edits = ["", "", *_xfail_edits(suggested.xfails)] if has_tests and xfails else []
        click.echo(printable(module_of(suggested.strategies, edits)), nl=False)
    for refusal in suggested.refusals:
        click.echo(one_line(f"Nothing is suggested for {refusal.op}: {refusal.why}.", 1000), err=True)
        for remark in refusal.remarks:
            click.echo(f"  {one_line(remark, 1000)}", err=True)
    sys.exit(max((_STATUS[refusal.kind] for refusal in suggested.refusals), default=0))
