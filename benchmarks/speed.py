"""shardbot beside PyTorch's own validator, in one run: `python -m benchmarks.speed [--registry REPORT]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Cost, measure
from tests.checkout import Checkout
from tests.command import MATH_OPS, RIGHT_AMIN, WRONG_AMIN

OPS = "add,mul,mm,bmm,squeeze,sum,cumsum,softmax,gather,transpose"
PEER = (sys.executable, "-m", "torch.distributed.tensor._ops.strategy_validation", "--device", "cpu", "--op")
SHARDBOT = (sys.executable, "-m", "shardbot")


def shown(name: str, cost: Cost) -> Cost:
    print(f"| {name} | {cost.cpu:.1f} | {cost.wall:.1f} | {cost.peak_mib:.0f} |", flush=True)
    return cost


def with_empty_cache(ops: str) -> Cost:
    with tempfile.TemporaryDirectory() as cache:
        peer_scope = ("--profile", "pytorch", "--device", "cpu", "--jobs", 1)
        return measure(*SHARDBOT, "validate", ops, *peer_scope, SHARDBOT_CACHE=cache)


def warm(*arguments: object) -> Cost:
    measure(*SHARDBOT, *arguments, "--device", "cpu")
    return measure(*SHARDBOT, *arguments, "--device", "cpu")


def one_op_diff() -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Checkout(scratch)
        checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
        return warm("diff", "--repo", checkout.root, "--base", "HEAD")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--registry", type=Path, help="also validate every overload, and write that report here")
    registry = parser.parse_args().registry
    print("| Run | CPU s | Wall s | Peak MiB |\n|:--|--:|--:|--:|")
    peer_whole = shown("peer, ten ops", measure(*PEER, OPS)).cpu
    peer = peer_whole - shown("peer, `abs`", measure(*PEER, "abs")).cpu
    ours_whole = shown("shardbot, ten ops", with_empty_cache(OPS)).cpu
    ours = ours_whole - shown("shardbot, `abs`", with_empty_cache("abs")).cpu
    squeeze = shown("peer, `squeeze`", measure(*PEER, "squeeze"))
    diff = shown("`diff` of a one-op edit, warm cache", one_op_diff())
    scaled = ("validate", "squeeze,transpose,mm,bmm")
    two = shown("default profile, four ops, `--jobs 2`", warm(*scaled, "--jobs", 2))
    one = shown("default profile, four ops, `--jobs 1`", measure(*SHARDBOT, *scaled, "--device", "cpu", "--jobs", 1))
    if registry:
        everything = measure(*SHARDBOT, "validate", "--all-registered", "--device", "cpu", "--json", registry)
        shown("`--all-registered`", everything)
        print(f"\nThe whole registry costs {everything.cpu / peer:.1f} times the CPU of the peer's ten ops.")
    print(f"\nWith start-up (`abs`) taken off both, shardbot is {peer / ours:.1f} times as fast as the peer.")
    print(f"With start-up, it is {peer_whole / ours_whole:.1f} times as fast.")
    print(f"A one-op diff takes {diff.wall / squeeze.wall:.2f} times the wall time of the peer's `squeeze`.")
    print(f"Two jobs are {one.wall / two.wall:.2f} times as fast as one, start-up included.")


if __name__ == "__main__":
    main()
