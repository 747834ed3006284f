"""`shardbot diff --watch`: a review at each save, on a base that stays imported."""

import ast
import contextlib
import threading
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import watchfiles

from shardbot.errors import Cancelled, Outage, UsageError
from shardbot.options import Options
from shardbot.review.diff import diff_on_a_bench
from shardbot.review.running.earlier_failures import EarlierFailures
from shardbot.review.running.trees import Bench
from shardbot.runner.host import Host
from shardbot.trees.changes import WATCHED, Change
from shardbot_validator.protocol.report import Report, Run

_QUIET_MILLISECONDS = 40
"""An editor may write a file in several steps."""


@contextlib.contextmanager
def _setting_at_each_save(saved: threading.Event, root: Path) -> Iterator[None]:
    folders = {folder for prefix in WATCHED if (folder := root / prefix.rpartition("/")[0]).is_dir()}
    stop = threading.Event()
    saves = watchfiles.watch(
        *folders,
        watch_filter=watchfiles.PythonFilter(),
        step=_QUIET_MILLISECONDS,
        stop_event=stop,
        rust_timeout=200,
        yield_on_timeout=True,
    )

    def follow() -> None:
        for changes in saves:
            if changes:
                saved.set()

    next(saves)  # From here on no save is missed.
    following = threading.Thread(target=follow, daemon=True)
    following.start()
    try:
        yield
    finally:
        stop.set()
        following.join()


def _undecided(because: str) -> Report:
    return Report(
        verdict="undecided", undecided_because=because, undecided_kind="does not import", run=Run(command="diff")
    )


def _syntax_error(change: Change) -> str | None:
    for path in sorted(change.head.keys() & change.changed):
        try:
            ast.parse(change.head[path])
        except SyntaxError as error:
            return f"line {error.lineno} of {path} does not parse: {error.msg}"
    return None


def reports_at_each_save(
    root: Path, read: Callable[[], Change], options: Options, host: Host, earlier: EarlierFailures
) -> Generator[Report, None, None]:
    """A save ends the running review, through `host.cancelled`. Raises UsageError only before the first report."""
    has_reported = False
    with (
        contextlib.closing(Bench(options, host, keeps_the_base_ready=True)) as bench,
        _setting_at_each_save(host.cancelled, root),
    ):
        while True:
            host.cancelled.clear()
            try:
                change = read()
                error = _syntax_error(change)
                report = _undecided(error) if error else diff_on_a_bench(bench, change, options, host, earlier)
            except Cancelled:
                continue
            except (UsageError, Outage, FileNotFoundError) as failure:  # As in the middle of a rebase.
                if not has_reported:
                    raise
                report = _undecided(str(failure))
            has_reported = True
            yield report
            host.cancelled.wait()
