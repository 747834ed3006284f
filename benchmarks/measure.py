"""The CPU time, wall time and peak memory of a command with all its descendants."""

import contextlib
import os
import resource
import subprocess
import time
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Cost:
    cpu: float
    wall: float
    peak_mib: float


def _shared_out_memory(root: psutil.Process) -> int:
    """Proportional set sizes, so that pages which forked children share count once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def measure(*command: object, **env: str) -> Cost:
    before, started, peak = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic(), 0
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | env
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=environment) as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, _shared_out_memory(watched))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{command} exited with {process.returncode}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return Cost(cpu, time.monotonic() - started, peak / 2**20)
