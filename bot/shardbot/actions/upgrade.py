"""Recovers the state of a PR that has no record: from an earlier release, or from before GitHub expired it.

Format 1 kept a commit's results in its check, and waivers and commands to repeat in the bot's replies. Release 7ea7c13
kept no data, so its text is all that there is. Its wording is fixed here, whatever becomes of today's.
"""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import BaseModel

from shardbot.actions.stored import CommentData, unpack
from shardbot.actions.workflow import Workflow
from shardbot.gate.commands import Request, Validate, Waive
from shardbot.gate.commits import Commits
from shardbot.gate.decision import Memory, PullState, remember
from shardbot.gate.results import Result
from shardbot.gate.waivers import Fault, Shown, Waiver, with_finding
from shardbot.github import replies
from shardbot.github.events import requests_in
from shardbot.github.records import CheckText, Pull
from shardbot.render.github.comment import MARKER
from shardbot_validator.protocol.report.findings import Finding

_ENTRY = re.compile(r"^\*\*`(?P<op>[^`]+)`: `(?P<rule>[^`]+)`\*\* is incorrect(?P<rest>.*)(?P<items>(?:\n- .*)*)", re.M)
_ALSO = r" Also {}((?:`[^`]+`(?:, )?)+)"
_WAIVED = re.compile(r"^- \*\*Waived\*\* by `([^`]+)`: (.*)", re.M)
_WAIVABLE = re.compile(r"^- If this is intended, a maintainer can comment `@\S+ waive (\S+) ", re.M)


class _CheckData1(BaseModel):
    format: Literal[1]
    name: str
    commits: Commits | None
    results: tuple[Result, ...]
    shown: tuple[Shown, ...]


class _CommentData1(BaseModel):
    format: Literal[1]
    waiver: Waiver | None = None
    recheck: Validate | None = None


def names_in(check: CheckText | None) -> tuple[str, ...]:
    data = unpack(_CheckData1, check.text if check else None)
    return (data.name,) if data else ()


def recover(workflow: Workflow, pull: Pull, commits: Commits | None) -> PullState:
    client = workflow.client
    state = PullState(commits=commits, touches_dtensor=False, memory=_memory_in_comments(workflow, pull.number))
    check = client.check(pull.head.sha, workflow.policy.name) if commits else None
    if data := unpack(_CheckData1, check.text if check else None):
        waivers = tuple(with_finding(waiver, data.shown) for waiver in state.memory.waivers)
        state = replace(state, memory=replace(state.memory, shown=data.shown, waivers=waivers))
        ended = [result for result in data.results if not result.running]  # The others would report in format 1.
        return replace(state, results=ended) if commits and commits.compare_alike(data.commits) else state
    if check and commits and not check.text:
        state = replace(state, results=_results_in(check, commits), touches_dtensor=True)
        return replace(state, memory=remember(state, now=0))
    return state


def _memory_in_comments(workflow: Workflow, number: int) -> Memory:
    client = workflow.client
    comments = client.comments_on(number)

    def ours(marker: str) -> str:
        return next((comment.body or "" for comment in comments if client.is_ours(comment, marker)), "")

    report = ours(MARKER)
    if (copy := unpack(CommentData, report)) and copy.memory:
        return copy.memory
    requests = {it.id: it for comment in comments for it in requests_in(comment, name=workflow.policy.name)}
    bodies = [comment.body for comment in comments if client.is_ours(comment, replies.MARKER_START)]
    stored = [data for body in bodies if (data := unpack(_CommentData1, body))]
    waivers = [data.waiver for data in reversed(stored) if data.waiver]
    rechecks, askers = [data.recheck for data in stored if data.recheck], set()
    for request in requests.values():
        if isinstance(command := request.command, Validate):
            askers.add(request.user)
            reply = ours(replies.reply_marker(request.id))
            if not command.is_full and "\n### ❌" in reply:
                rechecks.append(command)
    if not (copy or unpack(_CommentData1, report)):
        waivers += _waivers_in(report, list(requests.values()))
    return Memory(
        approved=any(map(client.can_write, sorted(askers))),
        waivers=tuple(_with_named_finding(waiver, requests.get(waiver.request_id)) for waiver in waivers),
        rechecks=tuple(dict.fromkeys(rechecks)),
    )


def _with_named_finding(waiver: Waiver, request: Request | None) -> Waiver:
    return (
        replace(waiver, finding=command.finding)
        if request and isinstance(command := request.command, Waive)
        else waiver
    )


def _results_in(check: CheckText, commits: Commits) -> list[Result]:
    """What blocks, so that a rerun that cannot tell does not clear it."""
    findings = [
        Finding(id=name[1], op=_op(it["op"]), rule=_rule(it["rule"]), kind="incorrect", change="new", blocking=True)
        for it in _ENTRY.finditer(check.summary)
        if (name := _WAIVABLE.search(it["items"]))
    ]
    report = replace(commits.not_validated("An earlier release found this"), verdict="fail", findings=findings)
    return [Result(id="upgraded", command=Validate(), report=report)] if findings else []


def _waivers_in(comment: str, requests: Sequence[Request]) -> list[Waiver]:
    """Each covers the ops and rules that the report comment shows as waived."""
    unused = {it.id: (it.user, command.reason) for it in requests if isinstance(command := it.command, Waive)}
    waivers = []
    for entry in _ENTRY.finditer(comment):
        if not (waived := _WAIVED.search(entry["items"])):
            continue
        theirs = {name: reason for name, (user, reason) in unused.items() if user == waived[1]}
        if theirs:  # The comment gives no ID for a waived finding, and its reason only as escaped Markdown.
            name = max(theirs, key=lambda name: difflib.SequenceMatcher(None, theirs[name], waived[2]).ratio())
            ops, rules = [entry["op"], *_also("in ", entry["rest"])], [entry["rule"], *_also("", entry["rest"])]
            covers = tuple(Fault(_op(op), _rule(rule)) for op in ops for rule in rules)
            waivers.append(Waiver(by=unused.pop(name)[0], reason=theirs[name], covers=covers, request_id=name))
    return waivers


def _also(word: str, line: str) -> list[str]:
    return [name for listed in re.findall(_ALSO.format(word), line)[-1:] for name in re.findall("`([^`]+)`", listed)]


def _op(short: str) -> str:
    name = short if short.startswith("prims.") or short.count(".") == 2 else f"aten.{short}"
    return name if name.count(".") == 2 else f"{name}.default"


def _rule(shown: str) -> str:
    return shown.replace("→", "->")
