"""The last job: the comment and the check, from reports that PR code could have written."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardbot.actions.memory import Conversation
from shardbot.actions.stored import CommentData, with_data
from shardbot.actions.update import put_check, put_report, read_pull, update, update_stack_above
from shardbot.actions.workflow import Assignment, Workflow, outlasting_github, report_file
from shardbot.errors import UsageError
from shardbot.gate.commits import Commits
from shardbot.gate.decision import PullState, abandoned
from shardbot.gate.results import Result
from shardbot.github import replies
from shardbot.render.github import messages
from shardbot.render.github.comment import render_reply
from shardbot.render.github.display import comment_context, display
from shardbot.reports.as_json import load_report
from shardbot.reports.verdict import decide
from shardbot_validator.protocol.report import Report

MAX_REPORT_BYTES = 128 << 20


@outlasting_github
def publish_reports(workflow: Workflow, assignment: Assignment, folder: Path) -> None:
    results = []
    for index, review in enumerate(assignment.reviews):
        report = _read_report(report_file(folder, index), assignment.commits, workflow.policy.xfails_block)
        results.append(Result(id=review.id, command=review.command, report=report, url=workflow.url))
    # First, because a reply also stores that its command found a block, and the gate needs to know that.
    _answer(workflow, assignment, results)
    pull = workflow.open_pull(assignment.name)
    if pull is None or pull.head.sha != assignment.commits.head:
        _abandon(workflow, assignment, closed=pull is None)
        if pull is None or not any(result.fails and not result.command.is_full for result in results):
            return
    seen = read_pull(workflow, assignment.name, pull)
    now = seen.state.commits
    current = results if now and (now.base, now.head) == (assignment.commits.base, assignment.commits.head) else []
    update_stack_above(workflow, pull, update(workflow, seen, lambda state: _with_results(state, current)))


def _with_results(state: PullState, ended: Sequence[Result]) -> PullState:
    """Each takes the place that the plan gave it. One whose place a later run has taken counts as the oldest."""
    by_id = {result.id: result for result in ended}
    placed = [by_id.pop(result.id, result) for result in state.results]
    return replace(state, results=[*by_id.values(), *placed])


def _read_report(file: Path, commits: Commits, xfails_block: bool) -> Report:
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


def _answer(workflow: Workflow, assignment: Assignment, results: Sequence[Result]) -> None:
    if assignment.number is None or not any(review.requests for review in assignment.reviews):
        return
    pull = workflow.open_pull(assignment.name)
    overtaken = pull is None or pull.head.sha != assignment.commits.head
    waivers = Conversation.read(workflow, assignment.number).memory().waivers
    context = comment_context(workflow.policy, waivers, workflow.url)
    for review, result in zip(assignment.reviews, results, strict=True):
        assert result.report
        text = messages.run_stopped() if overtaken and not result.fails else render_reply(result.report, context)
        data = CommentData(recheck=result.command if result.fails and not result.command.is_full else None)
        for request in review.requests:
            replies.reply(workflow.client, assignment.number, request, with_data(text, data))


def _abandon(workflow: Workflow, assignment: Assignment, *, closed: bool) -> None:
    head, policy = assignment.commits.head, workflow.policy
    check = workflow.client.check(head, policy.name)
    if check and check.conclusion is None:
        stopped = display(abandoned(policy), policy, head=head)
        put_check(workflow, head, replace(stopped.check, text=check.text))
        if closed and assignment.number:
            put_report(workflow, assignment.number, stopped)
