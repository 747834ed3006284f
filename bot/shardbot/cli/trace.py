"""`shardbot trace`."""

import sys
from pathlib import Path
from typing import Any

import click

from shardbot.cli.review import check_outputs, finish, open_host, with_output_options
from shardbot.review.trace import trace_script
from shardbot_validator.protocol.results import MAX_TRACED_ELEMENTS


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]...")
@click.option("--python", default=sys.executable, metavar="EXE", help="The Python that runs the script.")
@click.option("--world-size", type=click.IntRange(1, 64), default=2, show_default=True, help="Ranks to start.")
@click.option(
    "--max-elements",
    type=click.IntRange(min=1),
    default=MAX_TRACED_ELEMENTS,
    show_default=True,
    help="Skip, and list, calls on a larger tensor.",
)
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="End the script once no rank has run an op for this long.",
)
@with_output_options
def trace(
    script: Path, arguments: tuple[str, ...], world_size: int, max_elements: int, timeout: int, **given: Any
) -> None:
    """Run a torchrun script, and compare each DTensor op with the plain op.

    Exits 0 if no result is wrong, 1 if one is, and 3 if the script fails or nothing could be compared.
    """
    check_outputs(given)
    given |= {"jobs": None, "incorrect_only": True}
    with open_host(given) as host:
        command = [str(script), *arguments]
        report = trace_script(command, host, world_size=world_size, max_elements=max_elements, timeout=timeout)
    finish(report, given)
