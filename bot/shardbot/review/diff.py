"""`shardbot diff`: what a change does to DTensor's results, its rules and the xfail lists."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from shardbot.options import Options
from shardbot.reports.verdict import decide
from shardbot.review.change.edits import Edits
from shardbot.review.engine import Engine, begin, in_groups
from shardbot.review.findings.draft import Draft
from shardbot.review.findings.edited_rules import edited_rules
from shardbot.review.findings.faults import Faults, NewFaults
from shardbot.review.planning.budget import Round, in_part, whole, whole_in_two, within_budget
from shardbot.review.planning.target import Target
from shardbot.review.running.checking import Checker
from shardbot.review.running.earlier_failures import EarlierFailures
from shardbot.review.running.missing_rules import find_missing_rules
from shardbot.review.running.mutating import mutate_toward_the_unreached
from shardbot.review.running.stored_answers import StoredAnswers
from shardbot.review.running.trees import Bench, Trees, laid_out, two_builds, two_commits
from shardbot.review.targets.choosing import Chooser
from shardbot.runner.cache import Cache
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.trees.changes import Change, touches_dtensor
from shardbot.trees.overlay import Build, Tree
from shardbot.xfails import compare_xfails, with_ruleless_checks
from shardbot_validator.protocol.checked_code import DECOMPOSITIONS
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import Check, Decide


class Diff:
    def __init__(self, trees: Trees, options: Options, host: Host, earlier: EarlierFailures | None = None) -> None:
        self._earlier = earlier
        self._trees, self._options, self._host = trees, options, host
        self._base, self._head = trees.each
        self._engine = Engine(trees, options, host)
        self._chooser = Chooser(trees, self._engine.subjects, options)
        self._new = NewFaults(head=self._head, base=self._base, host=host, origin_of=self._chooser.origin_of)
        self._runs_whole_plans = options.exhaustive or bool(options.ops)

    def targets(self) -> list[Target]:
        if self._options.ops:
            subjects, named = self._engine.subjects, self._engine.named.ops.items()
            targets = [Target(subject=subjects[op], why=f"asked for as {name}", required_by=name) for op, name in named]
        else:
            targets = self._chooser.targets()
        return in_part(targets, self._options.part)

    def _schedule(self, targets: list[Target], checker: Checker | None = None) -> Iterator[Round]:
        if self._options.exhaustive or (self._options.ops and not self._options.scope.profile.varies_samples):
            return iter([whole(targets)])
        if self._options.ops:
            return whole_in_two(targets, checker)
        return within_budget(targets, self._options.budget, checker)

    def planned(self) -> list[tuple[Target, int]]:
        """Each target, with the most cases that it would run."""
        targets, cases = self.targets(), Counter[Target]()
        for chosen in self._schedule(targets):
            cases.update({target: len(span) for target, span in chosen.items()})
        return [(target, min(cases[target], target.subject.workload.cases)) for target in targets]

    def checker(self, *, trusts_the_base: bool) -> Checker:
        writes = trusts_the_base and (self._trees.change is None or self._trees.change.base_is_merged)
        stored = StoredAnswers(Cache(self._host.cache, Check, Decide), self._base.tree, writes=writes)
        return self._engine.checker(self._chooser.coverage, stored)

    def rounds(self, checker: Checker, targets: list[Target]) -> Iterator[None]:
        """Runs one round of cases for each that it yields."""
        if self._earlier and self._earlier.run_again(checker, targets):
            yield
        for chosen in self._schedule(targets, checker):
            checker.run(chosen)
            yield
        yield from mutate_toward_the_unreached(checker, targets)

    def _announce(self, draft: Draft, checker: Checker, targets: list[Target]) -> None:
        so_far = replace(
            draft, ops=list(draft.ops), findings=list(draft.findings), rule_changes=[], notes=list(draft.notes)
        )
        findings = self._new.so_far.findings
        faulty = [target for target in targets if any(found.op == target.subject.name for found in findings)]
        so_far.add_subjects(faulty, checker.by_subject, Faults(findings), self._engine.subjects)
        self._host.found(decide(replace(so_far.report(), xfails_not_checked="the run is not over")))

    @property
    def _has_stopped(self) -> bool:
        return self._options.fail_fast and self._new.blocking > 0

    def _investigate(self, draft: Draft, checker: Checker, targets: list[Target]) -> None:
        known = self._new.blocking
        self._new.investigate(checker.by_subject, fail_fast=self._options.fail_fast)
        checker.blocking = {found.op for found in self._new.so_far.findings if found.blocking}
        if self._new.blocking > known:
            self._announce(draft, checker, self._with_reasons(targets, checker))

    def _check(self, draft: Draft, checker: Checker, targets: list[Target]) -> None:
        for _ in self.rounds(checker, targets):
            if self._earlier:
                self._earlier.note(checker.by_subject)
            if not self._new.blocking:  # After the first block, the rest can wait, and share their real ranks.
                self._investigate(draft, checker, targets)
            if self._has_stopped:
                break
        self._investigate(draft, checker, targets)
        if not (self._has_stopped or self._options.incorrect_only):
            find_missing_rules(checker, [target for target in targets if target.required_by])
        left = sum(
            checker.would_reach_the_change(target)
            for target in targets
            if target.subject.name not in checker.by_subject
        )
        draft.effort = replace(draft.effort, subjects_left=draft.effort.subjects_left + left)
        self._engine.conclude(draft, checker, self._with_reasons(targets, checker), self._new.so_far)

    def _with_reasons(self, targets: list[Target], checker: Checker) -> list[Target]:
        """A scout's tie to the change is known only once it has run."""

        def why(target: Target) -> str | None:
            own = checker.by_subject.get(target.subject.name)
            results = own.head.results.values() if own and target.is_a_scout else ()
            edit = next((edit for result in results for edit in checker.coverage.executed_by(result)), None)
            return f"its cases execute the change to {edit.name}" if edit else target.why

        return [replace(target, why=why(target)) for target in targets]

    def _with_the_flips(self, report: Report, targets: list[Target]) -> Report:
        if self._trees.change is None:
            return replace(report, xfails_not_checked="built torches have no test files")
        if self._has_stopped:
            return replace(report, xfails_not_checked="stopped at the first blocking finding")
        reasons, any_op = self._chooser.affected.ops, self._chooser.anywhere or self._chooser.affected.core
        if self._options.ops:
            reasons, any_op = {t.subject.name: t.why or "" for t in targets if is_op(t.subject.name)}, None
        return _with_xfails(report, (self._base.tree, self._head.tree), reasons, any_op, self._options, self._host)

    def report(self, draft: Draft) -> Report:
        if self._trees.change is None:
            draft.run = replace(draft.run, base=self._base.registry.torch, head=self._head.registry.torch)
        targets, draft.edited = self.targets(), edited_rules(self._chooser.affected)
        if targets and not self._base.is_started:
            self._base.start()
            begin(self._trees, draft)
        checker = self.checker(trusts_the_base=not draft.undecided_because)
        for group in in_groups(targets) if self._runs_whole_plans else [targets]:
            if not self._has_stopped:
                self._check(draft, checker, group)
        self._engine.end(draft, checker)
        report = self._with_coverage(draft.report(), checker)
        report = self._with_the_flips(report, targets) if report.concerns_dtensor else report
        return with_ruleless_checks(report, self._head.tree, self._base.registry, self._head.registry)

    def _with_coverage(self, report: Report, checker: Checker) -> Report:
        refused = {
            op.op
            for op in report.ops
            if op.grid and {(c.status, c.base_status) for c in op.grid} == {("refuses", "refuses")}
        }
        checked = {op.op for op in report.ops if op.not_checked is None}
        gaps = checker.coverage.gaps(
            checker.executed_at_head, checker.executed_at_base, checked=checked, refused=refused
        )
        has_news = bool(gaps.changed_lines or checked or report.undecided_because or any(op.lost for op in report.ops))
        return replace(
            report,
            concerns_dtensor=has_news or _concerns_dtensor_anyway(self._trees.change, self._options),
            effort=replace(report.effort, changed_lines=len(gaps.changed_lines)),
            unreached_lines=gaps.unreached_lines,
            uncovered_code=gaps.uncovered,
        )


