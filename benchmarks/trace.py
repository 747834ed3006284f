"""`shardbot trace` beside the bare script under torchrun, in one run: `python -m benchmarks.trace [--ranks N]`."""

import argparse
import re
import resource
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "tests/validator/tracing/transformer.py"
STEPS = 20


def cost(*command: object) -> tuple[float, float]:
    """CPU seconds of the whole command, and of the training steps on all ranks."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    printed = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    whole = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return whole, sum(map(float, re.findall(r"trained in ([\d.]+) CPU s", printed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=[2, 4], default=2)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    script = (SCRIPT, "--steps", STEPS, "--dtypes", options.dtype)
    torchrun = ("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", options.ranks)
    bare = cost(sys.executable, *torchrun, *script)
    traced = cost(sys.executable, "-m", "shardbot", "trace", "--world-size", options.ranks, *script)
    print("| CPU s | torchrun | shardbot trace | Ratio |\n|:--|--:|--:|--:|")
    for name, without, within in zip(("The whole command", f"The {STEPS} steps alone"), bare, traced, strict=True):
        print(f"| {name} | {without:.1f} | {within:.1f} | {within / without:.2f} |")


if __name__ == "__main__":
    main()
