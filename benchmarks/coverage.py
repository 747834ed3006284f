"""The share of DTensor's statements that the cases execute: `python -m benchmarks.coverage [--cases N] [--python EXE]`.

With `--cases`, each op runs only its first N cases and ops of one kind share them, which gives a lower bound.
"""

import argparse
import sys
from collections import Counter

from shardbot.options import Options
from shardbot.review.change.statements import read_source
from shardbot.review.engine import Engine, in_groups
from shardbot.review.planning.budget import Target
from shardbot.review.running.trees import one_tree
from shardbot.review.targets.index import kinds
from shardbot.runner.host import Host
from shardbot.trees.overlay import Build
from shardbot_validator.protocol.checked_code import DISTRIBUTED_CODE, DTENSOR
from shardbot_validator.protocol.subjects import is_op

BEYOND_OPS = ("_api.py", "_redistribute.py", "placement_types.py", "parallel/style.py", "parallel/loss.py")
OTHERS_OF_A_KIND = 2


def executed_lines(host: Host, most: int | None) -> tuple[set[str], set[str]]:
    """By cases, and on import."""
    options = Options(device="cpu")
    with one_tree(None, options, host, marked=DISTRIBUTED_CODE) as trees:
        engine, registry = Engine(trees, options, host), trees.head.registry
        targets = {name: Target(subject=engine.subjects[name]) for name in engine.subjects.everything(trees.samples[0])}
        steps = {name: target.every_step for name, target in targets.items()}
        for first, members in kinds(filter(is_op, targets), registry).items() if most else ():
            steps |= {op: [0] if at <= OTHERS_OF_A_KIND else [] for at, op in enumerate(members)}
            steps[first] = targets[first].every_step[: most // targets[first].subject.workload.step]
        checker = engine.checker()
        for group in in_groups([targets[name] for name in sorted(targets) if steps[name]]):
            checker.run({target: steps[target.subject.name] for target in group})
            checker.hand_over(group)
    return checker.executed_at_head.lines, set(registry.executed_on_import)


def report(title: str, paths: list[str], build: Build, by_cases: set[str], on_import: set[str]) -> None:
    ran, imported, left = Counter(), Counter(), Counter()
    for path in paths:
        for line, (function, statement) in read_source(build.checked_code[path]).by_line.items():
            if not statement.text.startswith("raise"):
                counter = ran if f"{path}:{line}" in by_cases else imported if f"{path}:{line}" in on_import else left
                counter[f"{path.removeprefix(DTENSOR)}: {function.name}"] += 1
    total = ran.total() + imported.total() + left.total()
    print(f"\n{title}: cases execute {ran.total() / total:.0%} of {total:,} statements, ", end="")
    print(f"and {imported.total() / total:.0%} more run on import. Not executed:")
    print("\n".join(f"  {count:3} {name}" for name, count in left.most_common()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--python", default=sys.executable)
    given = parser.parse_args()
    build = Build.of(given.python)
    executed = executed_lines(Host(python=given.python), given.cases)
    rules = [path for path in build.checked_code if "/_ops/" in path and not path.endswith("strategy_validation.py")]
    report("`_ops/`", rules, build, *executed)
    report("The API, redistribution and parallel styles", [DTENSOR + path for path in BEYOND_OPS], build, *executed)


if __name__ == "__main__":
    main()
