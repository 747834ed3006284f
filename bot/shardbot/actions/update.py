"""Brings one PR up to date: gathers its state from GitHub, asks the gate, and writes the answer and the state back."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardbot.actions import upgrade
from shardbot.actions.memory import Conversation
from shardbot.actions.stored import CheckData, pack_to_fit, unpack, with_data
from shardbot.actions.workflow import Workflow
from shardbot.gate import decision as gate
from shardbot.gate.commands import Validate
from shardbot.gate.decision import Decision, PullState
from shardbot.gate.policy import is_worse
from shardbot.gate.results import Result
from shardbot.gate.stacks import Below
from shardbot.github import replies
from shardbot.github.mirror import Mirror
from shardbot.github.records import CheckText, MergeGroup, Pull
from shardbot.render.github.comment import MARKER
from shardbot.render.github.display import Check, Display, display

SETTLE_SECONDS = 3.0
_ROUNDS = 4


@dataclass(frozen=True)
class Snapshot:
    """One open PR, as GitHub has it now."""

    name: str
    pull: Pull
    state: PullState
    conversation: Conversation
    check: CheckText | None
    data: CheckData | None


def read_pull(workflow: Workflow, name: str, pull: Pull, *, for_command: bool = False) -> Snapshot:
    client, policy = workflow.client, workflow.policy
    conversation = Conversation.read(workflow, pull.number)
    check, data = _stored_on(workflow, pull)
    if data and data.fingerprint == pull.fingerprint:
        commits, touches = data.commits, data.touches_dtensor
    else:
        with tempfile.TemporaryDirectory() as folder:
            commits, touches = Mirror(Path(folder), client).pin(pull)
    state = PullState(
        commits=commits,
        touches_dtensor=touches,
        draft=pull.draft,
        memory=conversation.memory(),
        below=_read_below(workflow, pull),
        overdue=True,  # Nothing would close an advisory check that a failed job left open.
    )
    if data and data.commits and commits and data.commits.base == commits.base:
        state = replace(state, results=data.results, memory=replace(state.memory, shown=data.shown))
    elif check and commits and not data:
        state = replace(state, results=upgrade.results_in(check, commits))
        state = replace(state, memory=gate.remember(state, now=0))
    if for_command or gate.depends_on_author(replace(state, results=()), policy):
        state = replace(state, author_can_write=client.author_can_write(pull))
        if not gate.may_run(state, policy):
            state = replace(state, memory=replace(state.memory, approved=conversation.is_approved()))
    return Snapshot(name, pull, state, conversation, check, data)


def update(
    workflow: Workflow, seen: Snapshot, change: Callable[[PullState], PullState], *, rewrite: bool = False
) -> Below:
    """Publish `change(state)`. Returns what then lies below the next PR up.

    Another workflow run may be doing the same, and GitHub has no locks. So after writing, this reads again, and
    repeats its change for as long as that makes a difference.
    """
    for round_ in range(_ROUNDS):
        state = change(seen.state)
        if not isinstance(seen.pull, MergeGroup):
            state = replace(state, memory=gate.remember(state, now=workflow.client.connection.answered_at))
        decision = gate.decide(state, workflow.policy)
        text = pack_to_fit(_data(seen, state, decision))
        if seen.check and seen.check.text == text and (round_ or not rewrite):
            break
        if not _write(workflow, seen, state, decision, text) or not (state.results or seen.pull.below):
            break
        time.sleep(SETTLE_SECONDS)
        pull = workflow.open_pull(seen.name)
        if pull is None or pull.head.sha != seen.pull.head.sha:
            break
        if (again := read_pull(workflow, seen.name, pull)).state.commits != seen.state.commits:
            break
        seen = again
    return state.below.plus(seen.pull.number, decision.own)


def update_stack_above(workflow: Workflow, pull: Pull, below: Below | None = None) -> None:
    """No event tells the PRs above that one below has changed. `below` is what `update` gave, if `pull` is open."""
    if below is None:
        below = _read_below(workflow, pull) if pull.above else Below()
    for upper in filter(None, map(workflow.open_pull, pull.above)):
        _, data = _stored_on(workflow, upper)
        # One that has not started or not ended will read those below for itself, and then pass the news on.
        if (data.below == below or data.own == "pending") if data else not below.blocked:
            return
        below = update(workflow, read_pull(workflow, str(upper.number), upper), lambda state: state)


def put_check(workflow: Workflow, head: str, check: Check) -> None:
    name = workflow.policy.name
    check = replace(check, details_url=check.details_url or workflow.url)
    workflow.client.put_check(head, name, check)
    # GitHub files our check under the commit's first workflow run, and PyTorch's merge bot forgets that run once the
    # same workflow has run again. A status belongs to no run.
    workflow.client.put_status(head, f"{name} / may merge", check)


def _stored_on(workflow: Workflow, pull: Pull) -> tuple[CheckText | None, CheckData | None]:
    check = workflow.client.check(pull.head.sha, workflow.policy.name)
    return check, unpack(CheckData, check.text if check else None)


def _read_below(workflow: Workflow, pull: Pull) -> Below:
    """The nearest PR that has data knows of those below itself, so a tall stack is not read again by each PR."""
    below, statuses = Below(), []
    for lower in filter(None, map(workflow.open_pull, pull.below)):
        check, data = _stored_on(workflow, lower)
        statuses.append((lower.number, data.own if data else upgrade.status_of(check) if check else "undecided"))
        if data:
            below = data.below
            break
    for number, status in reversed(statuses):
        below = below.plus(number, status)
    return below


def _data(seen: Snapshot, state: PullState, decision: Decision) -> CheckData:
    return CheckData(
        name=seen.name,
        fingerprint=seen.pull.fingerprint,
        commits=state.commits,
        touches_dtensor=state.touches_dtensor,
        results=_worth_keeping(state.results, [Validate(), *state.memory.rechecks]),
        shown=state.memory.shown,
        below=state.below,
        own=decision.own,
        status=decision.status,
    )


def _worth_keeping(results: Sequence[Result], commands: Sequence[Validate]) -> tuple[Result, ...]:
    """Of the commands that count: those under way, and the last that ended, was complete, or failed."""
    results = [result for result in results if result.command in commands]
    last = {(it.command, it.is_complete, it.fails): it.id for it in results if not it.running}
    return tuple(result for result in results if result.running or result.id in last.values())


def _write(workflow: Workflow, seen: Snapshot, state: PullState, decision: Decision, text: str) -> bool:
    """False if the check is left to another PR at the same commit, which stands worse."""
    pull, head = seen.pull, seen.pull.head.sha
    shown = display(decision, workflow.policy, head=head, stacked=bool(pull.below))
    if not isinstance(pull, MergeGroup):
        seen.conversation.save_waivers(state.memory.waivers)
        if shown.announce or seen.conversation.report:
            put_report(workflow, pull.number, shown)  # First, so that whoever sees the check can read why.
    if seen.data and seen.data.name != seen.name and is_worse(seen.data.status, decision.status):
        twin = workflow.open_pull(seen.data.name)
        if twin and twin.head.sha == head:
            return False
    put_check(workflow, head, replace(shown.check, text=text))
    return True


def put_report(workflow: Workflow, number: int, shown: Display) -> None:
    with replies.unless_refused():
        workflow.client.put_comment(number, MARKER, with_data(shown.comment), create=shown.announce)
