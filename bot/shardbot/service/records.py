"""What the service remembers."""

from dataclasses import dataclass, field
from typing import Literal

from shardbot.gate.commits import Commits
from shardbot.github.events import Request
from shardbot.github.gate import WaivedId
from shardbot.options import Options
from shardbot_validator.report import Report

Standing = Literal["clear", "pending", "blocked"]
Device = Literal["cpu", "cuda"]


@dataclass(kw_only=True)
class Subject:
    """A PR, or a merge queue's branch. Only its own looks write it."""

    repository: str
    name: str
    fingerprint: str = ""
    """Of what GitHub last said about it."""
    head: str | None = None
    """None unless it is open."""
    commits: Commits | None = None
    touches_dtensor: bool = False
    below: list[int] = field(default_factory=list)
    approved: bool = False
    """Whether someone with write permission has asked for a run."""
    blocking: list[str] = field(default_factory=list)
    """The IDs that can be waived."""
    waivers: dict[str, WaivedId] = field(default_factory=dict)
    standing: Standing = "pending"
    """Its own, whatever the PRs below it do."""
    open_check: str | None = None
    """The commit on which a check may be open."""
    published: str = ""
    """A digest of what was last published."""
    settled: bool = True
    """False from the start of a look until its end, so the timer repeats one that failed."""
    looked_at: float = 0

    @property
    def key(self) -> str:
        return subject_key(self.repository, self.name)

    @property
    def number(self) -> int | None:
        return int(self.name) if self.name.isdecimal() else None


def subject_key(repository: str, name: str | int) -> str:
    return f"{repository}#{name}"


@dataclass(frozen=True, kw_only=True)
class Order:
    """What a run is to do."""

    repository: str
    subject: str
    commits: Commits
    options: Options
    full: bool
    """Whether it covers the affected ops, and so may decide the check."""


@dataclass(frozen=True, kw_only=True)
class Run:
    id: str
    token: str
    """The unguessable part of its page's address."""
    user: str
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
    run_id: str | None = None
    """The run whose report will answer it."""
