"""Reads the comments and checks of release 7ea7c13, which kept no data: their text is all that there is.

Its wording is fixed here, whatever becomes of today's.
"""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace

from shardbot.gate.commands import Request, Validate, Waive
from shardbot.gate.commits import Commits
from shardbot.gate.policy import Status
from shardbot.gate.results import Result
from shardbot.gate.waivers import Fault, Waiver
from shardbot.github.records import CheckText
from shardbot_validator.protocol.report.findings import Finding

_ENTRY = re.compile(r"^\*\*`(?P<op>[^`]+)`: `(?P<rule>[^`]+)`\*\* is incorrect(?P<rest>.*)(?P<items>(?:\n- .*)*)", re.M)
_ALSO = r" Also {}((?:`[^`]+`(?:, )?)+)"
_WAIVED = re.compile(r"^- \*\*Waived\*\* by `([^`]+)`: (.*)", re.M)
_WAIVABLE = re.compile(r"^- If this is intended, a maintainer can comment `@\S+ waive (\S+) ", re.M)


def status_of(check: CheckText) -> Status:
    if check.title.startswith(("Blocked", "Would block")):
        return "undecided" if "held by" in check.title else "blocked"
    return "clear" if check.conclusion == "success" else "undecided"


def found_a_block(reply: str) -> bool:
    return "\n### ❌" in reply


def results_in(check: CheckText, commits: Commits) -> list[Result]:
    """What blocks, so that a rerun that cannot tell does not clear it."""
    findings = [
        Finding(id=name[1], op=_op(it["op"]), rule=_rule(it["rule"]), kind="incorrect", change="new", blocking=True)
        for it in _ENTRY.finditer(check.summary)
        if (name := _WAIVABLE.search(it["items"]))
    ]
    report = replace(commits.not_validated("An earlier release found this"), verdict="fail", findings=findings)
    return [Result(id="upgraded", command=Validate(), report=report)] if findings else []


def waivers_in(comment: str, requests: Sequence[Request]) -> list[Waiver]:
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
