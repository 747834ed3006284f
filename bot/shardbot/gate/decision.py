"""From all that is known about a PR: which reviews are due, what outlasts a push, and what its check says."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from shardbot.gate.commands import Request, Validate
from shardbot.gate.commits import Commits
from shardbot.gate.policy import Conclusion, Policy, Status, worse
from shardbot.gate.results import Result, combine
from shardbot.gate.stacks import Below
from shardbot.gate.waivers import Fault, Shown, Waiver, after_waivers, blockers, still_needed
from shardbot_validator.protocol.report import Report

Notice = Literal["validating", "unrelated", "draft", "needs maintainer", "no merge base", "not run", "abandoned"]
"""Why there is no report to show."""


@dataclass(frozen=True, kw_only=True)
class Memory:
    """What is kept about a PR from one push to the next. A merge queue's branch has that of its PR."""

    approved: bool = False
    """Whether someone with write permission has asked for a review."""
    waivers: tuple[Waiver, ...] = ()
    rechecks: tuple[Validate, ...] = ()
    """The commands that have found a block. A full review may not reach it, so each is repeated on every commit."""
    shown: tuple[Shown, ...] = ()
    """What can be waived."""
    awaited: tuple[Request, ...] = ()
    """The `validate` commands that have no answer yet. A push does not end one: it is run on the new commit."""

    def for_merge_queue(self) -> "Memory":
        return replace(self, awaited=())


@dataclass(frozen=True, kw_only=True)
class PullState:
    commits: Commits | None
    """None if it has no merge base."""
    touches_dtensor: bool
    draft: bool = False
    author_can_write: bool = False
    memory: Memory = field(default_factory=Memory)
    results: Sequence[Result] = ()
    """At `commits`, oldest first."""
    below: Below = field(default_factory=Below)
    overdue: bool = False
    """Whether its reviews may take longer than an advisory check should hold up a merge."""
    unattended: bool = False
    """Whether nothing is going to start the reviews that are due."""


@dataclass(frozen=True, kw_only=True)
class Decision:
    own: Status
    """What the PRs above it are told."""
    status: Status
    """With the PRs below it counted."""
    conclusion: Conclusion | None
    basis: Report | Notice
    running: bool = False
    url: str | None = None
    waivers: tuple[Waiver, ...] = ()
    below: Below = field(default_factory=Below)


def may_run(state: PullState, policy: Policy) -> bool:
    """Whether the PR's code may run without being asked for by someone with write permission."""
    return state.memory.approved or policy.outsiders_run or state.author_can_write


def depends_on_author(state: PullState, policy: Policy) -> bool:
    """Whether it is worth a request to GitHub to learn `author_can_write`."""
    return not may_run(state, policy) and bool(reviews_due(replace(state, author_can_write=True), policy))


def reviews_due(state: PullState, policy: Policy) -> list[Validate]:
    if state.commits is None or not may_run(state, policy):
        return []
    asked = {result.command for result in state.results}
    wanted = [command for request in state.memory.awaited if isinstance(command := request.command, Validate)]
    if (_concerns_us(state) and not state.draft) or Validate() in (*asked, *wanted):
        wanted += _required(state)
    return [command for command in dict.fromkeys(wanted) if command not in asked]


def answers(state: PullState) -> dict[Request, Result]:
    """For each awaited command whose review has ended."""
    latest = {result.command: result for result in sorted(state.results, key=lambda result: result.running)}
    ended: dict[object, Result] = {command: result for command, result in latest.items() if not result.running}
    return {request: ended[request.command] for request in state.memory.awaited if request.command in ended}


def with_started(state: PullState, command: Validate, *, review_id: str = "") -> PullState:
    return replace(state, results=[*state.results, Result(id=review_id, command=command, running=True)])


def with_rechecks(memory: Memory, results: Sequence[Result]) -> Memory:
    found = [result.command for result in results if result.fails and not result.command.is_full]
    return replace(memory, rechecks=tuple(dict.fromkeys([*memory.rechecks, *found])))


def remember(state: PullState, *, now: float) -> Memory:
    """The memory once the results are counted. `now` is GitHub's time."""
    memory = with_rechecks(state.memory, state.results)
    combined = combine(state.results, memory.rechecks)
    left = blockers(combined.report) if combined and combined.report else []
    since = {(it.id, it.fault.op, it.fault.kind): it.since for it in memory.shown}
    faults = dict.fromkeys((blocker.id, Fault.of(blocker)) for blocker in left)
    shown = tuple(Shown(name, fault, since.get((name, fault.op, fault.kind), now)) for name, fault in faults)
    unrelated = state.commits is not None and not _concerns_us(state) and not state.results
    if unrelated or (combined and combined.is_complete and not _running(state)):
        # Everything was checked, so what was not found is gone, and its waiver goes with it.
        return replace(memory, shown=shown, waivers=still_needed(memory.waivers, left))
    return replace(memory, shown=tuple(dict.fromkeys([*memory.shown, *shown])))


def decide(state: PullState, policy: Policy) -> Decision:
    own, basis, url = _on_its_own(state, policy)
    # Those below are counted once it has a result, which saves rewriting its check meanwhile.
    below = Below() if own == "pending" else state.below
    status = worse(own, below.status)
    if policy.advisory and state.overdue:
        own, status = _without_waiting(own), _without_waiting(status)
    return Decision(
        own=own,
        status=status,
        conclusion=policy.conclusion(status),
        basis=basis,
        running=bool(_running(state)),
        url=url,
        waivers=state.memory.waivers,
        below=below,
    )


def _without_waiting(status: Status) -> Status:
    return "undecided" if status == "pending" else status


def abandoned(policy: Policy) -> Decision:
    """For a commit that is no longer the head of an open PR."""
    return Decision(own="undecided", status="undecided", conclusion=policy.conclusion("undecided"), basis="abandoned")


def _on_its_own(state: PullState, policy: Policy) -> tuple[Status, Report | Notice, str | None]:
    if state.commits is None:
        return "undecided", "no merge base", None
    results, running = state.results, _running(state)
    if Validate() in running:  # A rerun was asked for, so the full reviews before it wait for its answer.
        results = [result for result in results if result.running or not result.command.is_full]
    if not state.unattended:  # One that is about to start is waited for as well.
        running += [command for command in reviews_due(state, policy) if command in _required(state)]
    combined = combine(results, state.memory.rechecks)
    if combined and combined.report:
        verdict = after_waivers(combined.report, state.memory.waivers, xfails_block=policy.xfails_block).verdict
        if verdict == "fail":
            return "blocked", combined.report, combined.url
        if not running and verdict == "pass" and not (combined.report.concerns_dtensor or state.memory.rechecks):
            return "clear", "unrelated", None
        if not running:
            return "clear" if verdict == "pass" else "undecided", combined.report, combined.url
    if running:
        return "pending", "validating", None
    if not _concerns_us(state):
        return "clear", "unrelated", None
    return "undecided", "draft" if state.draft else "not run" if may_run(state, policy) else "needs maintainer", None


def _concerns_us(state: PullState) -> bool:
    return state.touches_dtensor or bool(state.memory.rechecks)


def _required(state: PullState) -> list[Validate]:
    return [Validate(), *state.memory.rechecks]


def _running(state: PullState) -> list[Validate]:
    """The reviews under way that the check waits for."""
    return [result.command for result in state.results if result.running and result.command in _required(state)]
