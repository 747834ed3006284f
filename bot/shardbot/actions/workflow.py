"""What the jobs share: the run that they are part of, and the plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from pydantic import BaseModel

from shardbot.errors import UsageError
from shardbot.gate.commands import Command, Validate, Waive, parse_command
from shardbot.gate.commits import Commits
from shardbot.github.client import Client, StoredCheck
from shardbot.github.connection import TokenConnection
from shardbot.github.events import Request, requests_in
from shardbot.github.gate import Outcome, WaivedId, publish, reply, says_blocked
from shardbot.github.records import Pull
from shardbot.settings import Settings


class Plan(BaseModel):
    subject: str
    """A PR's number, or a merge queue's branch."""
    commits: Commits
    command: Validate = Validate()
    request: Request | None = None
    """The comment to answer."""

    @property
    def number(self) -> int | None:
        return int(self.subject) if self.subject.isdecimal() else None


@dataclass(frozen=True)
class Workflow:
    settings: Settings
    client: Client
    url: str
    """Of this run's page, which has the report as an artifact."""

    @classmethod
    def of(cls, settings: Settings, environ: Mapping[str, str]) -> "Workflow":
        names = ("GITHUB_API_URL", "GITHUB_TOKEN", "GITHUB_REPOSITORY", "GITHUB_SERVER_URL", "GITHUB_RUN_ID")
        api, token, repository, server, run_id = (variable(environ, name) for name in names)
        client = Client(TokenConnection(api, token), repository)
        return cls(settings, client, f"{server}/{repository}/actions/runs/{run_id}")

    def pull(self, subject: str) -> Pull | None:
        """None unless it is open."""
        pull = self.client.pull_or_merge_group(subject)
        return pull if pull and pull.state == "open" else None

    def maintainers_commands(self, number: int) -> Iterator[tuple[str, Command]]:
        writers: dict[str, bool] = {}
        for comment in self.client.comments_on(number):
            for request in requests_in(comment, name=self.settings.name):
                if request.user not in writers:
                    writers[request.user] = self.client.can_write(request.user)
                if writers[request.user]:
                    yield request.user, parse_command(request.line)

    def waivers(self, number: int) -> dict[str, WaivedId]:
        commands = self.maintainers_commands(number)
        return {it.finding: WaivedId(by=user, reason=it.reason) for user, it in commands if isinstance(it, Waive)}

    def blocked_below(self, pull: Pull) -> list[int]:
        lower = filter(None, (self.pull(str(number)) for number in pull.below))
        checks = {other.number: self.client.check(other.head.sha, self.settings.name) for other in lower}
        return [number for number, check in checks.items() if check and says_blocked(check)]

    def show(self, outcome: Outcome, *, head: str | None, number: int | None) -> None:
        summary = f"{outcome.check.summary}\n\n[Workflow run]({self.url})"
        signed = replace(outcome, check=replace(outcome.check, summary=summary, details_url=self.url))
        publish(self.client, signed, name=self.settings.name, head=head, number=number)

    def owns(self, check: StoredCheck | None) -> bool:
        """False once a later run has taken the check over."""
        return check is not None and check.summary.endswith(f"({self.url})")

    def answer(self, request: Request | None, text: str, *, number: int | None) -> None:
        if request and number:
            reply(self.client, text, number=number, request_id=request.id)


def variable(environ: Mapping[str, str], name: str) -> str:
    if not environ.get(name):
        raise UsageError(f"{name} is not set: this command is a step of a GitHub Actions workflow")
    return environ[name]
