"""The fields that the bot reads from GitHub's JSON, in API replies and deliveries alike."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

Sha = Annotated[str, Field(pattern=r"^[0-9a-f]{40,64}$")]
Number = Annotated[int, Field(gt=0, lt=1 << 63)]

QUEUE_BRANCHES = "gh-readonly-queue/"
_QUEUE_BRANCH = re.compile(rf"{QUEUE_BRANCHES}(?P<base>[^\s\0]+)/pr-(?P<number>\d+)-(?P<parent>[0-9a-f]{{40,64}})")
_STACK_BRANCH = re.compile(r"gh/[^/]+/\d+/base")
_STACK_ENTRY = re.compile(r"^\* (?:__->__ )?#(\d{1,9})\b", re.MULTILINE)
_MAX_STACK = 100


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
    body: str | None = None
    head: Branch
    base: Branch
    updated_at: datetime | None = None

    @property
    def author(self) -> str | None:
        return self.user.login if self.user else None

    @property
    def stack(self) -> list[int]:
        """The PRs in the list that ghstack keeps in the body, from the top down."""
        entries = _STACK_ENTRY.findall(self.body or "") if _STACK_BRANCH.fullmatch(self.base.ref) else []
        return list(dict.fromkeys(filter(None, map(int, entries))))[:_MAX_STACK]

    @property
    def below(self) -> list[int]:
        """The PRs that land with this one."""
        return self.stack[self.stack.index(self.number) + 1 :] if self.number in self.stack else []


def merge_group(branch: str, head: str) -> Pull | None:
    """A merge queue's branch as a PR from its parent commit, under the number of the PR that it adds."""
    if match := _QUEUE_BRANCH.fullmatch(branch):
        base = Branch(ref=match["base"], sha=match["parent"])
        return Pull(number=int(match["number"]), state="open", head=Branch(ref=branch, sha=head), base=base)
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


class Comparison(BaseModel):
    merge_base: Sha
    paths: list[str] | None
    """Old and new names alike. None where GitHub may have cut the list short."""
