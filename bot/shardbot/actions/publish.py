"""The last job: the comment and the check, from reports that PR code could have written."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from shardbot.actions.update import update
from shardbot.actions.workflow import Assignment, Workflow, outlasting_github, report_file
from shardbot.errors import UsageError
from shardbot.gate.commits import Commits
from shardbot.gate.decision import PullState, with_rechecks
from shardbot.gate.results import Result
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
    update(
        workflow,
        assignment.name,
        lambda record, pull: record.but(state=_with_results(record.state, assignment, results)),
    )


def _with_results(state: PullState, assignment: Assignment, ended: Sequence[Result]) -> PullState:
    """Each takes the place that the first job gave it. One that has lost its place can still add a block."""
    state = replace(state, memory=with_rechecks(state.memory, ended))
    if not assignment.commits.compare_alike(state.commits):
        return state
    by_id = {result.id: result for result in ended}
    placed = [by_id.pop(result.id, result) for result in state.results]
    asked = {result.command for result in placed}
    late = [result for result in by_id.values() if result.fails and (result.is_complete or result.command in asked)]
    return replace(state, results=[*late, *placed])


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
