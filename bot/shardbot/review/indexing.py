"""Learns the index once for each build, by running a few cases of every kind of subject on the build's own code."""

from collections import defaultdict

from shardbot.options import Options
from shardbot.review.change.statements import read_source
from shardbot.review.engine import Engine
from shardbot.review.running.batches import check_all
from shardbot.review.running.trees import one_tree
from shardbot.review.targets.index import Index, kinds, union
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import parse
from shardbot.trees.overlay import Build
from shardbot_validator.protocol.checked_code import DISTRIBUTED_CODE
from shardbot_validator.protocol.results import Cases, Checked, Plan
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import PlanCases

_MOST_FAILED_SHARE = 0.05


def _steps(engine: Engine) -> list[Cases]:
    """The first step of each kind of op, and every step of the other subjects."""
    everything = engine.subjects.everything(engine.trees.samples[0])
    ops = kinds(filter(is_op, everything), engine.trees.head.registry)
    names = [*ops, *sorted(name for name in everything if not is_op(name))]
    workloads = {name: engine.subjects[name].workload for name in names}
    workloads = {name: load for name, load in workloads.items() if load.is_in_the_index}
    counts = {name: load.step if is_op(name) else load.cases for name, load in workloads.items()}
    return [
        plan.cases.only(plan.cases.cases[start : start + workloads[name].step])
        for name, plan in sorted(engine.planner.plan(counts).items())
        if isinstance(plan, Plan)
        for start in range(0, min(counts[name], len(plan.cases.cases)), workloads[name].step)
    ]


def _learn(build: Build, host: Host) -> tuple[Index, bool]:
    """The index, and whether it is whole enough to keep."""
    options = Options(device="cpu")
    with one_tree(None, options, host, marked=DISTRIBUTED_CODE) as trees:
        steps = _steps(Engine(trees, options, host))
        results = check_all(trees.head, steps, options.scope, [], host, "Learning what each subject executes")
    key_at = {
        f"{path}:{line}": statement.key
        for path, content in build.checked_code.items()
        if path.startswith(DISTRIBUTED_CODE)
        for line, (_, statement) in read_source(content).by_line.items()
    }
    bits = {key: 1 << position for position, key in enumerate(dict.fromkeys(key_at.values()))}
    executed = defaultdict(list)
    for cases, checked in zip(steps, results, strict=True):
        lines = checked.executed if isinstance(checked, Checked) else []
        executed[cases.subject].append(f"{union(bits[key_at[line]] for line in lines if line in key_at):x}")
    failed = sum(not isinstance(checked, Checked) for checked in results)
    return Index(list(bits), dict(executed)), failed < _MOST_FAILED_SHARE * len(results)


def index_of(build: Build, host: Host) -> Index:
    cache, key = Cache(host.cache, PlanCases), ("index", build.key)
    if stored := cache.get(key):
        return parse(Index, stored)
    index, is_whole = _learn(build, host)
    if is_whole:
        cache.put(key, {"keys": index.keys, "steps": index.steps})
    return index
