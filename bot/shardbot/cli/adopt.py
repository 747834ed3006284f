"""`shardbot setup` and `shardbot doctor`."""

import os
import threading
import webbrowser
from pathlib import Path

import click

from shardbot.adopt import registration
from shardbot.adopt.doctor import diagnose
from shardbot.adopt.manifest import manifest
from shardbot.errors import UsageError
from shardbot.render.wording.text import one_line
from shardbot.settings import DEFAULT_FILE, load_settings, settings_file, settings_of

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.option("--public-url", required=True, help="Where GitHub can reach `shardbot serve`.")
@click.option("--repository", required=True, metavar="OWNER/NAME", help="The repository to serve, or a comma list.")
@click.option("--personal", is_flag=True, help="The repository belongs to your own account, not an organization.")
@click.option("--merge-queue", is_flag=True, help="Also ask for what a merge queue needs.")
@click.option("--github-url", default="https://api.github.com", show_default=True, help="The root of GitHub's API.")
@click.option("--config", type=_FILE, default=DEFAULT_FILE, show_default=True, help="The settings file to write.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8765, show_default=True, help="Of the page, on loopback."
)
@click.option("--code", help="Skip the page: the code, or the whole address, that GitHub sent the browser back with.")
def setup(
    public_url: str,
    repository: str,
    personal: bool,
    merge_queue: bool,
    github_url: str,
    config: Path,
    port: int,
    code: str | None,
) -> None:
    """Register the GitHub App through your browser, and write its key and the settings."""
    given = {"public_url": public_url, "repositories": repository, "github_url": github_url}
    wanted = settings_of({name: value.strip() for name, value in given.items() if value.strip()})
    owners = {name.partition("/")[0] for name in wanted.repositories}
    if len(owners) != 1 or not (wanted.public_url and repository.strip()):
        raise UsageError("give a --public-url, and repositories of one owner: the App is private to that owner")
    wanted = wanted.model_copy(update={"public_url": wanted.public_url.removesuffix("/webhook")})
    registration.check_can_write(config)
    if code is None:
        owner = owners.pop()
        described = manifest(f"shardbot-{owner}"[:34], str(wanted.public_url), merge_queue=merge_queue)
        action = registration.creation_page(wanted.github_url, None if personal else owner)
        code = registration.code_from_browser(described, action, port=port, show=_open_in_browser)
    app = registration.redeem(code, wanted.github_url)
    registration.write_settings(config, app, wanted)
    flag = "" if config == DEFAULT_FILE else f" --config {config}"
    click.echo(
        f"Wrote {config} and {registration.key_file(config)}. Next:\n"
        f"  1. Install the App on {', '.join(wanted.repositories)}: {app.html_url}/installations/new\n"
        f"  2. shardbot doctor{flag}\n"
        f"  3. shardbot serve{flag}"
    )


def _open_in_browser(url: str) -> None:
    click.echo(f"Open this page. From another machine, forward its port first, with `ssh -L`.\n  {url}")
    # Without a display, Python would start a text browser over this terminal.
    if any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


@click.command()
@click.option("--config", type=_FILE, help="The settings file.  [default: $SHARDBOT_CONFIG, else ./shardbot.toml]")
@click.option(
    "--worker/--no-worker",
    default=None,
    help="Check only what `shardbot worker` needs, or only what `serve --no-worker` does.",
)
def doctor(config: Path | None, worker: bool | None) -> None:
    """Check the key, permissions, git, database, sandbox and GPU. Exits 1 if any needs fixing."""
    settings = load_settings(config)
    click.echo(f"{click.style('ok  ', fg='green')} settings: {settings_file(config) or 'from the environment alone'}")
    healthy = True
    for diagnosis in diagnose(settings, coordinator=worker is not True, worker=worker is not False):
        mark = click.style("FAIL", fg="red") if diagnosis.fix else click.style("ok  ", fg="green")
        click.echo(f"{mark} {diagnosis.subject}: {one_line(diagnosis.found, 600)}")
        if diagnosis.fix:
            healthy = False
            click.echo(f"     fix: {diagnosis.fix}")
    if not healthy:
        raise SystemExit(1)
