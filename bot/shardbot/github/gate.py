"""What the check and the comment say. `Gate` decides without I/O, and `publish` is the one place that writes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shardbot.gate.waivers import Fault, Waiver, blockers
from shardbot.github.client import Annotation, Check, Client, Conclusion, StoredCheck
from shardbot.render import messages
from shardbot.render.comment import MARKER, headline, render_comment
from shardbot.render.context import CommentContext
from shardbot.render.summary import Cause, causes_by_section, short_name
from shardbot.render.text import one_line
from shardbot_validator.report import Report

MAX_ANNOTATIONS = 50  # As many as GitHub takes in one request.
MAX_TITLE = 255
MAX_SUMMARY_BYTES = 65_000  # GitHub counts a check's summary in bytes, and a comment in characters.


@dataclass(frozen=True, kw_only=True)
class WaivedId:
    by: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Outcome:
    check: Check
    comment: str
    announce: bool
    """Whether this is worth a new comment. One that exists is always brought up to date."""


@dataclass(frozen=True, kw_only=True)
class Gate:
    mode: Literal["advisory", "blocking"] = "advisory"
    undecided: Literal["neutral", "action_required"] = "neutral"
    xfails_block: bool = False
    name: str = "shardbot"

    def context(
        self,
        report: Report,
        *,
        waivers: Mapping[str, WaivedId] | None = None,
        held_by: Sequence[int] = (),
        url: str | None = None,
    ) -> CommentContext:
        return CommentContext(
            advisory=self.mode == "advisory",
            waivers=tuple(
                Waiver(by=it.by, reason=it.reason, covers=tuple(Fault.of(b) for b in blockers(report) if b.id == name))
                for name, it in (waivers or {}).items()
            ),
            held_by=tuple(held_by),
            xfails_block=self.xfails_block,
            details_url=url,
            bot_name=self.name,
        )

    def conclusion(self, verdict: Literal["pass", "fail", "undecided"]) -> Conclusion:
        if verdict == "pass":
            return "success"
        if self.mode == "advisory":  # PyTorch's merge bot stops on any red check, required or not.
            return "neutral"
        return "failure" if verdict == "fail" else self.undecided

    def on_report(self, report: Report, context: CommentContext | None = None) -> Outcome:
        context = context or self.context(report)
        standing = context.after_waivers(report)
        comment = render_comment(report, context)
        causes = causes_by_section(standing.findings)["incorrect"]
        check = Check(
            conclusion=self.conclusion("fail" if context.held_by else standing.verdict),
            title=one_line(headline(report, context), MAX_TITLE),
            summary=_summary(comment.removeprefix(MARKER).lstrip()),
            annotations=tuple(filter(None, map(self._annotation, causes)))[:MAX_ANNOTATIONS],
            details_url=context.details_url,
        )
        return Outcome(check=check, comment=comment, announce=True)

    def _annotation(self, cause: Cause) -> Annotation | None:
        finding, source = cause.first, cause.source
        if source is None or not source.path.isprintable() or not 0 < source.line < 1 << 31:
            return None
        example = finding.example
        shown = f"\n{one_line(example.call)}: expected {one_line(example.expected)}, got " if example else ""
        return Annotation(
            path=source.path[:1000],
            line=source.line,
            level="failure" if self.mode == "blocking" and finding.blocking else "warning",
            title=one_line(f"Incorrect sharding rule in {short_name(finding.op)}: {finding.rule}", MAX_TITLE),
            message=one_line(finding.detail or "a wrong result") + shown + one_line(example.actual if example else ""),
        )

    def validating(self, head: str) -> Outcome:
        return _without_report(messages.validating(head), None)

    def unrelated(self) -> Outcome:
        return _without_report(messages.unrelated(self.name), "success")

    def draft(self) -> Outcome:
        return _without_report(messages.draft(self.name), self.conclusion("undecided"))

    def waiting_for_maintainer(self) -> Outcome:
        return _without_report(messages.waiting_for_maintainer(self.name), self.conclusion("undecided"), announce=True)

    def no_merge_base(self) -> Outcome:
        return _without_report(messages.no_merge_base(), self.conclusion("undecided"))

    def abandoned(self) -> Outcome:
        return _without_report(messages.abandoned(), self.conclusion("undecided"))

    def held(self, by: Sequence[int]) -> Outcome:
        status = messages.held(by, advisory=self.mode == "advisory")
        return _without_report(status, self.conclusion("fail"), announce=True)

    def waiting_for_stack(self, own: Outcome, numbers: Sequence[int]) -> Outcome:
        """The PR's own comment, with its check left open: passing now could land a PR below that is then blocked."""
        return replace(own, check=_without_report(messages.waiting_for_stack(numbers), None).check)


def _without_report(status: messages.Status, conclusion: Conclusion | None, *, announce: bool = False) -> Outcome:
    check = Check(conclusion=conclusion, title=status.title, summary=status.text)
    return Outcome(check=check, comment=f"{MARKER}\n{status.markdown}", announce=announce)


def _summary(comment: str) -> str:
    if len(comment.encode()) <= MAX_SUMMARY_BYTES:
        return comment
    return comment.partition("\n")[0] + "\nThe report is too long to show here: see the comment on the PR."


def says_blocked(check: StoredCheck) -> bool:
    """By its title, since an advisory check's conclusion is neutral either way."""
    return check.title.startswith(("Blocked", "Would block"))


def publish(client: Client, outcome: Outcome, *, name: str, head: str | None, number: int | None) -> None:
    """Bring the check on `head` and the report comment on PR `number` up to date. None leaves one out."""
    try:
        # The comment goes first, so that whoever sees the check can read why.
        if number is not None:
            client.put_comment(number, MARKER, outcome.comment, create=outcome.announce)
    finally:  # A locked conversation refuses comments, and must not leave the check open.
        if head is not None:
            client.put_check(head, name, outcome.check, external_id=str(number or ""))


def reply(client: Client, text: str, *, number: int, request_id: str) -> None:
    """Answer a command, once however often this is called."""
    client.put_comment(number, f"<!-- shardbot reply {request_id} -->", text)
