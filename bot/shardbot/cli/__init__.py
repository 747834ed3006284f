"""The `shardbot` command. Status 1 is a verdict on the rules, so no failure of our own may end with it."""

import logging
import pkgutil
import re
import signal
from typing import Any

import click

from shardbot.errors import UsageError

log = logging.getLogger(__name__)

OUR_FAILURE = 3

# Loaded on use, so that `validate` does not wait for the service's libraries.
_COMMANDS = {
    "validate": "review",
    "diff": "review",
    "suggest": "suggest",
    "parity": "trace",
    "trace": "trace",
    "serve": "service",
    "worker": "service",
    "setup": "adopt",
    "doctor": "adopt",
    "actions": "actions",
}


class _WrongUsage(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _COMMANDS.get(cmd_name)
        return pkgutil.resolve_name(f"shardbot.cli.{module}:{cmd_name}") if module else None

    def invoke(self, ctx: click.Context) -> Any:
        verbose = any(re.fullmatch("--verbose|-q*v[qv]*", word) for word in ctx.args)
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise _WrongUsage(str(error)) from error
        except (KeyboardInterrupt, click.Abort):
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except (BrokenPipeError, SystemExit) as error:
            # When the reader of the output leaves, as `head` does, both click and rich would exit 1.
            if isinstance(error, SystemExit) and not isinstance(error.__context__, BrokenPipeError):
                raise
            ctx.exit(128 + signal.SIGPIPE)
        except Exception as error:
            brief = not verbose and self._takes_verbose(ctx)
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            # Through the log, which in the service hides secrets.
            log.error("shardbot itself failed: %s%s", cause, " (-v shows where)" if brief else "", exc_info=not brief)
            ctx.exit(OUR_FAILURE)

    def _takes_verbose(self, ctx: click.Context) -> bool:
        command = self.get_command(ctx, ctx.invoked_subcommand) if ctx.invoked_subcommand else None
        return command is not None and any(parameter.name == "verbose" for parameter in command.params)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shardbot")
def main() -> None:
    """The merge gate for PyTorch DTensor."""
