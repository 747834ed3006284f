"""`shardbot actions`: the steps of the workflows in .github/workflows."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import click
from pydantic import ValidationError

from shardbot.actions.plan import plan_run
from shardbot.actions.publish import publish_report
from shardbot.actions.review import audit_nightly, review_plan
from shardbot.actions.workflow import Plan, Workflow, variable
from shardbot.errors import UsageError
from shardbot.github.connection import GitHubError
from shardbot.github.events import Malformed
from shardbot.render.comment import render_comment
from shardbot.render.page import render_page
from shardbot.review.reports import dump_report
from shardbot.review.verdict import EXIT_STATUS
from shardbot.settings import load_settings
from shardbot_validator.report import Report

_folder = click.argument("folder", type=click.Path(file_okay=False, path_type=Path))


@click.group()
@click.pass_context
def actions(context: click.Context) -> None:
    """The bot as steps of a GitHub Actions workflow."""
    context.with_resource(_one_line_errors())


@actions.command()
def plan() -> None:
    """Read the event, answer commands, and set the step's outputs `plan` and `group` if something is to run."""
    payload = Path(variable(os.environ, "GITHUB_EVENT_PATH")).read_bytes()
    if planned := plan_run(_workflow(), variable(os.environ, "GITHUB_EVENT_NAME"), payload):
        # A run cancels the others of its group: a PR has one full run at a time, beside those of named ops.
        group = planned.subject if planned.command.reruns_gate or not planned.request else planned.request.id
        with Path(variable(os.environ, "GITHUB_OUTPUT")).open("a", encoding="utf-8") as outputs:
            outputs.write(f"plan={planned.model_dump_json()}\ngroup={group}\n")
    click.echo(f"Will review {planned.commits.head}" if planned else "Nothing to run")


@actions.command()
@_folder
def review(folder: Path) -> None:
    """Run the diff that $PLAN describes, in the sandbox, and write the report to FOLDER."""
    (folder / "report.json").unlink(missing_ok=True)  # A runner's workspace outlives its jobs.
    workflow = _workflow()
    del os.environ["GITHUB_TOKEN"]
    _write(review_plan(workflow, _plan()), folder)


@actions.command()
@_folder
def publish(folder: Path) -> None:
    """Publish the report in FOLDER for $PLAN, or "Not validated" if it is absent or wrong."""
    publish_report(_workflow(), _plan(), folder / "report.json")


@actions.command()
@_folder
@click.option("--op", "ops", multiple=True, help="In place of the whole registry.")
def audit(folder: Path, ops: tuple[str, ...]) -> None:
    """Compare the newest nightly with the one before, and write the report to FOLDER. Exits as `diff` does."""
    _write(report := audit_nightly(load_settings(), ops), folder)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        Path(summary).write_text(render_comment(report), encoding="utf-8")
    raise SystemExit(EXIT_STATUS[report.verdict])


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise UsageError(f"the event is not one of GitHub's: {error}") from error
    except (GitHubError, OSError) as error:
        raise click.ClickException(str(error)) from error


def _workflow() -> Workflow:
    return Workflow.of(load_settings(), os.environ)


def _plan() -> Plan:
    try:
        return Plan.model_validate_json(variable(os.environ, "PLAN"))
    except ValidationError as error:
        raise UsageError("PLAN is not the output of `shardbot actions plan`") from error


def _write(report: Report, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.json").write_text(dump_report(report), encoding="utf-8")
    (folder / "report.html").write_text(render_page(report), encoding="utf-8")
    click.echo(f"The verdict is {report.verdict}")  # No text of the PR's: the runner obeys commands in a log.
