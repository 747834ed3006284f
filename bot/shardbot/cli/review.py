"""`shardbot validate` and `shardbot diff`."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.text import Text

from shardbot.cli.watch import watch
from shardbot.errors import UsageError
from shardbot.options import Options
from shardbot.render.github.comment import headline, render_comment
from shardbot.render.page.document import render_page
from shardbot.render.terminal.plan import print_plan
from shardbot.render.terminal.registry import print_registry
from shardbot.render.terminal.report import print_report
from shardbot.render.wording.regression_tests import render_tests
from shardbot.render.wording.text import one_line
from shardbot.reports.as_json import dump_report
from shardbot.reports.verdict import EXIT_STATUS, with_the_patch_applied
from shardbot.review.diff import diff_builds, diff_change, plan_of_builds, plan_of_change
from shardbot.review.planning.target import Target
from shardbot.review.validate import read_registry, validate_ops
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import read_change
from shardbot.trees.git import merge_base
from shardbot.xfails import apply_patch
from shardbot_validator.protocol.report import Report

_WRITERS: dict[str, Callable[[Report], str]] = {
    "json": dump_report,
    "markdown": render_comment,
    "html": render_page,
    "tests": render_tests,
}
_FROM_THE_TERMINAL = (signal.SIGHUP, signal.SIGQUIT)
_POSITIVE = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, path_type=Path)

_OUTPUT = [
    click.option(
        "--show-repro",
        type=int,
        is_flag=False,
        flag_value=1,
        default=0,
        metavar="[N]",
        help="Print N repros per op; -1 for all.",
    ),
    click.option("--json", type=_FILE, help="Write the report as JSON."),
    click.option("--markdown", type=_FILE, help="Write the report as a PR comment."),
    click.option("--html", type=_FILE, help="Write the report as one self-contained page."),
    click.option("--tests", type=_FILE, help="Write regression tests for the faults found, brought or fixed."),
    click.option("-v", "--verbose", count=True, help="Log more; twice for the validator's own output."),
    click.option("-q", "--quiet", is_flag=True, help="No progress bar, and only errors in the log."),
]
_SHARED = [
    click.option("--op", "named", multiple=True, metavar="OP,...", help="Op names or globs."),
    click.option("--all-registered", is_flag=True, help="Every overload that has a rule or a decomposition."),
    click.option(
        "--load", metavar="FILE", help="A file or module that registers rules. With no op, those are checked."
    ),
    click.option("--repo", type=click.Path(path_type=Path), help="A PyTorch checkout, laid over the built torch."),
    click.option("--python", default=sys.executable, metavar="EXE", help="The Python whose torch is the build."),
    click.option(
        "--profile",
        type=click.Choice(["default", "pytorch"]),
        default="default",
        help="pytorch: the scope of PyTorch's own validator.",
    ),
    click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", show_default=True),
    click.option("--dtype", type=click.Choice(["float32", "float64", "float16", "bfloat16"]), help="Of the samples."),
    click.option("--world-size", type=click.IntRange(2, 16), help="Use one mesh, of this many ranks."),
    click.option("--max-samples", type=_POSITIVE, help="Samples per op, before variations."),
    click.option("--incorrect-only", is_flag=True, help="Do not look for missing rules."),
    click.option(
        "--allow-composite", is_flag=True, help="In the pytorch profile, use samples that make several calls."
    ),
    click.option("--seed", type=int, default=0, show_default=True),
    click.option("--jobs", type=_POSITIVE, help="Ops checked at once.  [default: one per core]"),
    click.option(
        "--op-seconds", type=_POSITIVE, default=Options.op_seconds, show_default=True, help="CPU limit per op."
    ),
    click.option("--xfails/--no-xfails", default=True, help="Run the checkout's xfail tests."),
]


def with_output_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OUTPUT):
        command = option(command)
    return command


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    command = with_output_options(command)
    for option in reversed(_SHARED):
        command = option(command)
    return command


def check_outputs(given: dict[str, Any]) -> None:
    for name in _WRITERS:
        # Checked first, so that a long run is not lost to a typo.
        if path := given[name]:
            place = path if os.path.exists(path) else path.parent  # noqa: PTH110
            if not (os.access(place, os.W_OK) and (place == path or place.is_dir())):
                raise UsageError(f"--{name}: cannot write {path}")


def _options(given: dict[str, Any], ops: tuple[str, ...]) -> Options:
    check_outputs(given)
    ops = ops or ((given["load"],) if given.get("load") else ())
    return Options(ops=ops, **{option.name: given[option.name] for option in fields(Options) if option.name in given})


def _unwind(number: int, _: object) -> NoReturn:
    """Validators and scripts have sessions of their own, which no signal reaches: unwinding is what ends them."""
    for own in _FROM_THE_TERMINAL:
        signal.signal(own, signal.SIG_IGN)  # A terminal that closes sends one, and its shell another.
    sys.exit(128 + number)


@contextlib.contextmanager
def open_host(given: dict[str, Any]) -> Iterator[Host]:
    level = logging.ERROR if given["quiet"] else max(logging.DEBUG, logging.WARNING - 10 * given["verbose"])
    logging.basicConfig(level=level, format="%(levelname)s %(message)s")
    for ending in (signal.SIGTERM, *_FROM_THE_TERMINAL):
        if signal.getsignal(ending) != signal.SIG_IGN:  # As it is under nohup.
            signal.signal(ending, _unwind)
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    stages: dict[str, TaskID] = {}
    with Progress(*columns, console=console, transient=True, disable=given["quiet"] or not console.is_terminal) as bar:

        def show(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bar.add_task(stage)
            bar.update(stages[stage], completed=done, total=total)
            logging.getLogger("shardbot").info("%s: %d of %d", stage, done, total)

        def announce(partial: Report) -> None:
            if not given["quiet"]:
                console.print(Text(f"So far: {headline(partial)}"))

        host = Host(python=given["python"], progress=show, found=announce)
        try:
            yield replace(host, jobs=given["jobs"] or host.jobs)
        finally:
            host.cancelled.set()


def _write(report: Report, given: dict[str, Any]) -> None:
    for name, write in _WRITERS.items():
        if given[name]:
            given[name].write_text(write(report), encoding="utf-8")


def _show(report: Report, given: dict[str, Any]) -> None:
    print_report(report, Console(), repros=given["show_repro"], incorrect_only=given["incorrect_only"])


def finish(report: Report, given: dict[str, Any]) -> NoReturn:
    _write(report, given)
    _show(report, given)
    sys.exit(EXIT_STATUS[report.verdict])


def _list(plan: Callable[[], list[tuple[Target, int]]]) -> NoReturn:
    try:
        print_plan([(target.subject.name, cases, target.why or "") for target, cases in plan()], Console())
    except TaskFailed as failure:
        click.echo(f"Not validated: {one_line(str(failure), 1000)}", err=True)
        sys.exit(EXIT_STATUS["undecided"])
    sys.exit(0)


@click.command()
@click.argument("ops", nargs=-1, metavar="[OP]...")
@click.option("--rev", help="The commit of --repo to validate.  [default: the working tree]")
@click.option("--report", "summary", is_flag=True, help="Count the ops in each of DTensor's registries.")
@click.option("--budget", type=_POSITIVE, metavar="SECONDS", help="Run a sample that takes about this much CPU.")
@click.option("--report-full", is_flag=True, help="As --report, and list them.")
@_with_shared_options
def validate(
    ops: tuple[str, ...], rev: str | None, summary: bool, report_full: bool, budget: int | None, **given: Any
) -> None:
    """Check ops' sharding rules, or DTensor's other operations, against plain tensors.

    OP is an OpInfo name (squeeze, nn.functional.mse_loss) or its short form, an aten name with or without its
    overload, a subject such as redistribute, a comma list or a glob.
    Exits 0 if no rule is incorrect, 1 if one is, 3 if an op could not be checked.
    """
    options = _options(given, ops + given["named"])
    if rev and not given["repo"]:
        raise UsageError("--rev needs --repo")
    if not (options.ops or options.all_registered or summary or report_full):
        raise UsageError("name an op, such as `shardbot validate squeeze`, or pass --all-registered")
    change = read_change(given["repo"], rev or "HEAD", rev) if given["repo"] else None
    with open_host(given) as host:
        if summary or report_full:
            try:
                print_registry(read_registry(change, options, host), Console(), listing=report_full)
            except TaskFailed as failure:
                raise UsageError(str(failure)) from failure
            if not (options.ops or options.all_registered):
                return
        report = validate_ops(change, options, host, budget=budget)
    finish(report, given)


@click.command()
@click.option(
    "--base", metavar="REV", help="The branch or commit to compare with. Its merge base with the head is used."
)
@click.option("--head", metavar="REV", help="The changed commit.  [default: the working tree]")
@click.option("--base-python", metavar="EXE", help="With --head-python: compare two built torches.")
@click.option("--head-python", metavar="EXE")
@click.option("--fail-fast", is_flag=True, help="Stop at the first confirmed blocking finding.")
@click.option("--xfails-block", is_flag=True, help="Fail on new xfail flips too.")
@click.option("--losses-block", is_flag=True, help="Fail on lost rules and new raises too.")
@click.option(
    "--budget",
    type=_POSITIVE,
    default=Options.budget,
    show_default=True,
    metavar="SECONDS",
    help="CPU to spend on the cases of a wide change.",
)
@click.option("--exhaustive", is_flag=True, help="Run every case of every affected subject.")
@click.option("--list", "only_list", is_flag=True, help="Show what would run and why, and run nothing.")
@click.option("--watch", "watches", is_flag=True, help="Review the working tree again at each save.")
@click.option("--fix", is_flag=True, help="Apply the xfail patch to the working tree.")
@_with_shared_options
def diff(
    base: str | None,
    head: str | None,
    base_python: str | None,
    head_python: str | None,
    fix: bool,
    only_list: bool,
    watches: bool,
    **given: Any,
) -> None:
    """Check what a change does to DTensor's results, its rules and the xfail lists.

    Exits 1 only if a result is newly incorrect, and 3 if that could not be told.
    """
    options, repo = _options(given, given["named"]), given["repo"] or Path()
    if watches and (not base or head or base_python or head_python or fix or only_list):
        raise UsageError("--watch follows the working tree: it needs --base, and takes no --head, --fix or --list")
    with open_host(given) as host:
        if watches and base:
            watch(repo, base, options, host, partial(_write, given=given), partial(_show, given=given))
        if base_python and head_python and not (base or head or fix or given["repo"]):
            if only_list:
                _list(lambda: plan_of_builds(base_python, head_python, options, host))
            report = diff_builds(base_python, head_python, options, host)
        elif base and not (base_python or head_python):
            change = read_change(repo, merge_base(repo, base, head), head)
            if only_list:
                _list(lambda: plan_of_change(change, options, host))
            report = diff_change(change, options, host)
        else:
            raise UsageError("pass either --base REV [--head REV], or both --base-python and --head-python")
    try:
        if fix and report.xfail_patch:
            apply_patch(repo, report.xfail_patch)
            report = with_the_patch_applied(report, xfails_block=options.xfails_block)
    except UsageError:
        with contextlib.suppress(SystemExit):  # The review is not lost with the patch.
            finish(report, given)
        raise
    finish(report, given)
