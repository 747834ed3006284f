"""Runs a stranger's code under bubblewrap. `mounts` decides what it sees, and `watchdog` what it may use."""

import contextlib
import functools
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardbot.runner.members import Members
from shardbot.runner.mounts import mount_arguments
from shardbot.runner.watchdog import Limits, watched

__all__ = ["SHARED_PROCESSES", "Limits", "Sandbox", "has_own_processes"]

log = logging.getLogger(__name__)

NOBODY = "65534"
_ISOLATION = (
    *("--unshare-user", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--disable-userns", "--uid", NOBODY, "--gid", NOBODY, "--cap-drop", "ALL"),
    *("--hostname", "localhost", "--new-session", "--die-with-parent"),
)
_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "TMPDIR": "/tmp", "USER": "nobody", "LANG": "C.UTF-8"}
_HOSTS = b"127.0.0.1 localhost\n::1 localhost\n"
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
SHARED_PROCESSES = (
    "part of /proc is covered, as in NVIDIA's containers, so PR code can see and signal this user's other processes; "
    "docs/sandbox.md says how to prevent that"
)


@functools.cache
def has_own_processes() -> bool:
    """Whether a sandbox can have a process namespace. The kernel refuses it a fresh `/proc` if ours is partly covered.

    The namespace cannot be kept with our `/proc`: CUDA and the validator look their own ids up there.
    """
    command = [_bubblewrap(), "--unshare-user", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    refused = b"mount proc" in subprocess.run(command, capture_output=True, check=False).stderr
    if refused:
        log.warning(SHARED_PROCESSES)
    return not refused


def _bubblewrap() -> str:
    return shutil.which("bwrap") or "bwrap"


def _pythons_libraries() -> dict[str, str]:
    """The Python of `actions/setup-python` finds its own library only through this variable."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    own = [
        folder
        for folder in folders
        if folder and Path(folder).resolve().is_relative_to(Path(sys.base_prefix).resolve())
    ]
    return {"LD_LIBRARY_PATH": os.pathsep.join(own)} if own else {}


def _missing_gpu_device(gpu: int, dev: Path = Path("/dev")) -> Path | None:
    """After a reboot they appear only on CUDA's first use, through a setuid program that no sandbox can run."""
    arguments = {f"nvidia{gpu}": [f"-c{gpu}"], "nvidiactl": ["-c255"], "nvidia-uvm": ["-u", "-c0"]}
    for name, making_it in arguments.items():
        if not (dev / name).exists() and (modprobe := shutil.which("nvidia-modprobe")):
            subprocess.run([modprobe, *making_it], capture_output=True, check=False)
        if not (dev / name).exists():
            return dev / name
    return None


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """A `Launcher` whose processes have no network but a loopback of their own, and none of our environment.

    They read the system's programs and what they are given, and write only to memory that is dropped with them.
    """

    limits: Limits = field(default_factory=Limits)
    gpu: int | None = None
    """The N of the one `/dev/nvidiaN` to bind in. CUDA calls it device 0."""
    hidden: Sequence[Path] = ()
    """Files and folders to mask even inside a readable folder. The home folder always is."""
    readable: Sequence[Path] = ()
    """What every command may read, such as a CUDA toolkit outside `/usr`."""
    writable: Path | None = None
    """A folder of the host to work in, for a build."""
    network: bool = False

    @contextlib.contextmanager
    def __call__(
        self, command: Sequence[str], *, env: Mapping[str, str], readable: Sequence[Path]
    ) -> Iterator[subprocess.Popen[bytes]]:
        program = [Path(command[0])] if Path(command[0]).is_absolute() else []
        visible = [*readable, *self.readable, *program, *map(Path, _NETWORK_FILES if self.network else ())]
        scratch_mib = min(self.limits.disk_mib, self.limits.memory_mib // 4)  # Scratch folders are memory too.
        with contextlib.ExitStack() as stack:
            members = None if has_own_processes() else Members(stack)
            hosts = stack.enter_context(os.fdopen(os.memfd_create("hosts"), "w+b", buffering=0))
            hosts.write(_HOSTS)
            hosts.seek(0)
            arguments = [
                _bubblewrap(),
                *_ISOLATION,
                *(members.arguments if members else ["--unshare-pid"]),
                *([] if self.network else ["--unshare-net", "--ro-bind-data", str(hosts.fileno()), "/etc/hosts"]),
                *mount_arguments(
                    visible, self.hidden, self.writable, self.gpu, scratch_mib << 20, own_proc=not members
                ),
                *("--chdir", str(self.writable.resolve()) if self.writable else "/tmp"),
                *(
                    word
                    for name, value in {**_ENV, **_pythons_libraries(), **env}.items()
                    for word in ("--setenv", name, value)
                ),
                # Should the machine run out of memory between two looks of the watchdog, the kernel kills these first.
                *("--", "choom", "-n", "1000", "--"),
                *("prlimit", "--core=0", f"--nproc={self.limits.processes}", f"--fsize={self.limits.disk_mib << 20}"),
                *("--", *command),
            ]
            keep = [*(() if self.network else (hosts.fileno(),)), *(members.passed_fds if members else ())]
            with watched(arguments, self.limits, pass_fds=keep, folder=self.writable, members=members) as process:
                yield process

    def problem(self) -> str | None:
        """Why this sandbox cannot run here and what to do about it, or None once it has run Python."""
        if shutil.which("bwrap") is None:
            return "bubblewrap is not installed; install version 0.8 or later, as with `apt-get install bubblewrap`"
        if self.gpu is not None and (missing := _missing_gpu_device(self.gpu)):
            return (
                f"there is no {missing}; check the GPU's number, and run `nvidia-smi; nvidia-modprobe -u -c0` as root"
            )
        command = [sys.executable, "-I", "-c", "import socket; socket.create_server(('127.0.0.1', 0))"]
        with self(command, env={}, readable=[Path(sys.prefix), Path(sys.base_prefix)]) as process:
            error = process.communicate()[1].decode(errors="replace").strip()
        if process.returncode == 0:
            return None
        cause = error.splitlines()[-1] if error else f"exit status {process.returncode}"
        if "Unknown option" in error:
            return f"bubblewrap is too old ({cause}); install version 0.8 or later"
        return f"the sandbox does not start ({cause}); docs/sandbox.md says how to allow user namespaces"
