"""`shardbot diff`: what a change does to DTensor's results, its rules and the xfail lists."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace

from shardbot.options import Options
from shardbot.review.checking import Checker
from shardbot.review.edits import Edits
from shardbot.review.impact import Impact
from shardbot.review.investigation import NewFaults
from shardbot.review.library import OwnPlanner
from shardbot.review.pair import Pair, pair_of_builds, pair_of_commits
from shardbot.review.plans import Planner
from shardbot.review.reporting import Draft, in_groups
from shardbot.review.schedule import Target, whole, within_budget
from shardbot.review.self_test import collapse, self_test
from shardbot.review.stored_results import StoredResults
from shardbot.review.subjects import gpu_to_use, scope_of
from shardbot.review.verdict import decide
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot.trees.changes import Change
from shardbot.trees.overlay import Build, Tree, lay_out
from shardbot.xfails import compare_xfails
from shardbot_validator.report import Report, Run
from shardbot_validator.subjects import is_op

_STOPPED = "stopped at the first blocking finding"


class _Diff:
    def __init__(self, pair: Pair, draft: Draft, options: Options, host: Host) -> None:
        self._pair, self._draft, self._options, self._host = pair, draft, options, host
        self._impact = impact = Impact(pair, options, host)
        self._gpu = gpu_to_use(options, pair.head)
        scope, asked = scope_of(options), impact.named.opinfos
        planner = Planner(catalogs=pair.catalogs, scope=scope, host=host, asked=asked, on_gpu=pair.head)
        planner = replace(planner, own=OwnPlanner(pair.head, pair.head_registry.library, scope, host))
        self._checker = Checker(
            head=pair.head, base=pair.base, planner=planner, has_gpu=bool(self._gpu), reach=impact.reach
        )
        self._new = NewFaults(head=pair.head, base=pair.base, host=host, cause_of=impact.cause_of)

    def _prove_harness(self) -> str | None:
        pair = self._pair

        def problem(validator: Validator) -> str | None:
            return self_test(validator) or (self._gpu and self_test(validator, "cuda"))

        with ThreadPoolExecutor(2) as both:
            problems = list(both.map(problem, (pair.head, pair.base)))
        if slow := [
            validator.name for validator in (pair.base, pair.head) if not validator.speed_ups and not any(problems)
        ]:
            self._draft.notes.append(f"shardbot's speed-ups do not fit {' or '.join(slow)}, so it ran without them.")
        return next(filter(None, [*problems, collapse(pair.base_registry, pair.head_registry)]), None)

    def _rounds(self, targets: list[Target]) -> Iterator[None]:
        checker, options = self._checker, self._options
        for chosen in [whole(targets)] if options.exhaustive or options.ops else within_budget(targets, options.budget):
            checker.run(chosen)
            yield
        yield from checker.mutate_toward_the_unreached(targets)

    def _announce(self, targets: list[Target]) -> None:
        draft = replace(self._draft, ops=list(self._draft.ops), findings=list(self._draft.findings), rule_changes=[])
        for target in targets:
            name = target.subject.name
            if faults := [found for found in self._new.findings.values() if found.op == name]:
                draft.add_subject(target, self._checker.shown[name], faults, has_rule=False)
        self._host.found(decide(replace(draft.report(), xfails_not_checked="the run is not over")))

    def _check(self, targets: list[Target]) -> bool:
        """Whether to go on."""
        checker, new, fail_fast = self._checker, self._new, self._options.fail_fast
        for _ in self._rounds(targets):
            known = new.blocking
            new.investigate(checker.shown, fail_fast=fail_fast)
            if new.blocking > known:
                self._announce(targets)
            if fail_fast and new.blocking > 0:
                break
        stopped = fail_fast and new.blocking > 0
        if not (stopped or self._options.incorrect_only):
            checker.find_missing_rules([target for target in targets if target.required_by])
        for name in new.unanswered.keys() & checker.shown.keys():
            checker.shown[name].lost = checker.shown[name].lost or new.unanswered[name]
        self._draft.conclude(checker, targets, self._impact.subjects, new.findings.values())
        return not stopped

    def report(self) -> Report:
        pair, draft, impact, checker, options = self._pair, self._draft, self._impact, self._checker, self._options
        draft.run = replace(draft.run, torch=pair.head_registry.torch, device=self._gpu or "cpu")
        if pair.change is None:
            draft.run = replace(draft.run, base=pair.base_registry.torch, head=pair.head_registry.torch)
        draft.undecided_because = self._prove_harness()
        targets = impact.targets
        writes = (pair.change is None or pair.change.base_is_merged) and not draft.undecided_because
        if targets and not options.ops:
            checker.stored = StoredResults(
                Cache(self._host.cache), pair.base.tree, pair.base_registry, impact.decompositions, writes=writes
            )
        went_on = all(
            self._check(group) for group in (in_groups(targets) if options.exhaustive or options.ops else [targets])
        )
        left = len(targets) - len(draft.ops)
        draft.add_names_without_cases(impact.named.reach_nothing)
        draft.effort = replace(draft.effort, changed_lines=len(impact.reach.lines), subjects_left=left)
        draft.notes += pair.notes + [note for catalog in pair.catalogs for note in catalog.notes] + checker.notes
        is_checked = any(
            op.not_checked is None and (op.op in impact.affected.ops or impact.affected.core) for op in draft.ops
        )
        unreached = impact.reach.unreached(
            checker.executed_at_head, checker.executed_at_base, checked_an_affected_op=is_checked
        )
        report = replace(draft.report(), unreached_lines=unreached)
        if pair.change is None:
            return replace(report, xfails_not_checked="built torches have no test files")
        if not went_on:
            return replace(report, xfails_not_checked=_STOPPED)
        reasons = (
            {target.subject.name: target.why or "" for target in targets if is_op(target.subject.name)}
            if options.ops
            else impact.affected.ops
        )
        any_op = None if options.ops else impact.anywhere or impact.affected.core
        return _with_xfails(report, (pair.base.tree, pair.head.tree), reasons, any_op, options, self._host)


def _with_xfails(
    report: Report, trees: tuple[Tree, Tree], affected: dict[str, str], any_op: str | None, options: Options, host: Host
) -> Report:
    if not options.xfails or options.part[0] != 0:
        return replace(report, xfails_not_checked="they were not asked for")
    return compare_xfails(*trees, affected, options, host, any_op=any_op).add_to(report)


def _draft(change: Change | None, options: Options) -> Draft:
    base, head = (change.base_commit, change.head_commit) if change else (None, None)
    return Draft(Run(command="diff", base=base, head=head, profile=options.profile, seed=options.seed), options)


def _diff(opening: AbstractContextManager[Pair], change: Change | None, options: Options, host: Host) -> Report:
    draft = _draft(change, options)
    try:
        with opening as pair:
            report = _Diff(pair, draft, options, host).report()
    except TaskFailed as failure:
        report = replace(
            draft.report(), undecided_because=str(failure), xfails_not_checked="no rule could be checked either"
        )
    Cache(host.cache).trim()
    return draft.decided(replace(report, uncovered_files=change.uncovered if change else []))


def _leaves_torch_as_it_is(change: Change, options: Options) -> bool:
    return not (options.ops or options.all_registered) and Edits(change).only_comments


def _diff_of_tests_alone(change: Change, options: Options, host: Host) -> Report:
    """Imports torch only if a test file has changed too."""
    draft, build = _draft(change, options), Build.of(host.python)
    draft.run = replace(draft.run, torch=build.version)
    with (
        lay_out(build, change.base, deleted=change.head) as base,
        lay_out(build, change.head, deleted=change.base) as head,
    ):
        report = _with_xfails(draft.report(), (base, head), {}, None, options, host)
    return draft.decided(replace(report, uncovered_files=change.uncovered))


def diff_change(change: Change, options: Options, host: Host) -> Report:
    """Raises UsageError and Cancelled. A tree that does not import gives an undecided report."""
    if _leaves_torch_as_it_is(change, options):
        return _diff_of_tests_alone(change, options, host)
    return _diff(pair_of_commits(change, options, host), change, options, host)


def diff_builds(base_python: str, head_python: str, options: Options, host: Host) -> Report:
    """As `diff_change`, for the torches of two interpreters."""
    return _diff(pair_of_builds(base_python, head_python, options, host), None, options, host)


def planned(opening: AbstractContextManager[Pair], options: Options, host: Host) -> list[tuple[Target, int]]:
    """Each subject that a diff would consider, with the most cases that it would run. Raises TaskFailed."""
    with opening as pair:
        targets = Impact(pair, options, host).targets
    steps = dict.fromkeys(targets, 0)
    for chosen in [whole(targets)] if options.exhaustive or options.ops else within_budget(targets, options.budget):
        steps |= {target: steps[target] + len(own) for target, own in chosen.items()}
    return [(t, min(count * t.subject.workload.step, t.subject.workload.cases)) for t, count in steps.items()]


def plan_of_change(change: Change, options: Options, host: Host) -> list[tuple[Target, int]]:
    return (
        []
        if _leaves_torch_as_it_is(change, options)
        else planned(pair_of_commits(change, options, host), options, host)
    )


def affected_ops(change: Change, options: Options, host: Host) -> list[str]:
    """The subjects that `diff_change` would run. Empty if a tree does not import, which that diff then reports."""
    with contextlib.suppress(TaskFailed):
        return [target.subject.name for target, cases in plan_of_change(change, options, host) if cases]
    return []
