"""Mutates DTensor's rules and shared code, and lists the mutants for which the default diff sees no difference at all.

    python -m benchmarks.mutants [--seed N] [--count N] [--python EXE]

Read each survivor: it is harmless, or a case that the plans lack. A run stops at the first case that differs, and one
base serves every mutant.
"""

import argparse
import ast
import contextlib
import copy
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from shardbot.options import Options
from shardbot.review.diff import Diff
from shardbot.review.running.trees import Bench, Trees
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build
from shardbot_validator.protocol.checked_code import DTENSOR
from shardbot_validator.protocol.results import CaseResult

MUTATED = tuple(DTENSOR + name for name in ("_ops/", "_sharding_prop.py", "_dispatch.py", "_redistribute.py"))
OTHER_COMPARISON = {
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.In: ast.NotIn, ast.NotIn: ast.In},
}
OTHER_PLACEMENT = {
    "Shard": "Replicate()",
    "_ShardingPlaceholder": "Replicate()",
    "Partial": "Replicate()",
    "Replicate": "Partial()",
}


@dataclass(frozen=True)
class Mutant:
    path: str
    node: ast.expr
    text: str

    def applied_to(self, source: bytes) -> bytes:
        lines, node = source.splitlines(keepends=True), self.node
        start, end = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
        return b"".join([*lines[: node.lineno - 1], start, f"({self.text})".encode(), end, *lines[node.end_lineno :]])

    def __str__(self) -> str:
        return f"{self.path.rpartition('/')[2]}:{self.node.lineno}: `{ast.unparse(self.node)}` to `{self.text}`"


def replacements(node: ast.AST, imported: str) -> Iterator[str]:
    match node:
        case ast.Compare(ops=[operator]) if type(operator) in OTHER_COMPARISON:
            changed = copy.copy(node)
            changed.ops = [OTHER_COMPARISON[type(operator)]()]
            yield ast.unparse(changed)
        case ast.BinOp(op=ast.Add() | ast.Sub(), right=ast.Constant(value=1)):
            yield ast.unparse(node.left)
        case ast.BoolOp(values=values):
            yield from (ast.unparse(ast.BoolOp(node.op, values[:at] + values[at + 1 :])) for at in range(len(values)))
        case ast.Call(func=ast.Name(id=name)) if name in OTHER_PLACEMENT and OTHER_PLACEMENT[name][:-2] in imported:
            yield OTHER_PLACEMENT[name]


def deciding_code(node: ast.AST) -> Iterator[ast.AST]:
    """Leaves out what only raises: breaking a check that never fires changes nothing."""
    is_a_check = isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise) and not node.orelse
    if not (is_a_check or isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from deciding_code(child)


def all_mutants(build: Build) -> Iterator[Mutant]:
    for path, source in build.checked_code.items():
        if path.startswith(MUTATED) and not path.endswith("strategy_validation.py"):
            module = ast.parse(source)
            imported = " ".join(ast.unparse(node) for node in module.body if isinstance(node, ast.ImportFrom))
            functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
            nodes = dict.fromkeys(
                node for function in functions for top in function.body for node in deciding_code(top)
            )
            yield from (Mutant(path, node, text) for node in nodes for text in replacements(node, imported))


def first_difference(trees: Trees, options: Options, host: Host) -> tuple[str | None, bool]:
    """The subject of the first case that differs, and whether any case executed the mutant."""
    diff = Diff(trees, options, host)
    targets, checker = diff.targets(), diff.checker(trusts_the_base=True)

    def essence(result: CaseResult) -> object:
        return result.status, result.rule, result.collectives, result.fingerprint

    for _ in diff.rounds(checker, targets):
        for name, own in checker.by_subject.items():
            head, base = own.head.results, own.base.results
            if own.why_incomplete or any(essence(head[at]) != essence(base[at]) for at in head.keys() & base.keys()):
                return name, True
    return None, any(seen.executed_an_edit for name in checker.by_subject if (seen := checker.seen(name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--python", default=sys.executable)
    given = parser.parse_args()
    options, host, survivors = Options(device="cpu"), Host(python=given.python), 0
    with contextlib.closing(Bench(options, host, keeps_the_base_ready=True)) as bench:
        released = bench.build.checked_code
        for mutant in random.Random(given.seed).sample(list(all_mutants(bench.build)), given.count):
            files = released | {mutant.path: mutant.applied_to(released[mutant.path])}
            change = Change(base_commit="", head_commit=None, base=released, head=files, changed=(mutant.path,))
            try:
                with bench.trees(change) as trees:
                    subject, is_reached = first_difference(trees, options, host)
            except TaskFailed:
                subject = "the import"
            survivors += not subject
            outcome = f"seen in {subject}" if subject else f"SURVIVED, {'' if is_reached else 'not '}executed"
            print(outcome, mutant, sep=": ", flush=True)
    print(f"{survivors} of {given.count} mutants survive under seed {given.seed}.")


if __name__ == "__main__":
    main()
