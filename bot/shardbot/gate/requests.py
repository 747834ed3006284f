"""Who may give which command, and what it does."""

from dataclasses import dataclass, replace
from typing import Literal

from shardbot.gate.commands import Help, Mistake, Request, Validate, Waive, suggest
from shardbot.gate.decision import Memory, PullState, may_run
from shardbot.gate.policy import Policy
from shardbot.gate.waivers import Waiver


@dataclass(frozen=True)
class Refusal:
    why: Literal["not approved", "not the author", "may not waive", "nothing to compare", "found since"]


@dataclass(frozen=True)
class UnknownId:
    given: str
    known: tuple[str, ...]
    suggestion: str | None


@dataclass(frozen=True)
class OverLimit:
    what: Literal["commands", "runs"]
    limit: int


Reply = Help | Mistake | Refusal | UnknownId | OverLimit | Waiver
"""An answer that needs no review."""


def follow(
    request: Request, state: PullState, policy: Policy, *, can_write: bool, is_author: bool
) -> tuple[Validate | Reply, Memory]:
    """The review to start or the reply to give, and the PR's memory afterwards."""
    memory = state.memory
    match command := request.command:
        case Validate():
            if not (can_write or (is_author and may_run(state, policy))):
                return Refusal("not approved" if is_author else "not the author"), memory
            memory = replace(memory, approved=memory.approved or can_write)
            if state.commits is None:
                return Refusal("nothing to compare"), memory
            return command, replace(memory, awaited=tuple(dict.fromkeys([*memory.awaited, request])))
        case Waive():
            reply = _waive(command, request, memory) if can_write else Refusal("may not waive")
            if isinstance(reply, Waiver) and reply not in memory.waivers:
                memory = replace(memory, waivers=(reply, *memory.waivers))
            return reply, memory
    return command, memory


def _waive(command: Waive, request: Request, memory: Memory) -> Reply:
    if given_before := next((waiver for waiver in memory.waivers if waiver.request_id == request.id), None):
        return given_before
    named = [shown for shown in memory.shown if shown.id.lower() == command.finding]
    if not named:
        known = tuple(sorted({shown.id for shown in memory.shown}))
        return UnknownId(command.finding, known, suggest(command.finding, known))
    # A command can reach us late, after a newer report has put more faults under the same ID.
    seen = [shown.fault for shown in named if request.written_at is None or shown.since <= request.written_at]
    if not seen:
        return Refusal("found since")
    return Waiver(
        by=request.user, reason=command.reason, finding=command.finding, covers=tuple(seen), request_id=request.id
    )
