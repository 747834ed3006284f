"""The fields that the bot reads from GitHub's JSON, in API replies and deliveries alike."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from shardbot.digests import digest

Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
Number = Annotated[int, Field(gt=0, lt=1 << 63)]

QUEUE_BRANCHES = "gh-readonly-queue/"
_QUEUE_BRANCH = re.compile(rf"{QUEUE_BRANCHES}(?P<base>[^\s\0]+)/pr-(?P<number>\d+)-(?P<parent>[0-9a-f]{{40,64}})")


class User(BaseModel):
    login: str = Field(pattern=r"^[\w\[\]-]{1,100}$")
    type: str = "User"


class Repository(BaseModel):
    full_name: str
    clone_url: str = ""
    default_branch: str = "main"


class Branch(BaseModel):
    ref: str
    sha: Sha


class Pull(BaseModel):
    number: Number
    state: Literal["open", "closed"]
    draft: bool = False
    user: User | None = None
    head: Branch
    base: Branch
    updated_at: datetime | None = None

    @property
    def author(self) -> str | None:
        return self.user.login if self.user else None

    @property
    def fingerprint(self) -> str:
        """Changes when the gate could decide differently, comments aside. Empty once it is closed."""
        if self.state == "closed":
            return ""
        return digest(self.head.sha, self.base.ref, self.base.sha, self.draft)


class MergeGroup(Pull):
    """A merge queue's branch as a PR from its parent commit, under the number of the PR that it adds."""


def merge_group(branch: str, head: str) -> MergeGroup | None:
    if match := _QUEUE_BRANCH.fullmatch(branch):
        base = Branch(ref=match["base"], sha=match["parent"])
        return MergeGroup(number=int(match["number"]), state="open", head=Branch(ref=branch, sha=head), base=base)
    return None


class Comment(BaseModel):
    id: Number
    body: str | None = None
    user: User | None = None
    html_url: str = ""
    created_at: datetime

    @property
    def pull_number(self) -> int | None:
        match = re.search(r"/pull/(\d+)#", self.html_url)
        return int(match[1]) if match else None


class CheckRun(BaseModel):
    id: Number
    conclusion: str | None = None
    annotations: int = 0


class CheckText(BaseModel):
    id: Number
    conclusion: str | None
    title: str
    summary: str
    text: str


class Comparison(BaseModel):
    merge_base: Sha
    paths: list[str] | None
    """Old and new names alike. None where GitHub may have cut the list short."""
    messages: dict[str, str]
    """By commit, oldest first, if they were asked for."""