def _concerns_dtensor_anyway(change: Change | None, options: Options) -> bool:
    """Of all that wakes the bot, only a decomposition may turn out to be none of its business."""
    if change is None or options.ops or options.all_registered:
        return True
    return touches_dtensor(path for path in change.changed if not path.startswith(DECOMPOSITIONS))


def _with_unchecked_files(report: Report, change: Change | None) -> Report:
    return (
        replace(report, uncovered_files=change.uncovered, unchecked_files=change.outside_the_checked_code)
        if change
        else report
    )


def _with_xfails(
    report: Report, trees: tuple[Tree, Tree], affected: dict[str, str], any_op: str | None, options: Options, host: Host
) -> Report:
    if not options.xfails or options.part[0] != 0:
        return replace(report, xfails_not_checked="they were not asked for")
    return compare_xfails(*trees, affected, options, host, any_op=any_op).add_to(report)


def _draft(change: Change | None, options: Options) -> Draft:
    base, head = (change.base_commit, change.head_commit) if change else (None, None)
    return Draft(Run(command="diff", base=base, head=head, profile=options.profile, seed=options.seed), options)


def _diff(
    opening: AbstractContextManager[Trees],
    change: Change | None,
    options: Options,
    host: Host,
    earlier: EarlierFailures | None = None,
) -> Report:
    draft = _draft(change, options)
    try:
        with opening as trees:
            begin(trees, draft)
            report = Diff(trees, options, host, earlier).report(draft)
    except TaskFailed as failure:
        report = replace(draft.ended_by(failure), xfails_not_checked="no rule could be checked either")
    Cache(host.cache).trim()
    return draft.decided(_with_unchecked_files(report, change))


