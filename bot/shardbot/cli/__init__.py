"""The `shardbot` command."""

import pkgutil
from typing import Any

import click

from shardbot.errors import UsageError

# Loaded on use, so that `validate` does not wait for the service's libraries.
_COMMANDS = {
    "validate": "review",
    "diff": "review",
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
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise _WrongUsage(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="shardbot")
def main() -> None:
    """The merge gate for PyTorch DTensor sharding rules."""
