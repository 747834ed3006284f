"""State as data, in an HTML comment at the end of what the bot writes on GitHub.

What is true of one commit is in its check. What outlasts a push, a waiver or a command to repeat, is in the reply to
the command that it came from: replies are only added, so two workflow runs cannot overwrite each other's.
"""

import base64
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, TypeVar

from pydantic import BaseModel

from shardbot.gate.commands import Validate
from shardbot.gate.commits import Commits
from shardbot.gate.policy import Status
from shardbot.gate.results import Result, incomplete
from shardbot.gate.stacks import Below
from shardbot.gate.waivers import Shown, Waiver, blockers
from shardbot_validator.protocol.report import Report

MAX_CHARACTERS = 65_000  # Of a check's text.
_DATA = re.compile(r"<!-- shardbot data ([\w+/=]*) -->\s*\Z")
_SHORTENED = "This is a shortened copy of the report. The workflow run has all of it."

Data = TypeVar("Data", bound=BaseModel)


class CheckData(BaseModel):
    format: Literal[1] = 1
    name: str
    """Of the PR that wrote it, for two can be at one commit."""
    fingerprint: str
    commits: Commits | None
    touches_dtensor: bool
    results: tuple[Result, ...]
    shown: tuple[Shown, ...]
    below: Below
    own: Status
    status: Status


class CommentData(BaseModel):
    format: Literal[1] = 1
    waiver: Waiver | None = None
    recheck: Validate | None = None


def pack(data: BaseModel) -> str:
    return f"<!-- shardbot data {base64.b64encode(zlib.compress(data.model_dump_json().encode(), 9)).decode()} -->"


def with_data(text: str, data: CommentData | None = None) -> str:
    """Every comment gets data, if only empty, so that a PR's own text is never last and cannot pass for ours."""
    return f"{_DATA.sub('', text).rstrip()}\n\n{pack(data or CommentData())}"


def unpack(kind: type[Data], text: str | None) -> Data | None:
    """None if there is none, or someone has edited it."""
    match = _DATA.search(text or "")
    try:
        return kind.model_validate_json(zlib.decompress(base64.b64decode(match[1]))) if match else None
    except (ValueError, zlib.error):
        return None


def pack_to_fit(data: CheckData) -> str:
    return next(text for text in map(pack, _ever_smaller(data)) if len(text) <= MAX_CHARACTERS)


def _ever_smaller(data: CheckData) -> Iterator[CheckData]:
    yield data
    for shorten in (_without_tables, _without_what_does_not_block):
        results = [replace(it, report=it.report and shorten(it.report)) for it in data.results]
        yield (data := data.model_copy(update={"results": tuple(results)}))
    for most in (1000, 100, 10, 1):
        results = [replace(it, report=it.report and _first_blockers(it.report, most)) for it in data.results]
        yield data.model_copy(update={"results": tuple(results), "shown": data.shown[:most]})


def _without_tables(report: Report) -> Report:
    ops = [
        replace(op, grid=[], correct_rules=[], base=op.base and replace(op.base, correct_rules=[])) for op in report.ops
    ]
    notes = list(dict.fromkeys([*report.notes, _SHORTENED]))
    return replace(report, ops=ops, notes=notes, run=replace(report.run, op_seconds={}))


def _without_what_does_not_block(report: Report) -> Report:
    findings = [replace(it, example=None, repro=None, detail=it.detail[:100]) for it in report.findings if it.blocking]
    return replace(report, findings=findings, rule_changes=[it for it in report.rule_changes if it.blocking])


def _first_blockers(report: Report, most: int) -> Report:
    """It never passes, since what is left out may block too."""
    kept = blockers(report)[:most]
    least = Report(
        verdict=report.verdict,
        run=replace(report.run, torch="", device=""),
        findings=[it for it in report.findings[:most] if it in kept],
        rule_changes=[it for it in report.rule_changes[:most] if it in kept],
    )
    return incomplete(least, "The report is too large to keep between workflow runs")
