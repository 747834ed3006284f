"""What the jobs share: the workflow run that they are part of, and what the first assigns to the others."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import tenacity
from pydantic import BaseModel

from shardbot.actions.ledger import Ledger
from shardbot.digests import digest
from shardbot.errors import UsageError
from shardbot.gate.commands import Validate
from shardbot.gate.commits import Commits
from shardbot.gate.policy import Policy
from shardbot.gate.results import Result
from shardbot.github.client import Client
from shardbot.github.connection import TokenConnection, Unavailable
from shardbot.settings import Settings

outlasting_github = tenacity.retry(
    retry=tenacity.retry_if_exception_type(Unavailable),
    wait=tenacity.wait_exponential(max=60),
    stop=tenacity.stop_after_delay(8 * 60),  # Within the step's limit in review.yml.
    reraise=True,
)
"""For a whole job: no timer comes after it to try again."""


class AssignedReview(BaseModel):
    id: str
    command: Validate


class Assignment(BaseModel):
    name: str
    """A PR's number, or a merge queue's branch."""
    commits: Commits
    reviews: tuple[AssignedReview, ...]
    has_waivers: bool = False


def report_file(folder: Path, index: int) -> Path:
    """Where the assignment's review with that index leaves its report."""
    return folder / (f"report-{index + 1}.json" if index else "report.json")


@dataclass(frozen=True)
class Workflow:
    settings: Settings
    client: Client
    run: int
    attempt: int
    url: str
    """Of this run's page, which has the report as an artifact."""

    @classmethod
    def of(cls, settings: Settings, environ: Mapping[str, str]) -> "Workflow":
        names = ("GITHUB_API_URL", "GITHUB_TOKEN", "GITHUB_REPOSITORY", "GITHUB_SERVER_URL", "GITHUB_RUN_ID")
        api, token, repository, server, run = (variable(environ, name) for name in names)
        client, attempt = Client(TokenConnection(api, token), repository), environ.get("GITHUB_RUN_ATTEMPT") or "1"
        return cls(settings, client, int(run), int(attempt), f"{server}/{repository}/actions/runs/{run}")

    @functools.cached_property
    def policy(self) -> Policy:
        return replace(self.settings.policy(), has_timer=False)

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.client, self.settings.name)

    def review_id(self, command: Validate) -> str:
        return f"{self.run}.{self.attempt}-{digest(str(command))[:8]}"


def is_of_run(result: Result, run: int) -> bool:
    return result.id.startswith(f"{run}.")


def variable(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise UsageError(f"{name} is not set: this command is a step of a GitHub Actions workflow")
    return environ[name]
