"""Turns a delivery into "update this PR". Deliveries come late, twice or never, so nothing is published from one."""

import hashlib
import hmac
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from shardbot.gate.commands import MAX_COMMANDS, Request, find_commands
from shardbot.github.records import Comment, Number, Pull, Repository, Sha, User
from shardbot.render.github.comment import MARKER

_PULL_ACTIONS = ("opened", "synchronize", "reopened", "ready_for_review", "converted_to_draft", "closed", "edited")


class Malformed(Exception):
    """A delivery is not what GitHub sends."""


@dataclass(frozen=True, kw_only=True)
class PullEvent:
    repository: str
    name: str
    """A PR's number, or a merge queue's branch."""
    requests: tuple[Request, ...] = ()
    fingerprint: str | None = None
    """Of the PR as the event describes it. If that is how we know it already, there is no need to ask GitHub."""
    head: str | None = None
    """The commit that the event is about, if it is about one."""
    brings_commit: bool = False
    report_deleted: bool = False


@dataclass(frozen=True, kw_only=True)
class RerunEvent:
    """It names a commit, because GitHub leaves out the PR if that comes from a fork."""

    repository: str
    head: str
    user: str


class _Issue(BaseModel):
    number: Number
    pull_request: dict[str, Any] | None = None


class _Commit(BaseModel):
    head_sha: Sha
    head_ref: str = ""


class _Delivery(BaseModel):
    action: str | None = None
    repository: Repository | None = None
    sender: User | None = None
    pull_request: Pull | _Issue | None = Field(default=None, union_mode="left_to_right")
    issue: _Issue | None = None
    comment: Comment | None = None
    check_run: _Commit | None = None
    check_suite: _Commit | None = None
    merge_group: _Commit | None = None


def is_signed(body: bytes, signature: str, *, secret: str) -> bool:
    expected = "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()
    return hmac.compare_digest(expected.encode(), signature.encode(errors="replace"))


def requests_in(comment: Comment, *, name: str) -> tuple[Request, ...]:
    if comment.user is None or comment.user.type == "Bot":
        return ()
    return tuple(
        Request(
            id=f"{comment.id}-{index}",
            user=comment.user.login,
            line=line,
            comment_id=comment.id,
            written_at=comment.created_at.timestamp(),
            surplus=index == MAX_COMMANDS,
        )
        for index, line in enumerate(find_commands(comment.body or "", name=name)[: MAX_COMMANDS + 1])
    )


def read_event(kind: str, body: bytes, *, name: str) -> PullEvent | RerunEvent | None:
    """None for a delivery that asks nothing of the bot called `name`."""
    known = kind in ("pull_request", "issue_comment", "check_run", "check_suite", "merge_group")
    try:
        delivery = (_Delivery if known else _Anything).model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise Malformed(f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}") from error
    if not isinstance(delivery, _Delivery):
        return None
    if delivery.repository is None or delivery.action is None:
        raise Malformed(f"a {kind} delivery needs a repository and an action")
    repository = delivery.repository.full_name.lower()
    commit = delivery.check_run or delivery.check_suite
    match kind, delivery:
        case "pull_request", _Delivery(pull_request=Pull() | _Issue() as pull, action=action):
            fingerprint, head = (pull.fingerprint, pull.head.sha) if isinstance(pull, Pull) else (None, None)
            event = PullEvent(
                repository=repository,
                name=str(pull.number),
                fingerprint=fingerprint,
                head=head,
                brings_commit=action in ("opened", "synchronize"),
            )
            return event if action in _PULL_ACTIONS else None
        case "issue_comment", _Delivery(issue=_Issue() as issue, comment=Comment() as comment, action="deleted"):
            ours = comment.user and comment.user.type == "Bot" and (comment.body or "").startswith(MARKER)
            event = PullEvent(repository=repository, name=str(issue.number), report_deleted=True)
            return event if ours and issue.pull_request else None
        case "issue_comment", _Delivery(issue=_Issue() as issue, comment=Comment() as comment, action=action):
            requests = requests_in(comment, name=name) if action == "created" and issue.pull_request else ()
            return PullEvent(repository=repository, name=str(issue.number), requests=requests) if requests else None
        case "merge_group", _Delivery(merge_group=_Commit(head_ref=ref)) if ref.isprintable():
            return PullEvent(repository=repository, name=ref.removeprefix("refs/heads/"))
        case "check_run" | "check_suite", _Delivery(sender=User(login=user), action=action) if commit:
            rerun = RerunEvent(repository=repository, head=commit.head_sha, user=user)
            return rerun if action == "rerequested" else None
    raise Malformed(f"a {kind} delivery lacks what it is about")


class _Anything(BaseModel):
    pass
