"""A decision of the gate as people see it: a check on the commit, and a comment on the PR."""

from dataclasses import dataclass, replace
from typing import Literal

from shardbot.gate.decision import Decision
from shardbot.gate.policy import Conclusion, Policy
from shardbot.gate.stacks import Lower
from shardbot.gate.waivers import Waiver
from shardbot.render.github import messages
from shardbot.render.github.comment import MARKER, headline, render_comment
from shardbot.render.wording.context import CommentContext
from shardbot.render.wording.summary import causes_by_section, short_name
from shardbot.render.wording.text import one_line
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import Finding, SourceLine

MAX_ANNOTATIONS = 50  # As many as GitHub takes in one request.
MAX_TITLE = 255
MAX_SUMMARY_BYTES = 65_000  # GitHub counts a check's summary in bytes, and a comment in characters.


@dataclass(frozen=True, kw_only=True)
class Annotation:
    path: str
    line: int
    level: Literal["notice", "warning", "failure"]
    title: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Check:
    conclusion: Conclusion | None
    """None while the answer is on its way."""
    title: str
    summary: str
    advisory: bool = False
    annotations: tuple[Annotation, ...] = ()
    details_url: str | None = None
    text: str | None = None


@dataclass(frozen=True, kw_only=True)
class Display:
    check: Check
    comment: str
    announce: bool
    """Whether this is worth a new comment. One that exists is always brought up to date."""


def comment_context(policy: Policy, waivers: tuple[Waiver, ...], url: str | None) -> CommentContext:
    return CommentContext(
        advisory=policy.advisory,
        waivers=waivers,
        xfails_block=policy.xfails_block,
        details_url=url,
        bot_name=policy.name,
    )


def display(decision: Decision, policy: Policy, *, head: str, lower: Lower = ()) -> Display:
    below, basis, stacked = decision.below, decision.basis, bool(lower)
    unvalidated = below.undecided if below.status == "undecided" else ()
    if below.pending and lower and decision.own == "clear":  # The comment waits for the stack as the check does.
        basis = "validating"
    annotations: tuple[Annotation, ...] = ()
    if isinstance(basis, Report):
        context = comment_context(policy, decision.waivers, decision.url)
        context = replace(context, held_by=below.blocked, unvalidated_below=unvalidated, running=decision.running)
        comment, announce = render_comment(basis, context), True
        title, summary = headline(basis, context), _summary(comment.removeprefix(MARKER).lstrip())
        annotations = _annotations(context.after_waivers(basis), policy)
    else:
        message = messages.notice(basis, head=head, stacked=stacked, name=policy.name)
        if below.blocked:
            message = messages.held(below.blocked, advisory=policy.advisory)
        elif unvalidated and decision.own == "clear":
            message = messages.unvalidated_below(unvalidated)
        comment, announce = f"{MARKER}\n{message.markdown}", bool(below.blocked) or basis == "needs maintainer"
        title, summary = message.title, message.text
    if lower is None and decision.own != "blocked":
        _, title, summary = messages.unread_stack(name=policy.name)
    elif decision.status == "pending":
        # One text for its own wait and the stack's, so the check is written once.
        _, title, summary = messages.notice("validating", head=head, stacked=stacked, name=policy.name)
    check = Check(
        conclusion=decision.conclusion,
        title=one_line(title, MAX_TITLE),
        summary=summary,
        advisory=policy.advisory,
        annotations=annotations if decision.conclusion else (),
        details_url=decision.url if decision.conclusion else None,
    )
    return Display(check=check, comment=comment, announce=announce)


def _summary(comment: str) -> str:
    if len(comment.encode()) <= MAX_SUMMARY_BYTES:
        return comment
    return comment.partition("\n")[0] + "\nThe report is too long to show here: see the comment on the PR."


def _annotations(report: Report, policy: Policy) -> tuple[Annotation, ...]:
    placed = [
        _annotation(cause.first, source, policy)
        for cause in causes_by_section(report.findings)["incorrect"]
        if (source := cause.source) and source.path.isprintable() and 0 < source.line < 1 << 31
    ]
    return tuple(placed[:MAX_ANNOTATIONS])


def _annotation(finding: Finding, source: SourceLine, policy: Policy) -> Annotation:
    message = one_line(finding.detail or "a wrong result")
    if example := finding.example:
        message += f"\n{one_line(example.call)}: expected {one_line(example.expected)}, got {one_line(example.actual)}"
    return Annotation(
        path=source.path[:1000],
        line=source.line,
        level="failure" if finding.blocking and not policy.advisory else "warning",
        title=one_line(f"Incorrect result in {short_name(finding.op)}: {finding.rule}", MAX_TITLE),
        message=message,
    )
