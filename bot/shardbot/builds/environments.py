"""A worker's half: a Python that has the chosen torch."""

import contextlib
import importlib.util
import os
import re
import sys
import sysconfig
import tempfile
import threading
import venv
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from shardbot.builds.index import answers_about
from shardbot.builds.kept import KeptEnvironments
from shardbot.builds.settings import BuildChoice, BuildSettings, NoBuildFits
from shardbot.digests import digest
from shardbot.errors import Cancelled, Outage
from shardbot.runner.host import Host, Launcher, launch_directly
from shardbot.runner.sandbox import Limits, Sandbox

_PACKAGES_OF_TORCH = ("torch/", "torchgen/", "functorch/", "torch.libs/")


def nightly_python(version: str, settings: BuildSettings, host: Host) -> AbstractContextManager[str]:
    """A Python with that version of torch, and what it depends on, from the index."""

    def install(environment: Path) -> None:
        venv.create(environment, symlinks=True, with_pip=True)
        pip = [_python(environment), "-m", "pip", "install", "--quiet", "--no-input", "--no-cache-dir"]
        command = [*pip, "--only-binary=:all:", f"torch=={version}"]
        install_torch = partial(_run, command, host, env={"PIP_INDEX_URL": settings.index_url})
        failure = install_torch()
        # The index may have come back since pip asked it, so a lack is believed only the second time.
        if (
            failure
            and _is_lacking(failure, settings)
            and (failure := install_torch())
            and _is_lacking(failure, settings)
        ):
            raise NoBuildFits(f"No build fits: the index lacks what torch {version} needs: {failure}")
        if failure:
            raise Outage(f"pip could not install torch {version}: {failure}")
        _lend_our_packages(environment)  # Only now, or pip would count them as installed.

    return _python_of([settings.index_url, version], install, settings, host)


def _is_lacking(failure: str, settings: BuildSettings) -> bool:
    """pip says the same of a package that an index lacks as of an index that is down, so ask the index."""
    missing = re.search(r"No matching distribution found for ([\w.-]+)", failure)
    return answers_about(settings.index_url, missing[1]) if missing else "ResolutionImpossible" in failure


def installable(choice: BuildChoice, settings: BuildSettings, host: Host) -> BuildChoice:
    """`choice`, or the next nearest nightly if the index lacks something that it depends on."""
    if choice.source != "nightly":
        return choice
    *nearer, last = choice, *choice.others
    for candidate in nearer:
        with contextlib.suppress(NoBuildFits), nightly_python(candidate.version, settings, host):
            return candidate
    return last


def built_python(clone_url: str, commit: str, settings: BuildSettings, host: Host) -> AbstractContextManager[str]:
    """A Python with the torch that the operator's command builds from `commit`, in the host's sandbox."""

    def build(environment: Path) -> None:
        venv.create(environment, symlinks=True)
        _lend_our_packages(environment)
        with tempfile.TemporaryDirectory(dir=environment) as scratch:
            checkout = Path(scratch, "pytorch").resolve()
            _check_out(clone_url, commit, checkout, host)
            command = ["env", "-C", str(checkout), "bash", "-e", "-c", settings.command or ""]
            env = {"PYTHON": _python(environment), "PATH": os.environ.get("PATH", os.defpath)}
            if failure := _run(command, host, env=env, launcher=_build_launcher(host, settings, checkout, environment)):
                raise NoBuildFits(f"The build of {commit[:7]} failed: {failure}")
            _unpack(checkout, _site_packages(environment), settings.disk_bytes)

    return _python_of([clone_url, commit, settings.command], build, settings, host)


@contextlib.contextmanager
def _python_of(key: object, make: Callable[[Path], None], settings: BuildSettings, host: Host) -> Iterator[str]:
    store = KeptEnvironments(host.cache / "builds", settings.disk_bytes)
    with store.environment(digest(key, sys.executable, sys.version)[:24], make) as environment:
        yield _python(environment)


