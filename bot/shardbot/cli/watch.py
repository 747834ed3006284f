"""What `diff --watch` shows, and when."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from shardbot.options import Options
from shardbot.render.wording.text import plural
from shardbot.review.running.earlier_failures import EarlierFailures
from shardbot.review.watch import reports_at_each_save
from shardbot.runner.host import Host
from shardbot.trees.changes import Change, read_change
from shardbot.trees.git import Git, merge_base
from shardbot_validator.protocol.report import Report


def _tell(still_wrong: int, tried: int) -> None:
    click.echo(f"{still_wrong} of the {plural(tried, 'case')} that failed last time still fail. Checking the rest.")


def watch(
    repo: Path, base: str, options: Options, host: Host, write: Callable[[Report], None], show: Callable[[Report], None]
) -> None:
    """Until it is interrupted. A block is written as soon as it is confirmed."""

    def found(so_far: Report) -> None:
        write(so_far)
        host.found(so_far)

    def read() -> Change:
        return read_change(repo, merge_base(repo, base, None), None)

    root = Git(repo).at_root().folder
    reports = reports_at_each_save(root, read, options, replace(host, found=found), EarlierFailures(_tell))
    with contextlib.closing(reports):
        for report in reports:
            write(report)
            show(report)
            click.echo("Watching for the next save. Ctrl-C ends it.", err=True)
