"""What a sandbox sees of the host's files, as arguments to bubblewrap."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_GPU_CONTROLS = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
# Writable, because CUDA names its threads through /proc/self/task. The kernel's controls stay read-only.
_SHARED_PROC = (
    *("--bind", "/proc", "/proc"),
    *(word for name in ("sys", "sysrq-trigger", "irq", "bus") for word in ("--ro-bind-try", *[f"/proc/{name}"] * 2)),
)


def mount_arguments(
    readable: Iterable[Path],
    hidden: Iterable[Path],
    writable: Path | None,
    gpu: int | None,
    scratch_bytes: int,
    *,
    own_proc: bool = True,
) -> list[str]:
    """Every path keeps the name it has on the host, so that links between readable folders still hold."""
    hardware = Path("/sys/devices/system/cpu" if gpu is None else "/sys")
    wanted = [path.absolute() for path in (*map(Path, _SYSTEM), hardware, *readable) if path.exists()]
    # For each real path, whether it is shown. The nearest entry above a file decides, and hiding wins a tie.
    shown = {path.resolve(): True for path in wanted} | {path.resolve(): False for path in (Path.home(), *hidden)}
    shown[Path("/")] = False

    arguments = [*(("--proc", "/proc") if own_proc else _SHARED_PROC), "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        arguments += ["--size", str(scratch_bytes), "--tmpfs", scratch]
    for device in () if gpu is None else (f"/dev/nvidia{gpu}", *_GPU_CONTROLS):
        arguments += ["--dev-bind-try", device, device]
    sealed = ["/", "/dev"]
    for path in sorted(shown):
        if not path.exists() or shown[path] == _shown_by_parent(path, shown):
            continue
        if shown[path]:
            arguments += ["--ro-bind", str(path), str(path)]
        elif path.is_dir():
            arguments += ["--tmpfs", str(path)]
            sealed.append(str(path))
        else:
            arguments += ["--ro-bind", os.devnull, str(path)]
    if writable:
        arguments += ["--bind", str(writable.resolve()), str(writable.resolve())]
    for link in sorted({link for path in wanted for link in _links_on_the_way(path.parts)}):
        if not _shown_by_parent(link, shown):
            arguments += ["--symlink", str(link.readlink()), str(link)]
    # These are memory of no fixed size, and could not be sealed until the mount points in them had been made.
    return arguments + [word for folder in sealed for word in ("--remount-ro", folder)]


def _shown_by_parent(path: Path, shown: dict[Path, bool]) -> bool:
    return next((shown[parent] for parent in path.parents if parent in shown), False)


def _links_on_the_way(parts: Sequence[str]) -> Iterator[Path]:
    """Each symlink that is followed in opening a path that exists."""
    here = Path("/")
    for name in parts:
        step = here / name
        if step.is_symlink():
            yield step
            yield from _links_on_the_way((here / step.readlink()).parts)
        here = step.resolve()
