"""What the jobs share: the workflow run that they are part of, and what the first assigns to the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import tenacity
from pydantic import BaseModel

from shardbot.errors import UsageError
from shardbot.gate.commands import Request, Validate
from shardbot.gate.commits import Commits
from shardbot.gate.policy import Policy
from shardbot.github.client import Client
from shardbot.github.connection import TokenConnection, Unavailable
from shardbot.github.records import Pull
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
    requests: tuple[Request, ...] = ()
    """Those that its report answers."""


class Assignment(BaseModel):
    name: str
    """A PR's number, or a merge queue's branch."""
    commits: Commits
    reviews: tuple[AssignedReview, ...]
    has_waivers: bool = False

    @property
    def number(self) -> int | None:
        return int(self.name) if self.name.isdecimal() else None


def report_file(folder: Path, index: int) -> Path:
    """Where the assignment's review with that index leaves its report."""
    return folder / (f"report-{index + 1}.json" if index else "report.json")


@dataclass(frozen=True)
class Workflow:
    settings: Settings
    client: Client
    run_id: str
    url: str
    """Of this run's page, which has the report as an artifact."""

    @classmethod
    def of(cls, settings: Settings, environ: Mapping[str, str]) -> "Workflow":
        names = ("GITHUB_API_URL", "GITHUB_TOKEN", "GITHUB_REPOSITORY", "GITHUB_SERVER_URL", "GITHUB_RUN_ID")
        api, token, repository, server, run_id = (variable(environ, name) for name in names)
        client = Client(TokenConnection(api, token), repository)
        attempt = f"{run_id}.{environ.get('GITHUB_RUN_ATTEMPT', '1')}"
        return cls(settings, client, attempt, f"{server}/{repository}/actions/runs/{run_id}")

    @property
    def policy(self) -> Policy:
        return self.settings.policy()

    def open_pull(self, name: str | int) -> Pull | None:
        pull = self.client.pull_or_merge_group(str(name))
        return pull if pull and pull.state == "open" else None


def variable(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise UsageError(f"{name} is not set: this command is a step of a GitHub Actions workflow")
    return environ[name]
