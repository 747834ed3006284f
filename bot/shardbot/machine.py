"""What a worker, or a job of Actions, takes of its machine: a device, a sandbox and a scratch folder."""

import contextlib
import importlib.metadata
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from shardbot.errors import UsageError
from shardbot.runner.host import Host, Launcher, launch_directly
from shardbot.runner.sandbox import Limits, Sandbox
from shardbot.settings import Settings


def gpus() -> list[int]:
    """The N of each `/dev/nvidiaN`."""
    return sorted(int(path.name.removeprefix("nvidia")) for path in Path("/dev").glob("nvidia[0-9]*"))


def uses_cpu(device: str) -> bool:
    return device == "cpu" or (device == "auto" and (not gpus() or "+cpu" in importlib.metadata.version("torch")))


@contextlib.contextmanager
def claim_gpu(device: str) -> Iterator[int | None]:
    """A GPU that no other worker on this machine has, or None for the CPU."""
    if uses_cpu(device):
        yield None
        return
    wanted = [gpu for gpu in gpus() if device in ("auto", "cuda", f"cuda:{gpu}")]
    if not wanted:
        raise UsageError(f"this machine has no GPU for the device {device}: no /dev/nvidia{device[5:] or '0'}")
    for gpu in wanted:
        if lock := try_lock(Path(tempfile.gettempdir(), f"shardbot-gpu-{gpu}.lock")):
            with contextlib.ExitStack() as held:
                held.callback(lock.release)
                yield gpu
            return
    raise UsageError(f"every GPU that the device {device} allows has a worker already")


def host(settings: Settings, gpu: int | None, *, hidden: Sequence[Path]) -> Host:
    made = Host(launcher=launcher(settings, gpu, hidden=hidden))
    return replace(made, jobs=settings.jobs or made.jobs)


def launcher(settings: Settings, gpu: int | None, *, hidden: Sequence[Path]) -> Launcher:
    if not settings.sandbox:
        if gpu is not None:
            os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=str(gpus().index(gpu)))
        return launch_directly
    limits = Limits(seconds=int(settings.run_timeout_seconds) + 60, memory_mib=settings.memory_mib)
    sandbox = Sandbox(limits=limits, gpu=gpu, hidden=hidden)
    if problem := sandbox.problem():
        raise UsageError(f"PR code needs a sandbox, but {problem}. To run without one, set SHARDBOT_SANDBOX=off")
    return sandbox


@contextlib.contextmanager
def own_scratch() -> Iterator[None]:
    """Keep this process's temporary files in one folder, and remove the folders of workers that were killed."""
    for marker in Path(tempfile.gettempdir()).glob("shardbot-worker-*/in-use"):
        with contextlib.suppress(OSError):
            if try_lock(marker):
                shutil.rmtree(marker.parent)
    scratch = tempfile.TemporaryDirectory(prefix="shardbot-worker-", ignore_cleanup_errors=True)
    with scratch as folder, FileLock(starting := Path(folder, "starting")):
        starting.rename(Path(folder, "in-use"))  # Never seen unlocked under that name.
        tempfile.tempdir = folder
        yield


def try_lock(path: Path) -> FileLock | None:
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock
