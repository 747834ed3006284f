"""`shardbot parity` and `shardbot trace`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

import click

from shardbot.cli.review import check_outputs, finish, open_host, with_output_options
from shardbot.review.trace import watch_script
from shardbot_validator.protocol.traced import MAX_TRACED_ELEMENTS, Launch


def _command_on_a_script(*, fewest_ranks: int) -> Callable[[Callable[..., None]], click.Command]:
    parameters: list[Callable[..., Any]] = [
        click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
        click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARG]..."),
        click.option("--python", default=sys.executable, metavar="EXE", help="The Python that runs the script."),
        click.option(
            "--world-size", type=click.IntRange(fewest_ranks, 64), default=2, show_default=True, help="Ranks to start."
        ),
        click.option(
            "--max-elements",
            type=click.IntRange(min=1),
            default=MAX_TRACED_ELEMENTS,
            show_default=True,
            help="Skip, and list, larger tensors.",
        ),
        click.option(
            "--timeout",
            type=click.IntRange(min=1),
            default=120,
            show_default=True,
            metavar="SECONDS",
            help="End the script once no rank has run an op for this long.",
        ),
        with_output_options,
    ]

    def decorate(function: Callable[..., None]) -> click.Command:
        for parameter in reversed(parameters):
            function = parameter(function)
        return click.command(context_settings={"allow_interspersed_args": False})(function)

    return decorate


def _watch(command: Literal["trace", "parity"], given: dict[str, Any]) -> NoReturn:
    check_outputs(given)
    given |= {"jobs": None, "incorrect_only": True}
    limits = {name: given[name] for name in ("world_size", "max_elements", "timeout", "steps") if name in given}
    launch = Launch(command=command, script=[str(given["script"]), *given["arguments"]], **limits)
    with open_host(given) as host:
        report = watch_script(launch, host)
    finish(report, given)


@_command_on_a_script(fewest_ranks=2)
@click.option(
    "--steps", type=click.IntRange(min=1), default=5, show_default=True, help="End the script after this many steps."
)
def parity(**given: Any) -> None:
    """Run a torchrun script on one rank and on several, and find where the runs part.

    Compares initial weights, modules' outputs, gradients and updated weights. Exits 0 if the runs agree, 1 if they do
    not, and 3 if the script fails or the runs cannot be compared.
    """
    _watch("parity", given)


@_command_on_a_script(fewest_ranks=1)
def trace(**given: Any) -> None:
    """Run a torchrun script, and compare each DTensor op with the plain op.

    Exits 0 if no result is wrong, 1 if one is, and 3 if the script fails or too little could be compared.
    """
    _watch("trace", given)