def _lend_our_packages(environment: Path) -> None:
    """Last on its path, for what it lacks: above all the packages that torch's test helpers import."""
    (_site_packages(environment) / "shardbot.pth").write_text("\n".join(map(str, _our_packages())))


def _our_packages() -> list[Path]:
    specs = (importlib.util.find_spec(name) for name in ("expecttest", "numpy", "torch"))
    return sorted({Path(spec.origin).parents[1] for spec in specs if spec and spec.origin})


def _python(environment: Path) -> str:
    return str(environment / "bin/python")


def _site_packages(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def _check_out(clone_url: str, commit: str, checkout: Path, host: Host) -> None:
    checkout.mkdir()
    env = {"GIT_TERMINAL_PROMPT": "0", "GIT_ALLOW_PROTOCOL": f"https:{urlsplit(clone_url).scheme or 'file'}"}
    for arguments in (
        ["init", "--quiet"],
        ["remote", "add", "--", "origin", clone_url],
        ["fetch", "--quiet", "--depth=1", "origin", commit],
        ["checkout", "--quiet", "FETCH_HEAD"],
        ["submodule", "--quiet", "update", "--init", "--recursive", "--depth=1"],
    ):
        if failure := _run(["git", "-C", str(checkout), *arguments], host, env=env):
            # A PR can name a commit that a submodule does not have, and waiting would not help that.
            raise (OSError if arguments[0] == "submodule" else Outage)(f"git {arguments[0]} failed: {failure}")


def _build_launcher(host: Host, settings: BuildSettings, checkout: Path, environment: Path) -> Launcher:
    if not isinstance(sandbox := host.launcher, Sandbox):
        return sandbox
    limits = Limits(
        seconds=settings.command_seconds,
        memory_mib=psutil.virtual_memory().total * 3 // 4 >> 20,
        processes=8192,
        disk_mib=settings.disk_bytes >> 20,
    )
    readable = [*sandbox.readable, environment, Path(sys.base_prefix), *_our_packages()]
    return replace(sandbox, limits=limits, readable=readable, writable=checkout, network=settings.command_network)


def _unpack(checkout: Path, site_packages: Path, limit_bytes: int) -> None:
    """Take torch's own folders and no more: a stranger made the wheel, and a `.pth` file would run outside."""
    wheels = [wheel for wheel in checkout.glob("dist/torch-*.whl") if wheel.resolve() == wheel and wheel.is_file()]
    if len(wheels) != 1:
        raise NoBuildFits(f"The build command left {len(wheels)} wheels of torch in dist/, and must leave one")
    try:
        with zipfile.ZipFile(wheels[0]) as archive:
            members = [member for member in archive.infolist() if member.filename.startswith(_PACKAGES_OF_TORCH)]
            if "torch/__init__.py" not in archive.namelist():
                raise NoBuildFits("The built wheel has no torch in it")
            if sum(member.file_size for member in members) > limit_bytes:
                raise NoBuildFits("The built wheel is larger than the disk limit for builds")
            for member in members:
                Path(archive.extract(member, site_packages)).chmod(0o755)
    except zipfile.BadZipFile as error:
        raise NoBuildFits(f"The built wheel is damaged: {error}") from error


def _run(
    command: Sequence[str], host: Host, *, env: Mapping[str, str], launcher: Launcher = launch_directly
) -> str | None:
    """None if the command succeeds, else the last lines that it printed."""
    last: deque[bytes] = deque(maxlen=5)
    with launcher(["/bin/sh", "-c", 'exec "$@" </dev/null >&2', "sh", *command], env=env, readable=[]) as process:
        stderr = process.stderr
        assert stderr
        reader = threading.Thread(target=last.extend, args=(iter(lambda: stderr.readline(1000), b""),), daemon=True)
        reader.start()
        while process.poll() is None:
            if host.cancelled.wait(0.05):
                raise Cancelled
    reader.join(5)
    said = " ".join(b"".join(last).decode(errors="replace").split())[-600:]
    return (said or f"exit status {process.returncode}") if process.returncode else None
