"""Puts tasks to the trees: the head always anew, and the base through what is stored of it."""

from collections.abc import Callable
from dataclasses import dataclass

from shardbot.review.change.coverage import Coverage
from shardbot.review.planning.target import Target
from shardbot.review.running.batches import check_all, decide_all
from shardbot.review.running.stored_answers import Answer, StoredAnswers
from shardbot.review.running.trees import Trees
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot_validator.protocol.results import Cases, Checked, Decided
from shardbot_validator.protocol.scope import Scope


@dataclass(frozen=True, kw_only=True)
class Asker:
    trees: Trees
    scope: Scope
    host: Host
    coverage: Coverage
    stored: StoredAnswers | None

    @property
    def can_decide(self) -> bool:
        return self.scope.profile.varies_samples and all(tree.can_decide for tree in self.trees.each)

    def _of_the_base(
        self, kind: type[Answer], work: list[Cases], ask: Callable[[list[Cases]], list[Answer | TaskFailed]]
    ) -> list[Answer | TaskFailed]:
        coverage, base = self.coverage, self.trees.each[0]
        how = self.scope, base.speed_ups, coverage.watched_at_base, coverage.may_change_shapes
        return self.stored.through(kind, work, how, ask) if self.stored else ask(work)

    def check_at_head(self, work: list[Cases]) -> list[Checked | TaskFailed]:
        return check_all(self.trees.head, work, self.scope, self.coverage.watched, self.host, "Checking")

    def check_at_base(self, work: list[Cases]) -> list[Checked | TaskFailed]:
        def ask(some: list[Cases]) -> list[Checked | TaskFailed]:
            base, watched = self.trees.each[0], self.coverage.watched_at_base
            return check_all(base, some, self.scope, watched, self.host, "Checking the base")

        return self._of_the_base(Checked, work, ask)

    def _may_decide_otherwise(self, target: Target, at_head: Decided | TaskFailed) -> bool:
        """Not if deciding entered no edited function, and nothing else has changed."""
        if isinstance(at_head, TaskFailed) or self.trees.base is None:
            return False
        is_unseen = bool(target.needs_no_line or self.coverage.watched_at_base) or self.coverage.carrying_out is None
        return is_unseen or any(own.watched for own in at_head.by_case.values())

    def decide(self, work: list[tuple[Target, Cases]]) -> list[tuple[Decided | TaskFailed, Decided | TaskFailed]]:
        """At head and at base."""
        coverage, infers = self.coverage, self.coverage.may_change_shapes

        def ask(some: list[Cases]) -> list[Decided | TaskFailed]:
            base = self.trees.each[0]
            return decide_all(base, some, coverage.watched_at_base, infers, self.host, "Deciding at the base")

        every = [cases for _, cases in work]
        at_head = decide_all(self.trees.head, every, coverage.watched, infers, self.host, "Deciding")
        asked = [at for at, (target, _) in enumerate(work) if self._may_decide_otherwise(target, at_head[at])]
        at_base = dict(zip(asked, self._of_the_base(Decided, [every[at] for at in asked], ask), strict=True))
        return [(own, at_base.get(at, own)) for at, own in enumerate(at_head)]
