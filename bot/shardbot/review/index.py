"""Which subjects execute which of DTensor's statements, learnt once per build from the build's own DTensor.

It only says where to look first. What a change's cases really executed is measured on the change's own trees.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from shardbot.options import Options
from shardbot.review.catalog import open_catalog
from shardbot.review.plans import Planner
from shardbot.review.running import check_all
from shardbot.review.statements import read_source
from shardbot.review.subjects import Subjects, is_variant
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import parse
from shardbot.runner.validator import Slots, start_validator
from shardbot.trees.overlay import Build, lay_out
from shardbot_validator.results import Checked, Plan, Registry
from shardbot_validator.scope import Scope
from shardbot_validator.subjects import is_op
from shardbot_validator.tasks import DescribeRegistry

_DECOMPOSED_PER_KIND = 12
_RECIPES = ("cases/subjects/*.py", "subjects.py")
"""The index points at their steps by position. For an op it only ranks, so it may outlast a change to the plans."""


@dataclass(frozen=True)
class Index:
    keys: list[str]
    """Of every statement in the build's DTensor."""
    steps: dict[str, list[str]]
    """For each subject, and each step of its plan that ran, a bit for each of `keys`, in hexadecimal."""

    @cached_property
    def _bits(self) -> dict[str, int]:
        return {key: 1 << position for position, key in enumerate(self.keys)}

    @cached_property
    def functions(self) -> set[str]:
        return {key.partition(":")[0] for key in self.keys}

    @cached_property
    def executed(self) -> dict[str, list[int]]:
        return {subject: [int(step, 16) for step in steps] for subject, steps in self.steps.items()}

    @cached_property
    def _anywhere(self) -> int:
        anywhere = 0
        for step in (step for steps in self.executed.values() for step in steps):
            anywhere |= step
        return anywhere

    def bits(self, keys: Iterable[str]) -> int:
        """Of those that some case executed."""
        return sum({self._bits.get(key, 0) for key in keys}) & self._anywhere


def kinds(ops: Iterable[str], registry: Registry) -> dict[str, list[str]]:
    """Groups the ops that take the same way through dispatch, each under the one that stands for them."""
    groups, views = defaultdict(list), set(registry.views)
    for count, op in enumerate(sorted(ops, key=lambda op: (is_variant(op), len(op), op))):
        rule, (_, name, overload) = registry.rules.get(op), op.split(".")
        if rule and rule.kind:
            function = rule.function is not None and registry.definitions[rule.function].name
            form = name.endswith("_"), "_foreach_" in name, "out" in overload, op in views
            groups[function, form, tuple(rule.tables)].append(op)
        else:
            groups[count % _DECOMPOSED_PER_KIND].append(op)  # type: ignore[index]
    return {members[0]: members for members in groups.values()}


def _mask(checked: Checked, positions: Mapping[str, int]) -> str:
    return f"{sum({1 << positions[line] for line in checked.executed if line in positions}):x}"


def _learn(build: Build, host: Host) -> tuple[Index, bool]:
    """The index, and whether it is whole."""
    options = Options()
    with contextlib.ExitStack() as stack:
        tree = stack.enter_context(lay_out(build, {}))
        validator = stack.enter_context(
            start_validator("the build", tree, options, host, Slots(host.jobs), with_coverage=True)
        )
        catalog = stack.enter_context(open_catalog(tree, options, host))
        subjects = Subjects(options, registry := validator.run(DescribeRegistry()))
        everything = subjects.everything(catalog)
        names = [*kinds(filter(is_op, everything), registry), *sorted(name for name in everything if not is_op(name))]
        workloads = {name: load for name in names if not (load := subjects[name].workload).needs_cuda}
        counts = {name: load.step if is_op(name) else load.cases for name, load in workloads.items()}
        plans = Planner(catalogs=[catalog], scope=Scope(), host=host).plan(counts)
        steps = [
            plan.cases.only(plan.cases.cases[start : start + workloads[name].step])
            for name, plan in sorted(plans.items())
            if isinstance(plan, Plan)
            for start in range(0, min(counts[name], len(plan.cases.cases)), workloads[name].step)
        ]
        results = check_all(validator, steps, Scope(), [], host, "Learning what each subject executes")
    statements = {
        f"{path}:{line}": statement.key
        for path, content in build.dtensor.items()
        for line, (_, statement) in read_source(content).by_line.items()
    }
    keys = {key: position for position, key in enumerate(dict.fromkeys(statements.values()))}
    positions = {line: keys[key] for line, key in statements.items()}
    masks = defaultdict(list)
    for cases, checked in zip(steps, results, strict=True):
        masks[cases.subject].append(_mask(checked, positions) if isinstance(checked, Checked) else "0")
    lost = sum(not isinstance(checked, Checked) for checked in results)
    return Index(list(keys), dict(masks)), lost * 20 < len(results)


def index_of(build: Build, host: Host) -> Index:
    cache, key = Cache(host.cache, _RECIPES), ("index", build.key)
    if stored := cache.get(key):
        return parse(Index, stored)
    index, is_whole = _learn(build, host)
    if is_whole:
        cache.put(key, {"keys": index.keys, "steps": index.steps})
    return index
