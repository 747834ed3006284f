"""What the service remembers."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot.gate.commands import Request, Validate
from shardbot.gate.commits import Commits
from shardbot.gate.decision import Memory
from shardbot.gate.policy import Status
from shardbot.gate.stacks import Below, Lower
from shardbot.github.records import CheckRun, Pull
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
    lower: Lower = ()
    landing: tuple[str, ...] = ()
    """The commits that `lower` was read from."""
    as_read: Pull | None = None
    """What GitHub last said about it."""
    memory: Memory = field(default_factory=Memory)
    own: Status = "pending"
    status: Status = "pending"
    below: Below = field(default_factory=Below)
    """These three are those of the gate's last decision."""
    turn: str = ""
    """New as each update starts. The neighbours that ask for an update within one turn share it."""
    left: tuple[str, ...] = ()
    """Its earlier heads, until their checks have been seen to."""
    comment_shown: str = ""
    """A digest of what was last published."""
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


@dataclass(frozen=True, kw_only=True)
class CommitCheck:
    """What we last wrote on a commit. All the open PRs at it share that."""

    runs: list[CheckRun] | None
    """None if only GitHub can tell."""
    by: str = ""
    """The PR whose result it shows."""
    shown: str = ""
    """A digest."""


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
