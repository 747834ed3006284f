"""What a whole `shardbot diff` costs beside PyTorch's test file: `python -m benchmarks.xfails --test-file F`.

It replays two incidents on the installed torch, with a warm cache. The whole file's cost is estimated from a random
sample of each class, run one after another in one process as PyTorch's CI runs them.
"""

import argparse
import contextlib
import importlib
import json
import math
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.checkout import Checkout
from tests.xfails.sample import TENSOR_OPS, TEST_FILE, add_replicating_strategy

SCATTERS = ("diagonal_scatter", "select_scatter")


def select_scatter_revert(checkout):
    """Two ops gain strategies and leave `dtensor_fails_no_strategy`, which switches on their unbacked tests."""
    rules = (checkout.root / TENSOR_OPS).read_text()
    entries = [f'    xfail("{op}"),\n' for op in SCATTERS]
    for op, entry in zip(SCATTERS, entries, strict=True):
        checkout.edit(TENSOR_OPS, f"[aten.{op}.default],", "[],")
        checkout.edit(TEST_FILE, entry, "")
    unlisted = (checkout.root / TEST_FILE).read_text()
    opening = "dtensor_fails_no_strategy = {\n"
    checkout.edit(TEST_FILE, opening, opening + "".join(entries))
    checkout.commit()
    checkout.write(TENSOR_OPS, rules)
    checkout.write(TEST_FILE, unlisted)


def prims_where_unblocks_renorm(checkout):
    """A strategy fixes an op that the change never names, through its decomposition."""
    checkout.commit()
    add_replicating_strategy(checkout, "prims.where.default")


def diff_cost(test_file, replay):
    """The CPU seconds of a second run, and the ops that it says flip."""
    with tempfile.TemporaryDirectory() as scratch:
        checkout, report = Checkout(Path(scratch, "pytorch")), Path(scratch, "report.json")
        checkout.write(TEST_FILE, test_file.read_text())
        replay(checkout)
        command = [sys.executable, "-m", "shardbot", "diff", "--repo", checkout.root, "--base", "HEAD"]
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            subprocess.run([*command, "--device", "cpu", "--json", report], stdout=subprocess.DEVNULL, check=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        flips = {flip["op"] for flip in json.loads(report.read_text())["xfails"] if flip["change"] == "new"}
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, sorted(flips)


def whole_file_cost(test_file, per_class):
    """An estimate in CPU seconds, and its standard error."""
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.path.insert(0, str(test_file.parent))
    module = importlib.import_module(test_file.stem)
    total, variance, chance = time.process_time(), 0, random.Random(0)
    for case in list(vars(module).values()):
        if isinstance(case, type) and issubclass(case, unittest.TestCase):
            names = unittest.defaultTestLoader.getTestCaseNames(case)
            if len(names) >= per_class:
                costs = [cost_of(case(name)) for name in chance.sample(names, per_class)]
                total += len(names) * statistics.mean(costs)
                variance += len(names) ** 2 * statistics.variance(costs) / per_class
    return total, math.sqrt(variance)


def cost_of(test):
    started = time.process_time()
    with contextlib.redirect_stdout(None):
        unittest.TestSuite([test]).run(unittest.TestResult())
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test-file", type=Path, required=True, help="PyTorch's test_dtensor_ops.py")
    parser.add_argument("--sample", type=int, default=20, help="tests to time in each class")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1) as pool:
        whole, error = pool.submit(whole_file_cost, arguments.test_file, arguments.sample).result()
    print(f"The whole file: {whole:,.0f} ± {error:,.0f} CPU s, from {arguments.sample} tests of each class", flush=True)
    within_bar = True
    for replay in (select_scatter_revert, prims_where_unblocks_renorm):
        seconds, flips = diff_cost(arguments.test_file, replay)
        print(f"{replay.__name__}: {seconds:.0f} CPU s, 1/{whole / seconds:.0f} of it; flips {flips}", flush=True)
        within_bar &= bool(flips) and seconds <= whole / 20
    sys.exit(0 if within_bar else 1)


if __name__ == "__main__":
    main()
