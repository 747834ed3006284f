"""What the bot asks of one repository. Every method may be repeated without harm, and decides nothing."""

import base64
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import quote

from shardbot.github.connection import Connection, GitHubError, retried
from shardbot.github.records import QUEUE_BRANCHES, Comment, Comparison, Pull, Repository, merge_group

PAGE = 100
_MAX_COMPARED_FILES = 300

Conclusion = Literal["success", "neutral", "action_required", "failure"]


@dataclass(frozen=True, kw_only=True)
class Annotation:
    path: str
    line: int
    level: Literal["notice", "warning", "failure"]
    title: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Check:
    conclusion: Conclusion | None
    """None while the answer is on its way."""
    title: str
    summary: str
    annotations: tuple[Annotation, ...] = ()
    details_url: str | None = None


@dataclass(frozen=True)
class StoredCheck:
    open: bool
    title: str
    summary: str


@dataclass(frozen=True)
class Client:
    connection: Connection
    repository: str

    def _call(self, verb: str, path: str, body: object = None, **query: Any) -> Any:
        return self.connection.call(self.repository, verb, path, body, **query)

    def _unless_missing(self, verb: str, path: str, **query: Any) -> Any | None:
        try:
            return self._call(verb, path, **query)
        except GitHubError as error:
            if error.status == 404:
                return None
            raise

    def _pages(self, path: str, **query: Any) -> Iterator[Any]:
        for page in itertools.count(1):
            yield from (items := self._call("GET", path, per_page=PAGE, page=page, **query))
            if len(items) < PAGE:
                return

    @retried
    def about(self) -> Repository:
        return Repository.model_validate(self._call("GET", ""))

    @retried
    def git_env(self) -> dict[str, str]:
        """Signs git in, with the token in neither a file nor a command line."""
        basic = base64.b64encode(f"x-access-token:{self.connection.token(self.repository)}".encode()).decode()
        config = {"KEY_0": "http.extraHeader", "VALUE_0": f"Authorization: Basic {basic}", "COUNT": "1"}
        return {f"GIT_CONFIG_{name}": value for name, value in config.items()} | {"GIT_TERMINAL_PROMPT": "0"}

    @retried
    def pull(self, number: int) -> Pull | None:
        found = self._unless_missing("GET", f"/pulls/{number}")
        return Pull.model_validate(found) if found else None

    @retried
    def pulls_updated_since(self, since: datetime) -> list[Pull]:
        pulls = map(Pull.model_validate, self._pages("/pulls", state="all", sort="updated", direction="desc"))
        return list(itertools.takewhile(lambda pull: (pull.updated_at or since) >= since, pulls))

    @retried
    def merge_groups(self) -> list[Pull]:
        refs = self._call("GET", f"/git/matching-refs/heads/{QUEUE_BRANCHES.rstrip('/')}")
        groups = (merge_group(ref["ref"].removeprefix("refs/heads/"), ref["object"]["sha"]) for ref in refs)
        return [group for group in groups if group]

    def pull_or_merge_group(self, name: str) -> Pull | None:
        """`name` is a PR's number, or a merge queue's branch."""
        if name.isdecimal():
            return self.pull(int(name))
        return next((group for group in self.merge_groups() if group.head.ref == name), None)

    @retried
    def compare(self, base: str, head: str) -> Comparison | None:
        """None if the two have no commit in common. Pinned to commits, unlike a PR's own list of files."""
        found = self._unless_missing("GET", f"/compare/{quote(base)}...{quote(head)}", per_page=1)
        if found is None:
            return None
        files = found.get("files")
        names = [name for file in files or [] for name in (file["filename"], file.get("previous_filename")) if name]
        whole = files is not None and len(files) < _MAX_COMPARED_FILES
        return Comparison(merge_base=found["merge_base_commit"]["sha"], paths=names if whole else None)

    @retried
    def can_write(self, login: str) -> bool:
        found = self._unless_missing("GET", f"/collaborators/{quote(login)}/permission")
        return found is not None and found["permission"] in ("admin", "maintain", "write")

    @retried
    def comments_since(self, since: datetime) -> list[Comment]:
        """The comments made since then, on any issue or PR."""
        listed = self._pages("/issues/comments", since=f"{since.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}")
        return [comment for comment in map(Comment.model_validate, listed) if comment.created_at >= since]

    @retried
    def comments_on(self, number: int) -> list[Comment]:
        return list(map(Comment.model_validate, self._pages(f"/issues/{number}/comments")))

    @retried
    def check(self, head: str, name: str) -> StoredCheck | None:
        for run in self._our_check_runs(head, name):
            return StoredCheck(
                run["status"] != "completed", run["output"]["title"] or "", run["output"]["summary"] or ""
            )
        return None

    def _our_check_runs(self, head: str, name: str) -> list[Any]:
        slug = self.connection.login().removesuffix("[bot]")
        listed = self._call("GET", f"/commits/{head}/check-runs", check_name=name, filter="all", per_page=PAGE)
        return [run for run in listed["check_runs"] if (run.get("app") or {}).get("slug") in (slug, None)]

    @retried
    def react(self, comment_id: int, content: Literal["eyes", "confused"]) -> None:
        try:
            self._call("POST", f"/issues/comments/{comment_id}/reactions", {"content": content})
        except GitHubError as error:
            if error.status != 404:  # The comment may be gone; its command stands.
                raise

    @retried
    def put_comment(self, number: int, marker: str, body: str, *, create: bool = True) -> None:
        """Leave the bot with one comment that starts with `marker`, saying `body`."""
        body = body if body.startswith(marker) else f"{marker}\n{body}"
        login = self.connection.login()
        ours = [
            comment
            for comment in map(Comment.model_validate, self._pages(f"/issues/{number}/comments"))
            if comment.user and comment.user.login == login and (comment.body or "").startswith(marker)
        ]
        if not ours and create:
            self._call("POST", f"/issues/{number}/comments", {"body": body})
        elif ours and ours[0].body != body:
            self._call("PATCH", f"/issues/comments/{ours[0].id}", {"body": body})
        for extra in ours[1:]:  # From a POST that timed out, and took effect after its retry had looked.
            self._unless_missing("DELETE", f"/issues/comments/{extra.id}")

    @retried
    def put_check(self, head: str, name: str, check: Check, *, external_id: str = "", create: bool = True) -> None:
        """Leave `head` with one check run of the bot's. With `create=False`, only one that is still open changes."""
        ours = self._our_check_runs(head, name)
        if not ours and create:
            self._call("POST", "/check-runs", _check_fields(check, external_id) | {"name": name, "head_sha": head})
        for run in ours:
            if create or run["status"] != "completed":
                path = f"/check-runs/{run['id']}"
                # An update appends annotations, so it must leave out those that are there.
                there = self._pages(f"{path}/annotations") if run["output"]["annotations_count"] else ()
                seen = {(note["path"], note["start_line"], note["title"]) for note in there}
                self._call("PATCH", path, _check_fields(check, external_id, without=seen))


def _check_fields(check: Check, external_id: str, *, without: set[Any] | None = None) -> dict[str, Any]:
    annotations = [
        {
            "path": note.path,
            "start_line": note.line,
            "end_line": note.line,
            "annotation_level": note.level,
            "title": note.title,
            "message": note.message,
        }
        for note in check.annotations
        if (note.path, note.line, note.title) not in (without or ())
    ]
    fields = {
        "external_id": external_id or None,
        "status": "completed" if check.conclusion else "in_progress",
        "conclusion": check.conclusion,
        "details_url": check.details_url,
        "output": {"title": check.title, "summary": check.summary, "annotations": annotations},
    }
    return {name: value for name, value in fields.items() if value is not None}
