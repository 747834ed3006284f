"""The one place that assembles the stages of a review, for `diff`, `validate` and `suggest`."""

from collections.abc import Iterator
from dataclasses import replace

from shardbot.options import Options
from shardbot.review.change.coverage import NO_EDITS, Coverage
from shardbot.review.findings.change_evidence import change_evidence
from shardbot.review.findings.draft import Draft
from shardbot.review.findings.faults import Faults
from shardbot.review.findings.known_faults import known_faults
from shardbot.review.planning.library import OwnPlanner
from shardbot.review.planning.names import Selection
from shardbot.review.planning.plans import Planner
from shardbot.review.planning.subjects import Subjects
from shardbot.review.planning.target import Target
from shardbot.review.running.checking import Checker
from shardbot.review.running.self_test import self_test
from shardbot.review.running.stored_answers import StoredAnswers
from shardbot.review.running.trees import Trees
from shardbot.runner.host import Host

_SUBJECTS_AT_ONCE = 48


def in_groups(targets: list[Target]) -> Iterator[list[Target]]:
    """For a run of whole plans, which would not fit in memory together."""
    return (targets[start : start + _SUBJECTS_AT_ONCE] for start in range(0, len(targets), _SUBJECTS_AT_ONCE))


def begin(trees: Trees, draft: Draft) -> None:
    """Says in the draft what it runs on, and whether the self-test holds there. Raises TaskFailed."""
    problem = self_test(trees)
    draft.run = replace(draft.run, torch=trees.head.registry.torch, device=trees.head.gpu or "cpu")
    if problem:
        draft.undecided_because, draft.undecided_kind = problem, "needs updating"
        return
    if slow := [tree.name for tree in trees.each if not tree.speed_ups]:
        draft.notes.append(f"shardbot's speed-ups do not fit {' or '.join(slow)}, so it ran without them.")
    if mute := [tree.name for tree in trees.each if not tree.can_decide]:
        draft.notes.append(f"shardbot cannot ask {' or '.join(mute)} for decisions, so it ran the cases instead.")


class Engine:
    def __init__(self, trees: Trees, options: Options, host: Host) -> None:
        """Raises UsageError for an unknown name, and TaskFailed if a tree does not import."""
        self.trees, self.options, self.host = trees, options, host
        self.subjects = Subjects(options, *(tree.registry for tree in trees.each))
        self.named = self.subjects.named(options, trees.samples[-1]) if options.ops else Selection()
        self.planner = Planner(
            samples=trees.samples,
            scope=options.scope,
            host=host,
            asked=self.named.opinfos,
            head=trees.head,
            own=OwnPlanner(trees.head, trees.head.registry.library, options.scope, host),
        )

    def checker(self, coverage: Coverage = NO_EDITS, stored: StoredAnswers | None = None) -> Checker:
        return Checker(trees=self.trees, planner=self.planner, coverage=coverage, stored=stored)

    def conclude(self, draft: Draft, checker: Checker, targets: list[Target], new: Faults) -> None:
        """Confirms the first tree's own faults, and adds the subjects that have run to the draft."""
        results, trees = checker.hand_over(targets), self.trees.each
        known = known_faults(trees, results, lambda name: self.subjects[name].origin, self.host, edited=draft.edited)
        faults = Faults(known.findings + new.findings, known.unanswered | new.unanswered)
        draft.add_subjects(targets, results, faults, self.subjects, change_evidence(trees, results, self.host))

    def end(self, draft: Draft, checker: Checker) -> None:
        draft.add_names_without_cases(self.named.reach_nothing)
        draft.notes += [*self.trees.notes, *(note for own in self.trees.samples for note in own.notes), *checker.notes]
