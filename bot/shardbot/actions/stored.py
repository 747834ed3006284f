"""State as data, in an HTML comment at the end of what the bot writes on GitHub."""

import base64
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, TypeVar

from pydantic import BaseModel

from shardbot.gate.decision import Memory, PullState
from shardbot.gate.policy import Status
from shardbot.gate.results import incomplete
from shardbot.gate.stacks import Lower
from shardbot.gate.waivers import blockers
from shardbot_validator.protocol.report import Report

MAX_CHARACTERS = 65_000  # Of a check's text, or a comment.
_DATA = re.compile(r"<!-- shardbot data ([\w+/=]*) -->\s*\Z")
_SHORTENED = "This is a shortened copy of the report. The workflow run has all of it."

Data = TypeVar("Data", bound=BaseModel)


class Record(BaseModel, frozen=True):
    """All that is kept about one PR, or one branch of a merge queue."""

    format: Literal[2] = 2
    fingerprint: str = ""
    head: str | None = None
    """None unless it is open."""
    state: PullState = PullState(commits=None, touches_dtensor=False)
    own: Status = "clear"
    lower: Lower = ()
    above: tuple[int, ...] = ()
    """The PRs that have asked to be told when this one changes: no event would tell them."""
    started_at: float = 0
    """Of its latest review, by GitHub's clock."""
    left: tuple[str, ...] = ()
    """Its earlier heads, until their checks have been seen to."""
    untold: bool = False
    """Whether it has changed since those above were told."""

    @property
    def news(self) -> object:
        """What the PRs above it depend on."""
        return self.head, self.lower, self.own, None if self.own == "pending" else self.state.below

    def but(self, **fields: object) -> "Record":
        return self.model_copy(update=fields)


class CheckData(BaseModel):
    format: Literal[2]
    names: tuple[str, ...] = ()
    """Of the PRs at this commit, which share the check."""
    runs: tuple[int, ...] = ()
    """The workflow runs that GitHub files under this commit, oldest first."""
    shown: str = ""
    """A digest of the check."""


class CommentData(BaseModel):
    format: Literal[2]
    memory: Memory | None = None
    """In the report comment: a copy, for when GitHub has expired the record."""


def pack(data: BaseModel) -> str:
    return f"<!-- shardbot data {base64.b64encode(zlib.compress(data.model_dump_json().encode(), 9)).decode()} -->"


def with_data(text: str, memory: Memory | None = None) -> str:
    """Every comment gets data, if only empty, so that a PR's own text is never last and cannot pass for ours."""
    data = pack(CommentData(format=2, memory=memory and replace(memory, shown=(), awaited=())))
    return f"{text.rstrip()}\n\n{data}" if len(text) + len(data) <= MAX_CHARACTERS or not memory else with_data(text)


def unpack(kind: type[Data], text: str | None) -> Data | None:
    """None if there is none, or someone has edited it."""
    match = _DATA.search(text or "")
    try:
        return kind.model_validate_json(zlib.decompress(base64.b64decode(match[1]))) if match else None
    except (ValueError, zlib.error):
        return None


def pack_to_fit(record: Record) -> str:
    packed = (pack(record.but(state=state)) for state in _ever_smaller(record.state))
    return next(text for text in packed if len(text) <= MAX_CHARACTERS)


def _ever_smaller(state: PullState) -> Iterator[PullState]:
    yield state
    for shorten in (_without_tables, _without_what_does_not_block):
        state = replace(state, results=[replace(it, report=it.report and shorten(it.report)) for it in state.results])
        yield state
    for most in (1000, 100, 10, 1):
        results = [replace(it, report=it.report and _first_blockers(it.report, most)) for it in state.results]
        waivers = tuple(replace(it, covers=it.covers[:most]) for it in state.memory.waivers)
        memory = replace(state.memory, shown=state.memory.shown[:most], waivers=waivers)
        yield replace(state, results=results, memory=memory)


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
