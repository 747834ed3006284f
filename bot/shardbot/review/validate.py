"""`shardbot validate`: the rules of one tree."""

import contextlib
from dataclasses import replace

from shardbot.options import Options
from shardbot.review.catalog import Catalog, open_catalog
from shardbot.review.checking import Checker
from shardbot.review.library import OwnPlanner
from shardbot.review.names import Selection
from shardbot.review.plans import Planner
from shardbot.review.reporting import Draft, in_groups
from shardbot.review.schedule import Target, in_part, whole, within_budget
from shardbot.review.self_test import self_test
from shardbot.review.subjects import Subjects, gpu_to_use, scope_of
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Slots, Validator, start_validator
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build, lay_out
from shardbot.xfails import op_xfails
from shardbot_validator.report import Report, Run
from shardbot_validator.results import Registry
from shardbot_validator.subjects import is_op
from shardbot_validator.tasks import DescribeRegistry

_TREE = "the tree"


def _validate(
    validator: Validator, catalog: Catalog, draft: Draft, options: Options, host: Host, budget: int | None
) -> Report:
    _ = options.load or catalog.opinfos  # Loads while the tree is imported.
    registry = validator.run(DescribeRegistry())
    subjects, gpu = Subjects(options, registry), gpu_to_use(options, validator)
    named = subjects.named(options, catalog) if options.ops else Selection()
    draft.run = replace(draft.run, torch=registry.torch, device=gpu or "cpu")
    draft.undecided_because = self_test(validator) or (gpu and self_test(validator, "cuda"))
    names = sorted(named.ops.keys() | (subjects.everything(catalog) if options.all_registered else set()))
    targets = in_part(
        [
            Target(subject=subjects[n], required_by=named.ops.get(n, "every op"), group=(n,), at_least_one_step=True)
            for n in names
        ],
        options.part,
    )
    planner = Planner(catalogs=[catalog], scope=scope_of(options), host=host, asked=named.opinfos, on_gpu=validator)
    planner = replace(planner, own=OwnPlanner(validator, registry.library, planner.scope, host))
    checker = Checker(head=validator, planner=planner, has_gpu=bool(gpu))
    for group in in_groups(targets):
        for chosen in (
            within_budget(group, budget * len(group) / len(targets), evenly=True) if budget else [whole(group)]
        ):
            checker.run(chosen)
        if not options.incorrect_only:
            checker.find_missing_rules(group)
        draft.conclude(checker, group, subjects)
    draft.add_names_without_cases(named.reach_nothing)
    draft.notes += catalog.notes + checker.notes
    if options.ops and options.xfails and options.part[0] == 0:
        return op_xfails(validator.tree, named.opinfos, sorted(filter(is_op, named.ops)), options, host).add_to(
            draft.report()
        )
    return draft.report()


def validate_ops(change: Change | None, options: Options, host: Host, *, budget: int | None = None) -> Report:
    """Validates the head of `change`, or the installed torch. Raises UsageError and Cancelled."""
    options = options if change else replace(options, xfails=False)  # The installed torch has no test files.
    head = change.head_commit if change else None
    draft = Draft(Run(command="validate", head=head, profile=options.profile, seed=options.seed), options)
    with contextlib.ExitStack() as stack:
        files, deleted = (change.head, change.base) if change else ({}, ())
        tree = stack.enter_context(lay_out(Build.of(host.python), files, deleted=deleted))
        validator = stack.enter_context(start_validator(_TREE, tree, options, host, Slots(host.jobs)))
        try:
            report = _validate(
                validator, stack.enter_context(open_catalog(tree, options, host)), draft, options, host, budget
            )
        except TaskFailed as failure:
            report = replace(draft.report(), undecided_because=str(failure))
    Cache(host.cache).trim()
    return draft.decided(report)


def read_registry(change: Change | None, options: Options, host: Host) -> Registry:
    """Raises TaskFailed if the tree does not import."""
    with (
        lay_out(Build.of(host.python), change.head if change else {}) as tree,
        start_validator(_TREE, tree, options, host, Slots(1)) as validator,
    ):
        return validator.run(DescribeRegistry())
