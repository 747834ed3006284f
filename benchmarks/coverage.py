"""The share of DTensor's statements that the cases execute: `python -m benchmarks.coverage [--cases N] [--python EXE]`.

With `--cases`, each op runs only its first N cases and ops of one kind share them, which gives a lower bound.
With `--training`, it measures the code that training runs use, and runs only the subjects and ops written for that.
"""

import argparse
import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable

from shardbot.options import Options
from shardbot.review.change.statements import read_source
from shardbot.review.engine import Engine, in_groups
from shardbot.review.planning.target import Target
from shardbot.review.running.trees import one_tree
from shardbot.review.targets.kinds import kinds
from shardbot.runner.host import Host
from shardbot.trees.overlay import Build
from shardbot_validator.protocol.checked_code import DISTRIBUTED_CODE, DTENSOR, FSDP
from shardbot_validator.protocol.subjects import OPERATIONS, is_op

BEYOND_OPS = ("_api.py", "_redistribute.py", "placement_types.py", "parallel/style.py", "parallel/loss.py")
TRAINING = (
    *FSDP,
    "torch/distributed/device_mesh.py",
    "torch/distributed/_functional_collectives.py",
    f"{DTENSOR}experimental/_context_parallel/",
)
OTHERS_OF_A_KIND = 2


def is_attention(name: str) -> bool:
    return "scaled_dot_product" in name


def is_for_training(subject: str) -> bool:
    if is_op(subject):
        return is_attention(subject)
    return any(
        prefix.startswith(own) or own.startswith(prefix) for own in OPERATIONS[subject].area for prefix in TRAINING
    )


def executed_lines(host: Host, most: int | None, is_wanted: Callable[[str], bool]) -> tuple[set[str], set[str]]:
    """By cases, and on import."""
    options = Options(device="cpu")
    with one_tree(None, options, host, marked=DISTRIBUTED_CODE) as trees:
        engine, registry = Engine(trees, options, host), trees.head.registry
        names = filter(is_wanted, engine.subjects.everything(trees.samples[0]))
        targets = {name: Target(subject=engine.subjects[name]) for name in names}
        counts = {name: target.subject.workload.cases for name, target in targets.items()}
        for first, members in kinds(filter(is_op, targets), registry).items() if most else ():
            counts |= {
                op: targets[op].subject.workload.step * (at <= OTHERS_OF_A_KIND) for at, op in enumerate(members)
            }
            counts[first] = most
        checker = engine.checker()
        for group in in_groups([targets[name] for name in sorted(targets) if counts[name]]):
            checker.run({target: range(counts[target.subject.name]) for target in group})
            checker.hand_over(group)
    return checker.executed_at_head.lines, set(registry.executed_on_import)


def statements(build: Build, paths: Iterable[str], is_wanted: Callable[[str], bool] = lambda _: True) -> dict[str, str]:
    """`path:line` of each statement but `raise`, with the function that it is in."""
    return {
        f"{path}:{line}": f"{path.removeprefix(DTENSOR)}: {function.name}"
        for path in paths
        for line, (function, statement) in read_source(build.checked_code[path]).by_line.items()
        if is_wanted(function.name) and not statement.text.startswith("raise")
    }


def report(
    title: str, lines: dict[str, str], by_cases: set[str], on_import: set[str], *, lists_the_rest: bool = True
) -> None:
    ran, imported = lines.keys() & by_cases, (lines.keys() & on_import) - by_cases
    print(f"\n{title}: cases execute {len(ran):,} of {len(lines):,} statements ({len(ran) / len(lines):.0%}), ", end="")
    print(f"and {len(imported) / len(lines):.0%} more run on import.{' Not executed:' * lists_the_rest}")
    left = Counter(function for line, function in lines.items() if line not in ran and line not in imported)
    for function, count in left.most_common() if lists_the_rest else ():
        print(f"  {count:3} {function}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--training", action="store_true")
    parser.add_argument("--python", default=sys.executable)
    given = parser.parse_args()
    build, host = Build.of(given.python), Host(python=given.python)
    executed = executed_lines(host, given.cases, is_for_training if given.training else lambda _: True)
    rules = [path for path in build.checked_code if "/_ops/" in path and not path.endswith("strategy_validation.py")]
    if given.training:
        parts = {
            own: statements(build, (path for path in build.checked_code if path.startswith(own))) for own in TRAINING
        }
        parts["The attention rules"] = statements(build, rules, is_attention)
        for title, lines in parts.items():
            report(title, lines, *executed)
        report("Together", dict(ChainMap(*parts.values())), *executed, lists_the_rest=False)
    else:
        report("`_ops/`", statements(build, rules), *executed)
        beyond = statements(build, (DTENSOR + path for path in BEYOND_OPS))
        report("The API, redistribution and parallel styles", beyond, *executed)


if __name__ == "__main__":
    main()
