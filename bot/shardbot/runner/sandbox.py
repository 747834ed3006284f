"""Runs a stranger's code under bubblewrap. `mounts` decides what it sees, and `watchdog` what it may use."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardbot.runner.mounts import mount_arguments
from shardbot.runner.watchdog import Limits, watched

__all__ = ["Limits", "Sandbox"]

NOBODY = "65534"
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--uid", NOBODY, "--gid", NOBODY, "--cap-drop", "ALL"),
    *("--hostname", "localhost", "--new-session", "--die-with-parent"),
)
_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "TMPDIR": "/tmp", "USER": "nobody", "LANG": "C.UTF-8"}
_HOSTS = b"127.0.0.1 localhost\n::1 localhost\n"
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")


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
        with os.fdopen(os.memfd_create("hosts"), "w+b", buffering=0) as hosts:
            hosts.write(_HOSTS)
            hosts.seek(0)
            arguments = [
                shutil.which("bwrap") or "bwrap",
                *_ISOLATION,
                *(["--share-net"] if self.network else ["--ro-bind-data", str(hosts.fileno()), "/etc/hosts"]),
                *mount_arguments(visible, self.hidden, self.writable, self.gpu, scratch_mib << 20),
                *("--chdir", str(self.writable.resolve()) if self.writable else "/tmp"),
                *(word for name, value in {**_ENV, **env}.items() for word in ("--setenv", name, value)),
                # Should the machine run out of memory between two looks of the watchdog, the kernel kills these first.
                *("--", "choom", "-n", "1000", "--"),
                *("prlimit", "--core=0", f"--nproc={self.limits.processes}", f"--fsize={self.limits.disk_mib << 20}"),
                *("--", *command),
            ]
            keep = () if self.network else (hosts.fileno(),)
            with watched(arguments, self.limits, pass_fds=keep, folder=self.writable) as process:
                yield process

    def problem(self) -> str | None:
        """Why this sandbox cannot run here and what to do about it, or None once it has run Python."""
        if shutil.which("bwrap") is None:
            return "bubblewrap is not installed; install version 0.8 or later, as with `apt-get install bubblewrap`"
        if self.gpu is not None and not Path(f"/dev/nvidia{self.gpu}").exists():
            return f"there is no /dev/nvidia{self.gpu}; check the GPU's number, and that its driver is loaded"
        command = [sys.executable, "-I", "-c", "import socket; socket.create_server(('127.0.0.1', 0))"]
        with self(command, env={}, readable=[Path(sys.prefix), Path(sys.base_prefix)]) as process:
            error = process.communicate()[1].decode(errors="replace").strip()
        if process.returncode == 0:
            return None
        cause = error.splitlines()[-1] if error else f"exit status {process.returncode}"
        if "Unknown option" in error:
            return f"bubblewrap is too old ({cause}); install version 0.8 or later"
        return f"the sandbox does not start ({cause}); docs/sandbox.md says how to allow user namespaces"
