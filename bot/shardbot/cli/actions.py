"""`shardbot actions`: the steps of the workflows in .github/workflows."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
from pydantic import ValidationError

from shardbot.actions.plan import plan_run
from shardbot.actions.publish import publish_reports
from shardbot.actions.review import Review, audit_nightly
from shardbot.actions.workflow import Assignment, Workflow, report_file, variable
from shardbot.builds.settings import NoBuildFits
from shardbot.errors import UsageError
from shardbot.github.connection import GitHubError
from shardbot.github.events import Malformed
from shardbot.render.github.comment import render_comment
from shardbot.render.page.document import render_page
from shardbot.reports.as_json import dump_report
from shardbot.reports.verdict import EXIT_STATUS
from shardbot.settings import load_settings
from shardbot_validator.protocol.report import Report

_folder = click.argument("folder", type=click.Path(file_okay=False, path_type=Path))


@click.group()
@click.pass_context
def actions(context: click.Context) -> None:
    """The bot as steps of a GitHub Actions workflow."""
    context.with_resource(_one_line_errors())


@actions.command()
def plan() -> None:
    """Read the event, answer commands, and set the step's output `plan` if something is to run."""
    payload = Path(variable(os.environ, "GITHUB_EVENT_PATH")).read_bytes()
    if assignment := plan_run(_workflow(), variable(os.environ, "GITHUB_EVENT_NAME"), payload):
        with Path(variable(os.environ, "GITHUB_OUTPUT")).open("a", encoding="utf-8") as outputs:
            outputs.write(f"plan={assignment.model_dump_json()}\n")
    click.echo(f"Will review {assignment.commits.head}" if assignment else "Nothing to run")


@actions.command()
@_folder
def review(folder: Path) -> None:
    """Run the diffs that $PLAN describes, in the sandbox, and write their reports to FOLDER."""
    for old in folder.glob("report*.json"):  # A runner's workspace outlives its jobs.
        old.unlink()
    workflow, assignment = _workflow(), _assignment()
    del os.environ["GITHUB_TOKEN"]
    for index, wanted in enumerate(assignment.reviews):
        file = report_file(folder, index)
        _write(Review(workflow, assignment, wanted, partial(_write_json, file=file)).run(), file)


@actions.command()
@_folder
def publish(folder: Path) -> None:
    """Publish the report in FOLDER for $PLAN, or "Not validated" if it is absent or wrong."""
    publish_reports(_workflow(), _assignment(), folder)


@actions.command()
@_folder
@click.option("--op", "ops", multiple=True, help="In place of the whole registry.")
def audit(folder: Path, ops: tuple[str, ...]) -> None:
    """Compare the newest nightly with the one before, and write the report to FOLDER. Exits as `diff` does."""
    _write(report := audit_nightly(load_settings(), ops), folder / "report.json")
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        Path(summary).write_text(render_comment(report), encoding="utf-8")
    raise SystemExit(EXIT_STATUS[report.verdict])


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise UsageError(f"the event is not one of GitHub's: {error}") from error
    except (GitHubError, NoBuildFits, OSError) as error:
        raise click.ClickException(str(error)) from error


def _workflow() -> Workflow:
    return Workflow.of(load_settings(), os.environ)


def _assignment() -> Assignment:
    try:
        return Assignment.model_validate_json(variable(os.environ, "PLAN"))
    except ValidationError as error:
        raise UsageError("PLAN is not the output of `shardbot actions plan`") from error


def _write_json(report: Report, file: Path) -> None:
    """Whole or not at all, since the job may be ended at any moment."""
    file.parent.mkdir(parents=True, exist_ok=True)
    (draft := file.with_suffix(".draft")).write_text(dump_report(report), encoding="utf-8")
    draft.replace(file)


def _write(report: Report, file: Path) -> None:
    _write_json(report, file)
    file.with_suffix(".html").write_text(render_page(report), encoding="utf-8")
    click.echo(f"The verdict is {report.verdict}")  # No text of the PR's: the runner obeys commands in a log.
