"""The last job: the comment and the check, from a report that PR code could have written."""

from dataclasses import replace
from pathlib import Path

from shardbot.actions.workflow import Plan, Workflow
from shardbot.errors import UsageError
from shardbot.gate.commands import Waive, parse_command, suggest
from shardbot.github.gate import says_blocked
from shardbot.github.records import Pull
from shardbot.render import messages
from shardbot.render.comment import render_reply
from shardbot.render.context import CommentContext
from shardbot.review.reports import load_report
from shardbot.review.verdict import decide
from shardbot_validator.report import Report

MAX_REPORT_BYTES = 128 << 20


def publish_report(workflow: Workflow, plan: Plan, file: Path) -> None:
    gate, head = workflow.settings.gate(), plan.commits.head
    pull, check = workflow.pull(plan.subject), workflow.client.check(head, gate.name)
    gating = plan.command.reruns_gate and workflow.owns(check)
    if pull is None or pull.head.sha != head:
        if gating:
            workflow.show(gate.abandoned(), head=head, number=None if pull else plan.number)
        workflow.answer(plan.request, messages.run_stopped(), number=plan.number)
        return
    report = _read_report(file, plan, xfails_block=gate.xfails_block)
    context = gate.context(report, waivers=workflow.waivers(pull.number), url=workflow.url)
    blocked = context.after_waivers(report).verdict == "fail"
    outcome = gate.on_report(report, replace(context, held_by=tuple(workflow.blocked_below(pull))))
    if gating:
        workflow.show(outcome, head=head, number=plan.number)
    elif blocked and not plan.command.reruns_gate:  # Any run may add a block; only the latest full one clears it.
        workflow.show(outcome, head=head, number=None)
    elif plan.command.reruns_gate and check and says_blocked(check) and report.verdict != "undecided":
        workflow.show(outcome, head=None, number=plan.number)  # A run of named ops took the check, but no comment.
    if blocked:
        _hold_prs_above(workflow, pull)
    workflow.answer(plan.request, _answer(plan, report, context), number=plan.number)


def _read_report(file: Path, plan: Plan, *, xfails_block: bool) -> Report:
    commits = plan.commits
    if not file.is_file():
        return commits.not_validated("The review job left no report: it failed, was cancelled or ran out of time")
    if file.stat().st_size > MAX_REPORT_BYTES:
        return commits.not_validated(f"The report is larger than {MAX_REPORT_BYTES >> 20} MiB")
    try:
        report = load_report(file.read_bytes())
    except UsageError as error:
        return commits.not_validated(f"The review job's file is {error}")
    if (report.run.command, report.run.base, report.run.head) != ("diff", commits.base, commits.head):
        return commits.not_validated("The report is about other commits")
    if decide(report, xfails_block=xfails_block).verdict != report.verdict:
        return commits.not_validated("The report's verdict does not follow from its findings")
    return report


def _hold_prs_above(workflow: Workflow, pull: Pull) -> None:
    """Those that are still running will see this PR's check when they publish."""
    for other in filter(None, (workflow.pull(str(number)) for number in pull.stack if number != pull.number)):
        check = workflow.client.check(other.head.sha, workflow.settings.name) if pull.number in other.below else None
        if check and not (check.open or says_blocked(check)):
            workflow.show(workflow.settings.gate().held([pull.number]), head=other.head.sha, number=None)


def _answer(plan: Plan, report: Report, context: CommentContext) -> str:
    if not (plan.request and isinstance(waive := parse_command(plan.request.line), Waive)):
        return render_reply(report, context)
    blocking = sorted({finding.id for finding in report.findings if finding.blocking})
    if waive.finding in blocking:
        return messages.waived(waive.finding, by=plan.request.user, reason=waive.reason)
    if report.verdict == "undecided":
        return render_reply(report, context)
    return messages.unknown_finding(waive.finding, blocking, suggest(waive.finding, blocking))
