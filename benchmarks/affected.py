"""Checks the choice of affected ops against a full run: `python -m benchmarks.affected [--world-size N]`.

It seeds several faults at once in the installed torch 2.13.0, runs every op on both trees, and fails if an op's
cases come out differently although `shardbot diff` would not have chosen it.
"""

import argparse
import sys
import tempfile

from shardbot.review.selection import scope_for, scope_of

from shardbot.options import Options
from shardbot.review.pair import pair_of_commits
from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import read_change
from shardbot_validator.names import family
from tests.checkout import Checkout

DTENSOR = "torch/distributed/tensor/"
EDITS = {
    "a helper": ("_ops/utils.py", "dims = [normalize_dim(dim, ndim) for dim in dims]", "dims = list(dims)"),
    "a table": ("_ops/_math_ops.py", 'aten.amin.default: "min"', 'aten.amin.default: "max"'),
    "a list of ops": (
        "_ops/_pointwise_ops.py",
        "    aten.neg.default,\n",
        "    aten.exp.default,\n    aten.neg.default,\n",
    ),
    "a step of decompositions": ("_ops/_view_ops.py", "dim += ndim + 1", "dim += ndim"),
    "a table of the propagator": ("_sharding_prop.py", "            aten.new_ones.default: 1,\n", ""),
    "the dispatcher": ("_dispatch.py", "                args[0]._spec = output_spec\n", ""),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world-size", type=int)
    parser.add_argument("--max-samples", type=int)
    options, host = Options(device="cpu", incorrect_only=True, **vars(parser.parse_args())), Host()
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Checkout(scratch)
        for path, old, new in EDITS.values():
            checkout.edit(DTENSOR + path, old, new)
        change = read_change(checkout.root, "HEAD", None)
    with pair_of_commits(change, options, host) as pair:
        plan, scope = pair.plan(options), scope_of(options, pair.head_registry)
        ops = [*plan.affected.ops, *plan.maybe]
        calls = pair.calls(ops, plan.named)

        def run(op: str) -> tuple[bool, bool] | None:
            """Whether the op differs, and whether it is chosen."""
            try:
                arguments = op, calls.get(family(op), []), scope_for(op, scope, pair.head_registry)
                base, head = pair.base.survey(*arguments), pair.head.survey(*arguments)
            except TaskFailed:
                return None
            before, after = ([(r.id, r.status, r.rule) for r in survey.results] for survey in (base, head))
            return before != after, op in plan.affected.ops or plan.affected.reaches_core(base.executed)

        results = {op: result for op, result in each_done(run, ops, "", host) if result}
    differ = {op for op, (differs, _) in results.items() if differs}
    chosen = {op for op, (_, is_chosen) in results.items() if is_chosen}
    indirect = sum("decomposition" in plan.affected.ops.get(op, "") for op in differ)
    print(f"{len(results)} of {len(ops)} ops ran, {len(chosen)} are chosen, and {len(differ)} differ ", end="")
    print(f"({indirect} through a decomposition). Missed: {sorted(differ - chosen) or 'none'}")
    sys.exit(bool(differ - chosen))


if __name__ == "__main__":
    main()
