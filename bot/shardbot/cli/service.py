"""`shardbot serve` and `shardbot worker`."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

import click

from shardbot.service.logs import configure_logs
from shardbot.service.processes import run_coordinator, run_worker
from shardbot.settings import Settings, load_settings, settings_file

_config = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The settings file.  [default: $SHARDBOT_CONFIG, else ./shardbot.toml]",
)
_verbose = click.option("-v", "--verbose", is_flag=True, help="Log what the validator prints, too.")


@click.command()
@_config
@click.option("--no-worker", is_flag=True, help="Run no PR code here: leave that to `shardbot worker`.")
@_verbose
def serve(config: Path | None, no_worker: bool, verbose: bool) -> None:
    """Listen for GitHub's deliveries, and keep each PR's comment and check up to date."""
    settings = load_settings(config)
    _start_logs(settings, verbose)
    run_coordinator(settings, config=settings_file(config), with_worker=not no_worker)


@click.command()
@_config
@click.option("--device", metavar="auto|cpu|cuda|cuda:N", help="In place of the setting.")
@_verbose
def worker(config: Path | None, device: str | None, verbose: bool) -> None:
    """Run reviews for the `shardbot serve` that uses the same PostgreSQL database."""
    settings = load_settings(config, device=device or "")
    _start_logs(settings, verbose)
    run_worker(settings, config=settings_file(config))


def _start_logs(settings: Settings, verbose: bool) -> None:
    password = urlsplit(settings.database()).password or ""
    secret = settings.secret() if settings.webhook_secret else ""
    configure_logs(secrets=[secret, password, unquote(password)], verbose=verbose)
