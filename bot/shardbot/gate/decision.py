"""From all that is known about a PR: which reviews are due, what outlasts a push, and what its check says."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from shardbot.gate.commands import Validate
from shardbot.gate.commits import Commits
from shardbot.gate.policy import Conclusion, Policy, Status, is_worse
from shardbot.gate.results import Result, combine
from shardbot.gate.stacks import Below
from shardbot.gate.waivers import Fault, Shown, Waiver, after_waivers, blockers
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
    wanted = _concerns_us(state) and not state.draft
    return [command for command in _required(state) if command not in asked] if wanted or Validate() in asked else []


def with_started(state: PullState, command: Validate, *, review_id: str = "") -> PullState:
    return replace(state, results=[*state.results, Result(id=review_id, command=command, running=True)])


def with_rechecks(memory: Memory, results: Sequence[Result]) -> Memory:
    found = [result.command for result in results if result.fails and not result.command.is_full]
    return replace(memory, rechecks=tuple(dict.fromkeys([*memory.rechecks, *found])))


def remember(state: PullState, *, now: float) -> Memory:
    """The memory once the results are counted. `now` is GitHub's time."""
    memory = with_rechecks(state.memory, state.results)
    combined = combine(state.results, memory.rechecks)
    current = [(it.id, Fault.of(it)) for it in blockers(combined.report)] if combined and combined.report else []
    since = {(it.id, it.fault): it.since for it in memory.shown}
    unrelated = state.commits is not None and not _concerns_us(state) and not state.results
    if not (unrelated or (combined and combined.is_complete and not _running(state))):
        return replace(
            memory, shown=tuple(Shown(*key, since.get(key, now)) for key in dict.fromkeys([*since, *current]))
        )
    # Everything was checked, so what was not found is gone, and its waiver goes with it.
    left = {fault for _, fault in current}
    waivers = (replace(it, covers=tuple(fault for fault in it.covers if fault in left)) for it in memory.waivers)
    return replace(
        memory,
        shown=tuple(Shown(*key, since.get(key, now)) for key in dict.fromkeys(current)),
        waivers=tuple(waiver for waiver in waivers if waiver.covers),
    )


def decide(state: PullState, policy: Policy) -> Decision:
    own, basis, url = _on_its_own(state, policy)
    below = state.below
    if policy.advisory and state.overdue:
        own = "undecided" if own == "pending" else own
    if own == "pending":  # Those below are counted once it has a result, which saves rewriting its check meanwhile.
        below = Below()
    status = below.status if is_worse(below.status, own) else own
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


def abandoned(policy: Policy) -> Decision:
    """For a commit that is no longer the head of an open PR."""
    return Decision(own="undecided", status="undecided", conclusion=policy.conclusion("undecided"), basis="abandoned")


def _on_its_own(state: PullState, policy: Policy) -> tuple[Status, Report | Notice, str | None]:
    if state.commits is None:
        return "undecided", "no merge base", None
    results, running = state.results, _running(state)
    if Validate() in running:  # A rerun was asked for, so the full reviews before it wait for its answer.
        results = [result for result in results if result.running or not result.command.is_full]
    combined = combine(results, state.memory.rechecks)
    if combined and combined.report:
        verdict = after_waivers(combined.report, state.memory.waivers, xfails_block=policy.xfails_block).verdict
        if verdict == "fail":
            return "blocked", combined.report, combined.url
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
