"""`shardbot trace` beside the bare script under torchrun, in one run: `python -m benchmarks.trace [--ranks N]`."""

import argparse
import contextlib
import ctypes
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "tests/validator/tracing/transformer.py"
STEPS = 20
PR_SET_CHILD_SUBREAPER = 36


def timed(*command: object) -> tuple[float, subprocess.CompletedProcess[str]]:
    """With its CPU seconds, which count the processes that it never waits for."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done


def torchrun(ranks: int) -> tuple[object, ...]:
    return sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", ranks


def cost(*command: object) -> tuple[float, float]:
    """CPU seconds of the whole command, and of the training steps on all ranks."""
    seconds, done = timed(*command)
    done.check_returncode()
    return seconds, sum(map(float, re.findall(r"trained in ([\d.]+) CPU s", done.stdout)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=[2, 4], default=2)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    script = (SCRIPT, "--steps", STEPS, "--dtypes", options.dtype)
    bare = cost(*torchrun(options.ranks), *script)
    traced = cost(sys.executable, "-m", "shardbot", "trace", "--world-size", options.ranks, *script)
    print("| CPU s | torchrun | shardbot trace | Ratio |\n|:--|--:|--:|--:|")
    for name, without, within in zip(("The whole command", f"The {STEPS} steps alone"), bare, traced, strict=True):
        print(f"| {name} | {without:.1f} | {within:.1f} | {within / without:.2f} |")


if __name__ == "__main__":
    main()
