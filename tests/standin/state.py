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
PASSING = {"success", "neutral", "skipped"}


def user(login):
    return {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


@dataclass
class Delivery:
    event: str
    payload: dict
    id: str = field(default_factory=lambda: str(uuid.uuid4()))


@dataclass
class WorkflowRun:
    id: int
    workflow: str
    head: str | None
    """The PR's commit that GitHub files it under. A comment's run has none."""
    conclusion: str | None = None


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
        self.workflow_runs = []
        self.refuses_conclusions = False
        """Whether a workflow's token is refused when it updates a check run's conclusion, as some users report."""
        self.locked = set()
        self.ids = itertools.count(1000)
        self.webhook_url = None
        self.webhook_secret = uuid.uuid4().hex
        self.deliveries = []
        self.on_delivery = self.deliver
        """Replace it to drop, delay or repeat deliveries."""

    def time(self):
        return datetime.now(UTC)

    def now(self, **later):
        return f"{self.time() + timedelta(**later):%Y-%m-%dT%H:%M:%SZ}"

    def git(self, *arguments, stdin=None, env=None):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", "-C", self.folder, *who, *arguments]
        done = subprocess.run(command, input=stdin, env=os.environ | (env or {}), capture_output=True, text=True)
        return done.stdout.strip() if done.returncode == 0 else None

    def commit(self, parent, files, *, message=None, merging=None):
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
        parents = (f"-p{it}" for it in (parent, merging) if it)
        return self.git("commit-tree", tree, *parents, "-m", f"Change {next(self.ids)}\n\n{message or ''}")

    def resolve(self, name):
        return self.git("rev-parse", "--verify", f"{name}^{{commit}}")

    def merge_base(self, first, second):
        return self.git("merge-base", first, second)

    def log(self, head, *, since=None):
        """Each commit with its message, newest first."""
        listed = self.git("log", "-z", "--format=%H %B", f"{since}..{head}" if since else head)
        return [tuple(entry.split(" ", 1)) for entry in listed.split("\0") if entry]

    def changes(self, base, head):
        """For each file, git's letter and its name, with the old name first if it was renamed."""
        return [line.split("\t") for line in self.git("diff", "--name-status", "-M", base, head).splitlines()]

    def branches(self):
        listed = self.git("for-each-ref", "--format=%(refname) %(objectname)", "refs/heads")
        return dict(map(str.split, listed.splitlines()))

    def set_ref(self, ref, commit):
        self.git("update-ref", ref, commit)

    def set_branch(self, name, commit):
        self.set_ref(f"refs/heads/{name}", commit)

    def about(self):
        clone_url = f"{self.url}/{self.repository}.git"
        return {"full_name": self.repository, "clone_url": clone_url, "default_branch": "main"}

    def open_pull(self, head, *, author=MAINTAINER, base="main", branch=None, draft=False, body=None):
        """As from a fork: only `refs/pull/N/head` leads to the commit."""
        number = len(self.pulls) + 1
        self.set_ref(f"refs/pull/{number}/head", head)
        self.pulls[number] = {
            "number": number,
            "state": "open",
            "draft": draft,
            "user": user(author),
            "body": body,
            "head": {"ref": branch or f"topic-{number}", "sha": head},
            "base": self._base(base),
            "updated_at": self.now(),
        }
        self.change_pull(number, "opened")
        return number

    def _base(self, branch):
        return {"ref": branch, "sha": self.resolve(branch), "repo": self.about()}

    def change_pull(self, number, action, **fields):
        changes = {"changes": {"base" if "base" in fields else "body": {}}} if action == "edited" else {}
        self.pulls[number] = pull = self.pulls[number] | fields | {"updated_at": self.now()}
        self.announce("pull_request", action, pull["user"]["login"], number=number, pull_request=pull, **changes)

    def push(self, number, head):
        self.set_ref(f"refs/pull/{number}/head", head)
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
            "created_at": self.now(),
            "updated_at": self.now(),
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

    def start_workflow_run(self, workflow, delivery):
        head = delivery.payload.get("pull_request", {}).get("head", {}).get("sha")
        self.workflow_runs.append(run := WorkflowRun(next(self.ids), workflow, head))
        return run

    def merge_bot_would(self, head):
        """`merge`, `wait` or `refuse`, by the rules of PyTorch's merge bot.

        It reads only the newest run of each workflow, and a check made with a workflow's token is filed under the
        commit's first run. Among checks of one name it takes any that passes. It counts a pending status as failed.
        """
        runs = [run for run in self.workflow_runs if run.head == head]
        newest = {run.workflow: run for run in runs}
        is_hidden = bool(runs) and newest[runs[0].workflow] is not runs[0]
        checks = [
            run["conclusion"]
            for run in self.checks_on(head)
            if not (is_hidden and run["app"]["slug"] == "github-actions")
        ]
        conclusions = {*(["success"] if PASSING & {*checks} else checks[-1:]), *self.statuses.get(head, {}).values()}
        conclusions = (conclusions | {run.conclusion for run in newest.values()}) - PASSING
        return "refuse" if conclusions - {None} else "wait" if conclusions else "merge"
