"""Brings one PR up to date: gathers its state from GitHub, asks the gate, and writes the answer and the state back."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardbot.actions import upgrade
from shardbot.actions.checks import Checks
from shardbot.actions.ledger import Overtaken
from shardbot.actions.stored import Record, with_data
from shardbot.actions.workflow import Workflow
from shardbot.gate import decision as gate
from shardbot.gate.commands import Validate
from shardbot.gate.decision import Memory, PullState
from shardbot.gate.results import Result
from shardbot.gate.stacks import Below, Lower
from shardbot.github import replies
from shardbot.github.connection import Unavailable
from shardbot.github.events import PullEvent
from shardbot.github.mirror import Mirror, Pinned
from shardbot.github.records import MergeGroup, Pull
from shardbot.render.github.comment import MARKER
from shardbot.render.github.display import display

SETTLE_SECONDS = 3.0
_ROUNDS = 8
_EVENT_SECONDS = 3600  # By then, an event has had its workflow run.

Change = Callable[[Record, Pull | None], Record]
"""It is made again until it makes no difference."""


def update(workflow: Workflow, name: str, change: Change, *, event: PullEvent | None = None) -> Record:
    """Update a PR, and then the PRs above it."""
    record = _Update(workflow, name, change, event=event, is_own=True).run()
    waiting, done = [(name, record)], dict[str, Record]()
    while waiting:
        lower_name, lower = waiting.pop()
        is_news = lower.untold and (lower_name not in done or done[lower_name].news != lower.news)
        done[lower_name] = lower
        if is_news:
            waiting += [(str(number), _Update(workflow, str(number)).run()) for number in lower.above]
    for done_name, told in reversed(done.items()):  # Last, so that a job that is run again goes the whole way again.
        if (told.untold or told.left) and (now := workflow.ledger.read(done_name)) and now.news == told.news:
            with contextlib.suppress(Overtaken):
                left = tuple(head for head in now.left if head not in told.left)
                workflow.ledger.replace(done_name, now, now.but(untold=False, left=left))
    return record


@dataclass
class _Update:
    workflow: Workflow
    name: str
    change: Change = lambda record, pull: record
    event: PullEvent | None = None
    is_own: bool = False
    """Whether this workflow run is about this PR. It then trusts nothing that was written before."""
    on_behalf_of: frozenset[str] = frozenset()
    _has_written: bool = False
    _comment: str | None = None
    _checks: Checks = field(init=False)

    def run(self) -> Record:
        """Another workflow run may be doing the same. So after writing, this waits and goes round again."""
        self._checks = Checks(self.workflow, self._record_of)
        for _ in range(_ROUNDS):
            self._has_written = False
            with contextlib.suppress(Overtaken):
                record = self._round()
                if not self._has_written:
                    return record
            time.sleep(SETTLE_SECONDS)
        raise Unavailable(f"other workflow runs keep changing the record of {self.name}")

    def _round(self) -> Record:
        workflow, policy = self.workflow, self.workflow.policy
        old = workflow.ledger.read(self.name)  # First, so that no other run can have seen a newer PR than we do.
        pull = workflow.client.pull_or_merge_group(self.name)
        record = self.change(self._gather(old, pull), pull)
        state = record.state
        if pull and not isinstance(pull, MergeGroup):
            state = replace(state, memory=gate.remember(state, now=workflow.client.connection.answered_at))
            memory = replies.answer_ended_reviews(workflow.client, pull.number, state, policy, finish=with_data)
            state = replace(state, memory=memory)
        state = replace(state, results=_worth_keeping(state))
        record = record.but(state=state, own=gate.decide(state, policy).own if record.head else "clear")
        record = record.but(untold=bool(record.above) and (record.untold or not old or old.news != record.news))
        self._has_written |= workflow.ledger.replace(self.name, old, record)
        self._publish(record, pull)
        return record

    def _gather(self, old: Record | None, pull: Pull | None) -> Record:
        workflow, client = self.workflow, self.workflow.client
        record, is_open = old or Record(), pull is not None and pull.state == "open"
        state, head = record.state, pull.head.sha if pull and is_open else None
        commits, touches, (lower, _, _) = self._pin(record, pull) if pull and is_open else Pinned()
        if old is None and pull:
            age = client.connection.answered_at - pull.updated_at.timestamp() if pull.updated_at else 0
            state = replace(upgrade.recover(workflow, pull, commits), unattended=age > _EVENT_SECONDS)
        elif not is_open:  # It keeps what has ended, for when it is reopened.
            state = replace(state, results=[result for result in state.results if not result.running])
        elif not (commits and commits.compare_alike(state.commits)):
            state = replace(state, results=(), unattended=False)
        if pull and is_open:
            state = replace(state, commits=commits, touches_dtensor=touches, draft=pull.draft, author_can_write=False)
            if isinstance(pull, MergeGroup):
                owner = self._record_of(str(pull.number))
                state = replace(state, memory=owner.state.memory.for_merge_queue() if owner else Memory())
            if gate.depends_on_author(replace(state, results=()), workflow.policy):
                state = replace(state, author_can_write=client.author_can_write(pull))
        return record.but(
            fingerprint=pull.fingerprint if pull else "",
            head=head,
            state=replace(state, below=self._below(lower)),
            lower=lower,
            left=tuple(it for it in dict.fromkeys([*record.left, record.head]) if it and it != head),
        )

    def _pin(self, record: Record, pull: Pull) -> Pinned:
        with tempfile.TemporaryDirectory() as folder:
            mirror, state = Mirror(Path(folder), self.workflow.client), record.state
            if record.fingerprint != pull.fingerprint or state.commits is None:
                return mirror.pin(pull)
            return Pinned(state.commits, state.touches_dtensor, mirror.stack(pull))

    def _below(self, lower: Lower) -> Below:
        """The nearest open PR knows of those below itself, so a tall stack is not read again by each PR."""
        if lower is None:
            return Below(pending=True)
        ledger, records, below = self.workflow.ledger, dict[int, Record | None](), Below()
        for index, number in reversed(list(enumerate(lower))):
            record = records[number] = ledger.read(str(number))
            if record and record.head and record.lower == lower[:index]:
                below = record.state.below
                break
        for number, record in reversed(records.items()):
            record = record or self._record_of(str(number))
            if record and int(self.name) not in record.above:
                told = record.but(above=(*record.above, int(self.name)))
                self._has_written |= ledger.replace(str(number), record, told)
            below = below.plus([(number, record.own if record else "pending")])
        return below

    def _record_of(self, name: str) -> Record | None:
        """That of another PR, which is first brought up to date if it has none."""
        record = self.workflow.ledger.read(name)
        if record is None and name not in self.on_behalf_of:
            _Update(self.workflow, name, on_behalf_of=self.on_behalf_of | {self.name}).run()
            return self.workflow.ledger.read(name)
        return record

    def _publish(self, record: Record, pull: Pull | None) -> None:
        policy, state = self.workflow.policy, record.state
        decision = gate.decide(state, policy)
        is_abandoned = record.head is None and decision.basis == "validating"
        # The comment goes first, so that whoever sees the check can read why.
        if pull and not isinstance(pull, MergeGroup) and (record.head or is_abandoned):
            decision = gate.abandoned(policy) if is_abandoned else decision
            shown = display(decision, policy, head=pull.head.sha, lower=record.lower)
            if (comment := with_data(shown.comment, state.memory)) != self._comment:
                with replies.unless_refused():
                    self.workflow.client.put_comment(pull.number, MARKER, comment, create=shown.announce)
                self._comment, self._has_written = comment, True
        run_on = self.event.head if self.event else None  # GitHub files this workflow run under that commit.
        # Only a push or an opening brings a commit, so any other event has had a run before it.
        runs = {self.workflow.run} if self.event and self.event.brings_commit else {0, self.workflow.run}
        for head in filter(None, dict.fromkeys([record.head, *record.left, run_on])):
            force = self.is_own and head == record.head
            self._has_written |= self._checks.show(head, self.name, record, runs if head == run_on else (), force=force)


def _worth_keeping(state: PullState) -> tuple[Result, ...]:
    """Those under way, and of the commands that count, the last that ended, was complete, or failed."""
    commands = [Validate(), *state.memory.rechecks]
    last = {
        (it.command, it.is_complete, it.fails): it for it in state.results if it.command in commands and not it.running
    }
    return tuple(result for result in state.results if result.running or result in last.values())
