"""Whether suggested strategies pass under seeds that never saw them: `python -m benchmarks.suggest PYTHON [OP...]`.

The default ops have no rule in torch 2.16.0, and no decomposition either, which keeps the base cheap.
They are ops for which `suggest` writes a strategy. It writes none for `searchsorted` or `replication_pad3d_backward`.
"""

import sys
from dataclasses import replace

from shardbot.options import Options
from shardbot.review.diff import diff_change
from shardbot.runner.host import Host
from shardbot.suggest.scratch import with_strategies
from shardbot.suggest.source import module_of
from shardbot.suggest.trying import suggest_strategies
from shardbot_validator.protocol.report import Report

OPS = (
    "aten.scatter_reduce.two",
    "aten.copy.default",
    "aten.addbmm.default",
    "aten.hash_tensor.default",
    "aten.linalg_matrix_sqrth.default",
    "aten.linalg_polar.default",
    "aten._aminmax.dim",
    "aten._cdist_forward.default",
    "aten._conj_physical.default",
    "aten._linalg_eigvals.default",
    "aten._logcumsumexp.default",
    "aten.hardshrink_backward.default",
    "aten.replication_pad1d_backward.default",
    "aten.replication_pad2d_backward.default",
    "aten._cdist_backward.default",
)
OTHER_SEEDS = (1, 2, 3)


def outcome(report: Report, op: str) -> str:
    """Stricter than the verdict: a fault that would not block counts too."""
    row = next((row for row in report.ops if row.op == op), None)
    if row is None or row.not_checked or row.lost:
        return "undecided"
    faults = [found for found in report.findings if found.op == op and found.change == "new"]
    return f"{faults[0].kind}: {faults[0].rule}" if faults else "pass"


def keeps_a_shard(report: Report, op: str) -> bool:
    gained = (change.rule for change in report.rule_changes if (change.op, change.change) == (op, "gained"))
    return any(all("S(" in side for side in rule.split(" -> ")) for rule in gained)


def main(python: str, *ops: str) -> None:
    options, host = Options(ops=ops or OPS, device="cpu", xfails=False, incorrect_only=True), Host(python=python)
    suggested = suggest_strategies(None, options, host)
    print(module_of(suggested.strategies), *suggested.refusals, sep="\n", file=sys.stderr, flush=True)
    change = with_strategies(None, suggested.strategies, host)
    written = tuple(strategy.op for strategy in suggested.strategies)
    reports = []
    for seed in OTHER_SEEDS:
        reports.append(report := diff_change(change, replace(options, ops=written, seed=seed), host))
        failing = {op: outcome(report, op) for op in written if outcome(report, op) != "pass"}
        print(f"seed {seed}: {report.verdict}, {report.effort.cases:,} cases", failing, file=sys.stderr, flush=True)
    print(f"| Op | Rules | Keeps a shard | {' | '.join(f'Seed {seed}' for seed in OTHER_SEEDS)} |")
    print("|:--|--:|:--|" + ":--|" * len(OTHER_SEEDS))
    for strategy in suggested.strategies:
        kept = "yes" if all(keeps_a_shard(report, strategy.op) for report in reports) else "no"
        outcomes = " | ".join(outcome(report, strategy.op) for report in reports)
        print(f"| `{strategy.op.removeprefix('aten.')}` | {len(strategy.rules)} | {kept} | {outcomes} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