def _leaves_the_checked_code(change: Change, options: Options) -> bool:
    return not (options.ops or options.all_registered) and Edits(change).only_comments


def _diff_of_tests_alone(change: Change, build: Build, options: Options, host: Host) -> Report:
    """Imports torch only if a test file has changed too."""
    draft = _draft(change, options)
    draft.run = replace(draft.run, torch=build.version)
    report = replace(draft.report(), concerns_dtensor=_concerns_dtensor_anyway(change, options))
    if report.concerns_dtensor:
        with laid_out(change, build) as trees:
            report = _with_xfails(report, trees, {}, None, options, host)
    return draft.decided(_with_unchecked_files(report, change))


def diff_change(change: Change, options: Options, host: Host) -> Report:
    """Raises UsageError and Cancelled. A tree that does not import gives an undecided report."""
    with contextlib.closing(Bench(options, host)) as bench:
        return diff_on_a_bench(bench, change, options, host)


def diff_on_a_bench(
    bench: Bench, change: Change, options: Options, host: Host, earlier: EarlierFailures | None = None
) -> Report:
    if _leaves_the_checked_code(change, options):
        return _diff_of_tests_alone(change, bench.build, options, host)
    return _diff(bench.trees(change), change, options, host, earlier)


def diff_builds(base_python: str, head_python: str, options: Options, host: Host) -> Report:
    """As `diff_change`, for the torches of two interpreters."""
    return _diff(two_builds(base_python, head_python, options, host), None, options, host)


def plan_of_change(change: Change, options: Options, host: Host) -> list[tuple[Target, int]]:
    """Raises TaskFailed."""
    if _leaves_the_checked_code(change, options):
        return []
    with two_commits(change, options, host) as trees:
        return Diff(trees, options, host).planned()


def plan_of_builds(base_python: str, head_python: str, options: Options, host: Host) -> list[tuple[Target, int]]:
    with two_builds(base_python, head_python, options, host) as trees:
        return Diff(trees, options, host).planned()


def affected_ops(change: Change, options: Options, host: Host) -> list[str]:
    """The subjects that `diff_change` would run. Empty if a tree does not import, which that diff then reports."""
    with contextlib.suppress(TaskFailed):
        return [target.subject.name for target, cases in plan_of_change(change, options, host) if cases]
    return []
