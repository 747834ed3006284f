"""`shardbot validate`: the rules of one tree."""

from dataclasses import replace

from shardbot.options import Options
from shardbot.review.engine import Engine, begin, in_groups
from shardbot.review.findings.draft import Draft
from shardbot.review.findings.examples import add_gaps_of_examples
from shardbot.review.findings.faults import Faults
from shardbot.review.planning.budget import in_part, spread_evenly, whole
from shardbot.review.planning.target import Target
from shardbot.review.running.missing_rules import find_missing_rules
from shardbot.review.running.trees import Trees, one_tree
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import Change
from shardbot.xfails import op_xfails
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.results import Registry
from shardbot_validator.protocol.subjects import is_op


def _targets(engine: Engine) -> list[Target]:
    asked, subjects = engine.named.ops, engine.subjects
    asked = engine.planner.own.with_backward_ops(asked) if engine.options.backward else asked
    others = subjects.everything(engine.trees.samples[0]) if engine.options.all_registered else set()
    return [
        Target(subject=subjects[name], required_by=asked.get(name, "every op"), group=(name,))
        for name in sorted(asked.keys() | others)
    ]


def _validate(trees: Trees, draft: Draft, options: Options, host: Host, budget: int | None) -> Report:
    _ = options.load or trees.samples[0].opinfos  # Loads while the tree is imported.
    engine = Engine(trees, options, host)
    begin(trees, draft)
    targets, checker = in_part(_targets(engine), options.part), engine.checker()
    for group in in_groups(targets):
        checker.run(spread_evenly(group, budget * len(group) / len(targets)) if budget else whole(group))
        if not options.incorrect_only:
            find_missing_rules(checker, group)
        engine.conclude(draft, checker, group, Faults())
    engine.end(draft, checker)
    if options.backward:
        add_gaps_of_examples(draft, engine.planner.own, engine.subjects)
    if options.ops and options.xfails and options.part[0] == 0:
        ops = sorted(filter(is_op, engine.named.ops))
        return op_xfails(trees.head.tree, engine.named.opinfos, ops, options, host).add_to(draft.report())
    return draft.report()


def validate_ops(change: Change | None, options: Options, host: Host, *, budget: int | None = None) -> Report:
    """Validates the head of `change`, or the installed torch. Raises UsageError and Cancelled."""
    options = options if change else replace(options, xfails=False)  # The installed torch has no test files.
    head = change.head_commit if change else None
    draft = Draft(Run(command="validate", head=head, profile=options.profile, seed=options.seed), options)
    try:
        with one_tree(change, options, host) as trees:
            report = _validate(trees, draft, options, host, budget)
    except TaskFailed as failure:
        report = draft.ended_by(failure)
    Cache(host.cache).trim()
    return draft.decided(report)


def read_registry(change: Change | None, options: Options, host: Host) -> Registry:
    """Raises TaskFailed if the tree does not import."""
    with one_tree(change, options, host) as trees:
        return trees.head.registry
