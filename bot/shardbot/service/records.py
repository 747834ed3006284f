"""What the service remembers."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot.gate.commands import Request, Validate
from shardbot.gate.commits import Commits
from shardbot.gate.decision import Memory
from shardbot.gate.policy import Status
from shardbot.options import Options
from shardbot_validator.protocol.report import Report

Device = Literal["cpu", "cuda"]


@dataclass(kw_only=True)
class TrackedPull:
    """A PR, or a merge queue's branch. Only its own updates write it."""

    repository: str
    name: str
    fingerprint: str = ""
    """Of what GitHub last said about it."""
    head: str | None = None
    """None unless it is open."""
    commits: Commits | None = None
    touches_dtensor: bool = False
    below: list[int] = field(default_factory=list)
    memory: Memory = field(default_factory=Memory)
    own: Status = "pending"
    status: Status = "pending"
    """These two are those of the gate's last decision."""
    neighbours: str = ""
    """A digest of how the PRs below it, and the others at its commit, stood at that decision."""
    open_check: str | None = None
    """The commit on which a check may be open."""
    check_shown: str = ""
    comment_shown: str = ""
    """Digests of what was last published."""
    may_have_comment: bool = False
    comment_id: int | None = None
    settled: bool = True
    """False from the start of an update until its end, so the timer repeats one that failed."""

    @property
    def key(self) -> str:
        return pull_key(self.repository, self.name)

    @property
    def number(self) -> int | None:
        return int(self.name) if self.name.isdecimal() else None


def pull_key(repository: str, name: str | int) -> str:
    return f"{repository}#{name}"


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a review is to do."""

    repository: str
    pull: str
    commits: Commits
    options: Options

    @property
    def command(self) -> Validate:
        it = self.options
        return Validate(ops=it.ops, dtype=it.dtype, world_size=it.world_size, max_samples=it.max_samples)


@dataclass(frozen=True, kw_only=True)
class Review:
    id: str
    token: str
    """The unguessable part of its page's address."""
    user: str
    """Whose share of the workers it counts against."""
    order: Order
    state: Literal["active", "done", "stopped"] = "active"
    parts: int | None = None
    """None until its first worker has decided."""
    report: Report | None = None
    created_at: float


@dataclass(frozen=True, kw_only=True)
class OpenRequest:
    request: Request
    over_limit: bool = False
    review_id: str | None = None
    """The review whose report will answer it."""
