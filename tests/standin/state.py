"""One repository as GitHub knows it, and what people do to it. Each deed sends the delivery that GitHub would."""

import hashlib
import hmac
import http.client
import itertools
import json
import os
import subprocess
import tempfile
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

MAINTAINER = "maintainer"


def now(**later):
    return f"{datetime.now(UTC) + timedelta(**later):%Y-%m-%dT%H:%M:%SZ}"


def user(login):
    return {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


@dataclass
class Delivery:
    event: str
    payload: dict
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


class State:
    def __init__(self, folder, repository):
        self.folder = Path(folder)
        self.repository = repository
        self.url = None
        self.permissions = {MAINTAINER: "write"}
        self.pulls = {}
        self.comments = {}
        self.reactions = {}
        self.check_runs = {}
        self.statuses = {}
        self.locked = set()
        self.ids = itertools.count(1000)
        self.webhook_url = None
        self.webhook_secret = uuid.uuid4().hex
        self.deliveries = []
        self.on_delivery = self.deliver
        """Replace it to drop, delay or repeat deliveries."""

    def git(self, *arguments, stdin=None, env=None):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", self.folder, *who, *arguments]
        done = subprocess.run(command, input=stdin, env=os.environ | (env or {}), capture_output=True, text=True)
        return done.stdout.strip() if done.returncode == 0 else None

    def commit(self, parent, files):
        """A new commit, on no branch. A file's text is None to delete it."""
        with tempfile.TemporaryDirectory() as scratch:
            env = {"GIT_INDEX_FILE": f"{scratch}/index"}
            blobs = {text: self.git("hash-object", "-w", "--stdin", stdin=text) for text in {*files.values()} - {None}}
            entries = [
                f"100644 {blobs[t]}\t{p}\n" if t is not None else f"0 {'0' * 40}\t{p}\n" for p, t in files.items()
            ]
            self.git("read-tree", parent or "--empty", env=env)
            self.git("update-index", "--index-info", stdin="".join(entries), env=env)
            tree = self.git("write-tree", env=env)
        return self.git("commit-tree", tree, *(["-p", parent] if parent else []), "-m", f"Change {next(self.ids)}")

    def set_branch(self, name, commit):
        self.git("update-ref", f"refs/heads/{name}", commit)

    def about(self):
        clone_url = f"{self.url}/{self.repository}.git"
        return {"full_name": self.repository, "clone_url": clone_url, "default_branch": "main"}

    def open_pull(self, head, *, author=MAINTAINER, base="main", draft=False, body=None):
        """As from a fork: only `refs/pull/N/head` leads to the commit."""
        number = len(self.pulls) + 1
        self.git("update-ref", f"refs/pull/{number}/head", head)
        self.pulls[number] = {
            "number": number,
            "state": "open",
            "draft": draft,
            "user": user(author),
            "body": body,
            "head": {"ref": f"topic-{number}", "sha": head},
            "base": self._base(base),
            "updated_at": now(),
        }
        self.change_pull(number, "opened")
        return number

    def _base(self, branch):
        return {"ref": branch, "sha": self.git("rev-parse", f"refs/heads/{branch}"), "repo": self.about()}

    def change_pull(self, number, action, **fields):
        self.pulls[number] = pull = self.pulls[number] | fields | {"updated_at": now()}
        self.announce("pull_request", action, pull["user"]["login"], number=number, pull_request=pull)

    def push(self, number, head):
        self.git("update-ref", f"refs/pull/{number}/head", head)
        pull = self.pulls[number]
        self.change_pull(number, "synchronize", head=pull["head"] | {"sha": head}, base=self._base(pull["base"]["ref"]))

    def retarget(self, number, branch):
        self.change_pull(number, "edited", base=self._base(branch))

    def close(self, number):
        self.change_pull(number, "closed", state="closed")

    def reopen(self, number):
        self.change_pull(number, "reopened", state="open")

    def comment(self, number, body, *, by=MAINTAINER):
        """On the PR with that number, or else on an issue."""
        comment_id = next(self.ids)
        is_pull = number in self.pulls
        self.comments[comment_id] = comment = {
            "id": comment_id,
            "body": body,
            "user": user(by),
            "html_url": f"{self.url}/{self.repository}/{'pull' if is_pull else 'issues'}/{number}#c{comment_id}",
            "issue_url": f"{self.url}/repos/{self.repository}/issues/{number}",
            "created_at": now(),
            "updated_at": now(),
        }
        issue = {"number": number} | ({"pull_request": {"url": comment["issue_url"]}} if is_pull else {})
        if not by.endswith("[bot]"):  # The server's thread posts the bot's comments, and must not wait on the bot.
            self.announce("issue_comment", "created", by, issue=issue, comment=comment)
        return comment_id

    def delete_comment(self, number, comment_id, *, by=MAINTAINER):
        issue = {"number": number, "pull_request": {"url": ""}}
        self.announce("issue_comment", "deleted", by, issue=issue, comment=self.comments.pop(comment_id))

    def rerun(self, head, *, by=MAINTAINER, event="check_run"):
        self.announce(event, "rerequested", by, **{event: {"head_sha": head, "pull_requests": []}})

    def queue_for_merge(self, number, head):
        """Put `head`, a child of main, in the merge queue for that PR. Returns the queue's branch."""
        parent = self.git("rev-parse", f"{head}^")
        branch = f"gh-readonly-queue/main/pr-{number}-{parent}"
        self.set_branch(branch, head)
        group = {"head_sha": head, "head_ref": f"refs/heads/{branch}", "base_sha": parent}
        self.announce("merge_group", "checks_requested", MAINTAINER, merge_group=group)
        return branch

    def announce(self, event, action, sender, **fields):
        payload = {"action": action, "repository": self.about(), "sender": user(sender), "installation": {"id": 1}}
        self.deliveries.append(delivery := Delivery(event, payload | fields))
        self.on_delivery(delivery)

    def signed(self, delivery, body=None):
        """The body and the headers of a delivery."""
        body = json.dumps(delivery.payload).encode() if body is None else body
        signature = hmac.new(self.webhook_secret.encode(), body, hashlib.sha256).hexdigest()
        return body, {
            "Content-Type": "application/json",
            "X-GitHub-Event": delivery.event,
            "X-GitHub-Delivery": delivery.id,
            "X-Hub-Signature-256": f"sha256={signature}",
        }

    def deliver(self, delivery):
        """The listener's status, or None. Like GitHub, this tries once."""
        if self.webhook_url is None:
            return None
        address = urlsplit(self.webhook_url)
        connection = http.client.HTTPConnection(address.netloc, timeout=10)
        try:
            connection.request("POST", address.path, *self.signed(delivery))
            return connection.getresponse().status
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    def comments_on(self, number):
        return [c for c in list(self.comments.values()) if c["issue_url"].endswith(f"/issues/{number}")]

    def bot_comments(self, number, marker="<!-- shardbot -->"):
        """By default, the report comments: there should never be more than one."""
        return [c for c in self.comments_on(number) if c["user"]["type"] == "Bot" and c["body"].startswith(marker)]

    def checks_on(self, head):
        return [run for run in list(self.check_runs.values()) if run["head_sha"] == head]

    def check_on(self, head):
        """The one run that counts. Any before it must have been put aside."""
        *older, newest = self.checks_on(head)
        assert all(run["output"]["title"] == "Superseded" and run["conclusion"] for run in older), older
        return newest

    def merge_bot_would(self, head):
        """`merge`, `wait` or `refuse`. Among runs of one name, PyTorch's merge bot takes any that passes."""
        conclusions = [run["conclusion"] for run in self.checks_on(head)]
        if not conclusions or {"success", "neutral", "skipped"} & {*conclusions}:
            return "merge"
        return "wait" if conclusions[-1] is None else "refuse"
