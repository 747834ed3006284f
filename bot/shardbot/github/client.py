"""What the bot asks of one repository. Every method may be repeated without harm, and decides nothing."""

import base64
import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import quote

from shardbot.github.connection import Connection, GitHubError, NotFound, Unavailable, retried
from shardbot.github.records import (
    QUEUE_BRANCHES,
    CheckRun,
    CheckText,
    Comment,
    Comparison,
    MergeGroup,
    Pull,
    Repository,
    merge_group,
)
from shardbot.render.github.display import Check

PAGE = 100
_MAX_COMPARED_FILES = 300
PASSING = ("success", "neutral", "skipped")


@dataclass(frozen=True)
class Client:
    connection: Connection
    repository: str

    def _call(self, verb: str, path: str, body: object = None, **query: Any) -> Any:
        return self.connection.call(self.repository, verb, path, body, **query)

    def _unless_missing(self, verb: str, path: str, body: object = None, **query: Any) -> Any | None:
        """Only for where a wrong 404 does no harm."""
        with contextlib.suppress(NotFound):
            return self._call(verb, path, body, **query)
        return None

    def _pages(self, path: str, **query: Any) -> Iterator[Any]:
        for page in itertools.count(1):
            yield from (items := self._call("GET", path, per_page=PAGE, page=page, **query))
            if len(items) < PAGE:
                return

    @retried
    def about(self) -> Repository:
        return self.connection.reusing(self.repository, lambda: Repository.model_validate(self._call("GET", "")))

    @retried
    def git_env(self, config: Mapping[str, str] | None = None) -> dict[str, str]:
        """Signs git in, with the token in neither a file nor a command line."""
        basic = base64.b64encode(f"x-access-token:{self.connection.token(self.repository)}".encode()).decode()
        config = {"http.extraHeader": f"Authorization: Basic {basic}", **(config or {})}
        env = {"GIT_CONFIG_COUNT": str(len(config))}
        for index, (key, value) in enumerate(config.items()):
            env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        return env

    @retried
    def pull(self, number: int) -> Pull:
        return Pull.model_validate(self._call("GET", f"/pulls/{number}"))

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
    def compare(self, base: str, head: str, *, all_commits: bool = False) -> Comparison | None:
        """None if the two have no commit in common. Pinned to commits, unlike a PR's own list of files."""
        path = f"/compare/{quote(base)}...{quote(head)}"
        try:
            found = self._call("GET", path, per_page=PAGE if all_commits else 1)
        except NotFound as error:
            if "no common ancestor" in str(error).lower():
                return None
            raise
        commits = found["commits"] if all_commits else []
        for page in range(2, math.ceil(found["total_commits"] / PAGE) + 1) if all_commits else ():
            commits += self._call("GET", path, per_page=PAGE, page=page)["commits"]
        files = found.get("files")
        names = [name for file in files or [] for name in (file["filename"], file.get("previous_filename")) if name]
        return Comparison(
            merge_base=found["merge_base_commit"]["sha"],
            paths=names if files is not None and len(files) < _MAX_COMPARED_FILES else None,
            messages={commit["sha"]: commit["commit"]["message"] for commit in commits},
        )

    @retried
    def first_commit(self) -> str:
        """The oldest of the default branch."""
        headers, [newest] = self.connection.call_for_headers(self.repository, "GET", "/commits", per_page=1)
        last = re.search(r'[?&]page=(\d+)[^>]*>; rel="last"', headers.get("link", ""))
        [oldest] = self._call("GET", "/commits", sha=newest["sha"], per_page=1, page=last[1]) if last else [newest]
        return str(oldest["sha"])

    @retried
    def file_sizes(self, tree: str) -> dict[str, int]:
        """By path within that tree. GitHub cuts a very long list short."""
        found = self._unless_missing("GET", f"/git/trees/{tree}", recursive=1)
        return {entry["path"]: entry["size"] for entry in (found["tree"] if found else ()) if "size" in entry}

    def can_write(self, login: str) -> bool:
        try:
            found = retried(self._call)("GET", f"/collaborators/{quote(login)}/permission")
        except NotFound:  # Each time that it was asked.
            return False
        return found["permission"] in ("admin", "maintain", "write")

    def author_can_write(self, pull: Pull) -> bool:
        """Only people with write permission can fill a merge queue, so its branches count as theirs."""
        if isinstance(pull, MergeGroup):
            return True
        author = pull.author
        return author is not None and self.connection.reusing((self.repository, author), lambda: self.can_write(author))

    @retried
    def comments_since(self, since: datetime) -> list[Comment]:
        """The comments made since then, on any issue or PR."""
        listed = self._pages("/issues/comments", since=f"{since.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}")
        return [comment for comment in map(Comment.model_validate, listed) if comment.created_at >= since]

    @retried
    def comments_on(self, number: int) -> list[Comment]:
        return list(map(Comment.model_validate, self._pages(f"/issues/{number}/comments")))

    @retried
    def check(self, head: str, name: str) -> CheckText | None:
        """The bot's newest check run on a commit."""
        if not (runs := self._our_check_runs(head, name)):
            return None
        texts = {field: runs[-1]["output"].get(field) or "" for field in ("title", "summary", "text")}
        return CheckText(id=runs[-1]["id"], conclusion=runs[-1]["conclusion"], **texts)

    def _our_check_runs(self, head: str, name: str) -> list[Any]:
        """Oldest first."""
        slug = self.connection.login().removesuffix("[bot]")
        listed = self._call("GET", f"/commits/{head}/check-runs", check_name=name, filter="all", per_page=PAGE)
        ours = [run for run in listed["check_runs"] if (run.get("app") or {}).get("slug") in (slug, None)]
        return sorted(ours, key=lambda run: run["id"])

    @retried
    def react(self, comment_id: int, content: Literal["eyes", "confused"]) -> None:
        # The comment may be gone; its command stands.
        self._unless_missing("POST", f"/issues/comments/{comment_id}/reactions", {"content": content})

    def is_ours(self, comment: Comment, marker: str) -> bool:
        """Anyone can copy a marker, so the author counts too."""
        author = comment.user.login if comment.user else None
        return author == self.connection.login() and (comment.body or "").startswith(marker)

    def put_comment(
        self, number: int, marker: str, body: str, *, create: bool = True, known_id: int | None = None
    ) -> int | None:
        """Leave the bot with one comment that starts with `marker`, saying `body`.

        Returns the ID to pass next time, which saves looking for the comment, or None if it must be looked for.
        """
        body = body if body.startswith(marker) else f"{marker}\n{body}"
        with contextlib.suppress(Unavailable):
            if known_id and self._unless_missing("PATCH", f"/issues/comments/{known_id}", {"body": body}):
                return known_id
            return self._find_and_put_comment(number, marker, body, create)
        retried(self._find_and_put_comment)(number, marker, body, create)
        return None  # A POST that timed out may yet take effect.

    def _find_and_put_comment(self, number: int, marker: str, body: str, create: bool) -> int | None:
        listed = map(Comment.model_validate, self._pages(f"/issues/{number}/comments"))
        ours = [comment for comment in listed if self.is_ours(comment, marker)]
        if not ours:
            return int(self._call("POST", f"/issues/{number}/comments", {"body": body})["id"]) if create else None
        if ours[0].body != body:
            self._call("PATCH", f"/issues/comments/{ours[0].id}", {"body": body})
        for extra in ours[1:]:  # From a POST that timed out, and took effect after its retry had looked.
            self._unless_missing("DELETE", f"/issues/comments/{extra.id}")
        return ours[0].id

    def put_check(
        self, head: str, name: str, check: Check, *, known: Sequence[CheckRun] | None = None
    ) -> list[CheckRun] | None:
        """Make `check` the one check run of the bot's on `head` that counts.

        Returns the runs to pass next time, which saves listing them, or None if they must be listed.
        """
        # A red check is too important to trust our notes for: a passing run that we do not know of would hide it.
        trusted = known if check.conclusion in (None, *PASSING) else None
        with contextlib.suppress(Unavailable):
            return self._put_check(head, name, check, trusted)
        retried(self._put_check)(head, name, check, None)
        return None  # A POST that timed out may yet take effect.

    def _put_check(self, head: str, name: str, check: Check, known: Sequence[CheckRun] | None) -> list[CheckRun]:
        runs = list(map(_check_run, self._our_check_runs(head, name)) if known is None else known)
        newest = None
        # GitHub accepts a request to reopen a completed run, and leaves it completed.
        if runs and (check.conclusion or runs[-1].conclusion is None):
            # An update appends annotations, so it must leave out those that are there.
            has_notes = runs[-1].annotations and check.annotations
            there = self._pages(f"/check-runs/{runs[-1].id}/annotations") if has_notes else ()
            seen = {(note["path"], note["start_line"], note["title"]) for note in there}
            if newest := self._update_check_run(runs[-1].id, _check_fields(check, without=seen)):
                runs.pop()
        newest = newest or self._call("POST", "/check-runs", _check_fields(check) | {"name": name, "head_sha": head})
        # Among runs of one name, PyTorch's merge bot takes any that passes. So an older one may pass only if all do.
        superseded = "neutral" if check.advisory else "cancelled"
        output = {"title": "Superseded", "summary": "A newer run of this check counts instead."}
        for old in runs:
            if old.conclusion != superseded:
                if not self._update_check_run(
                    old.id, {"status": "completed", "conclusion": superseded, "output": output}
                ):
                    break
                old.conclusion = superseded
        return [*runs, _check_run(newest)]

    def _update_check_run(self, run_id: int, fields: object) -> Any | None:
        """None if GitHub refuses, as it is reported to do when a workflow's token sets a conclusion."""
        try:
            return self._call("PATCH", f"/check-runs/{run_id}", fields)
        except GitHubError as error:
            if isinstance(error, Unavailable):
                raise
            return None

    def put_note(self, commit: str, name: str, text: str, *, over: CheckText | None) -> None:
        """Keep `text` in a neutral check run. It is tried once, since what it replaces may change meanwhile."""
        output = {"title": "What the bot remembers", "summary": "This says nothing about this commit.", "text": text}
        if not (over and self._update_check_run(over.id, {"output": output})):
            fields = {"name": name, "head_sha": commit, "status": "completed", "conclusion": "neutral"}
            self._call("POST", "/check-runs", fields | {"output": output})

    @retried
    def put_status(self, head: str, context: str, check: Check) -> None:
        """The check's effect on merging, as a commit status."""
        state = "pending" if check.conclusion is None else "success" if check.conclusion in PASSING else "failure"
        description = check.title.encode("ascii", "replace").decode()[:140]  # GitHub takes no emoji here.
        fields = {"state": state, "context": context, "description": description, "target_url": check.details_url}
        self._call("POST", f"/statuses/{head}", fields)


def _check_run(run: Any) -> CheckRun:
    return CheckRun(id=run["id"], conclusion=run["conclusion"], annotations=run["output"]["annotations_count"])


def _check_fields(check: Check, *, without: set[Any] | None = None) -> dict[str, Any]:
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
        "status": "completed" if check.conclusion else "in_progress",
        "conclusion": check.conclusion,
        "details_url": check.details_url,
        "output": {"title": check.title, "summary": check.summary, "annotations": annotations}
        | ({"text": check.text} if check.text else {}),
    }
    return {name: value for name, value in fields.items() if value is not None}
