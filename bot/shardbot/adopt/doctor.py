"""Tries each thing that the service depends on, the way that the service will use it."""

import importlib.metadata
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

from shardbot import machine
from shardbot.adopt.manifest import EVENTS, PERMISSIONS
from shardbot.builds.index import list_wheels
from shardbot.errors import UsageError
from shardbot.github.client import Client
from shardbot.github.connection import AppConnection, GitHubError, Unavailable
from shardbot.options import Options
from shardbot.review.running.self_test import prove_harness
from shardbot.runner.host import Host
from shardbot.runner.sandbox import SHARED_PROCESSES, has_own_processes
from shardbot.service.database import open_database
from shardbot.settings import Settings
from shardbot.trees.git import Git

STALE_INDEX_DAYS = 14


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    found: str
    fix: str | None = None
    """None if all is well."""


class _Wrong(Exception):
    def __init__(self, found: str, fix: str) -> None:
        super().__init__(found)
        self.fix = fix


def diagnose(settings: Settings, *, coordinator: bool, worker: bool) -> Iterator[Diagnosis]:
    """A check that rests on a failed one is left out."""
    if coordinator:
        yield _try("webhook secret", lambda: settings.secret() and "is set", "copy it from the App's settings page")
        yield (git := _try("git", _git_version, "install it, as with `apt-get install git`"))
        yield (key := _try("key", partial(_key, settings), "run `shardbot setup`, or correct the setting"))
        for name in () if key.fix else settings.repositories:
            connection = AppConnection(settings.github_url, *settings.app())
            yield (access := _try(f"permissions on {name}", partial(_permissions, connection, name), "try again"))
            if not (access.fix or git.fix):
                fix = "allow this machine to reach GitHub over HTTPS, and check git's proxy settings"
                yield _try(f"git access to {name}", partial(_clone, Client(connection, name)), fix)
    fix = "start the database, or correct database_url and state_dir"
    yield _try("database", partial(_database, settings, shared=not (coordinator and worker)), fix)
    if settings.build.source == "nightly":
        yield _try("package index", partial(_index, settings), "correct build.index_url")
    if worker:
        yield (sandbox := _try("sandbox", partial(_sandbox, settings), "see docs/sandbox.md"))
        for gpu in () if sandbox.fix else _devices(settings):
            fix = "install a CUDA build of torch that fits the driver, or set device to cpu"
            yield _try("torch" if gpu is None else f"GPU {gpu}", partial(_self_test, settings, gpu), fix)


def _try(subject: str, check: Callable[[], str], usual_fix: str) -> Diagnosis:
    try:
        return Diagnosis(subject, check())
    except _Wrong as wrong:
        return Diagnosis(subject, str(wrong), wrong.fix)
    except Unavailable as error:
        return Diagnosis(subject, str(error), "check github_url, and that this machine can reach it")
    except (UsageError, GitHubError, OSError) as error:
        return Diagnosis(subject, str(error), usual_fix)


def _git_version() -> str:
    if shutil.which("git") is None:
        raise UsageError("git is not on the PATH")
    return Git(Path()).text("--version")


def _key(settings: Settings) -> str:
    try:
        app = AppConnection(settings.github_url, *settings.app()).as_app("GET", "/app")
    except GitHubError as error:
        if error.status in (401, 404):
            fix = "check that app_id and the key are of the same App, and that this machine's clock is right"
            raise _Wrong(f"GitHub does not accept it: {error}", fix) from error
        raise
    if not isinstance(app, dict) or "slug" not in app:
        raise _Wrong(f"{settings.github_url} does not answer as GitHub does", "set github_url to the root of the API")
    return f"GitHub knows it as the App {app['slug']}"


def _permissions(connection: AppConnection, repository: str) -> str:
    try:
        installation = connection.as_app("GET", f"/repos/{repository}/installation")
    except GitHubError as error:
        if error.status == 404:
            fix = "choose Install App on the App's settings page, or correct the setting repositories"
            raise _Wrong("the App is not installed there", fix) from error
        raise
    granted = installation["permissions"]
    lacking = [f"{name}: {level}" for name, level in PERMISSIONS.items() if granted.get(name) not in (level, "write")]
    lacking += [f"the {event} event" for event in EVENTS if event not in installation["events"]]
    if lacking:
        fix = "add that under Permissions & events on the App's settings page, then accept it for the installation"
        raise _Wrong(f"it lacks {', '.join(lacking)}", fix)
    return "all that the bot needs"


def _clone(client: Client) -> str:
    Git(Path(), client.git_env(), 120).run("ls-remote", "--", url := client.about().clone_url, "HEAD")
    return f"can read {url}"


def _database(settings: Settings, *, shared: bool) -> str:
    if settings.database().startswith("sqlite"):
        if shared:
            raise _Wrong("workers cannot share SQLite", "set database_url to the same postgresql:// URL everywhere")
        settings.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    engine = open_database(settings.database())
    engine.dispose()
    return engine.url.set(query={}).render_as_string(hide_password=True)


def _index(settings: Settings) -> str:
    if not (wheels := list_wheels(settings.build.index_url)):
        raise UsageError("it has no wheel of torch for this Python and platform")
    if (day := wheels[0].day) and (date.today() - day).days > STALE_INDEX_DAYS:
        fix = "PyTorch may have moved to a newer CUDA: put that version in build.index_url"
        raise _Wrong(f"its newest nightly is of {day}", fix)
    return f"the newest torch is {wheels[0].version}"


def _sandbox(settings: Settings) -> str:
    machine.launcher(settings, None, hidden=())
    if not settings.sandbox:
        return "OFF: a PR's code can read the App's key and all else that this user can"
    caveats = ["as root: prefer a user of its own"] if os.geteuid() == 0 else []
    caveats += [] if has_own_processes() else [SHARED_PROCESSES]
    return ", but ".join(["bubblewrap runs", *caveats])


def _devices(settings: Settings) -> list[int | None]:
    """Every GPU that a worker here could take, or None for the CPU."""
    kind, _, number = settings.device.partition(":")
    if number:
        return [int(number)]
    if kind == "cuda":
        return [*machine.gpus()] or [None if settings.cpu_fallback else 0]
    return [None] if machine.uses_cpu(kind) else [*machine.gpus()]


def _self_test(settings: Settings, gpu: int | None) -> str:
    if gpu is not None and gpu not in machine.gpus():
        fix = "load NVIDIA's driver (in a container, pass --gpus), or set device to cpu"
        raise _Wrong(f"there is no /dev/nvidia{gpu}", fix)
    options = Options(device="cpu" if gpu is None else "cuda")
    if problem := prove_harness(options, Host(launcher=machine.launcher(settings, gpu, hidden=()))):
        fix = "reinstall shardbot with its dependencies, or update it if this torch is newer"
        raise _Wrong(problem, fix if gpu is None else f"check the driver with nvidia-smi; {fix}")
    where = ("the CPU" if gpu is None else "it") + (", inside the sandbox" if settings.sandbox else "")
    return f"torch {importlib.metadata.version('torch')} passes the self-test on {where}"
