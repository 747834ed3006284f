"""Pins a PR to commits, and fetches those with git: no history, and only the files that a review reads."""

import contextlib
import posixpath
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import structlog

from shardbot.builds.choose import choose_build
from shardbot.builds.settings import BuildChoice, BuildSettings
from shardbot.errors import UsageError
from shardbot.gate.commits import Commits
from shardbot.gate.stacks import Lower, landing_branch, lower_pulls
from shardbot.github.client import Client
from shardbot.github.connection import NotFound
from shardbot.github.records import Pull
from shardbot.runner.watchdog import disk_bytes
from shardbot.trees.changes import Change, blobs_to_read, read_change, touches_dtensor
from shardbot.trees.git import Git, lines

log = structlog.get_logger()

LIMIT_BYTES = 1 << 30
MAX_SOURCES_BYTES = 64 << 20
_GIT_SECONDS = 600
_FETCH = ("fetch", "--quiet", "--no-tags", "--filter=blob:none", "origin", "--stdin")
_CONFIG = {
    "gc.auto": "0",
    "core.bigFileThreshold": "1m",  # Larger files are streamed as they arrive, not held in memory.
    "fetch.negotiationAlgorithm": "noop",  # Having a commit would imply having its files, which here it does not.
}
_in_use = threading.Lock()


class Landing(NamedTuple):
    """What lands with a PR."""

    lower: Lower = ()
    trunk: str | None = None
    """The commit of the default branch that a stack stands on."""
    commits: tuple[str, ...] = ()
    """Those of a stack, shortened, with the PR's own last."""


class Pinned(NamedTuple):
    """What a PR stands for."""

    commits: Commits | None = None
    """None if it has no merge base."""
    touches_dtensor: bool = False
    landing: Landing = Landing()


@dataclass(frozen=True)
class Mirror:
    folder: Path
    client: Client
    limit_bytes: int = LIMIT_BYTES
    max_sources_bytes: int = MAX_SOURCES_BYTES

    def pin(self, pull: Pull) -> Pinned:
        compared = self.client.compare(pull.base.sha, pull.head.sha)
        if compared is None:
            return Pinned()
        landing = self.stack(pull)
        trunk = landing.trunk
        if trunk is None and pull.base.ref != (default := self.client.about().default_branch):
            trunk = (self.client.compare(default, compared.merge_base) or compared).merge_base
        commits = Commits(base=compared.merge_base, head=pull.head.sha, trunk=trunk or compared.merge_base)
        if compared.paths is not None:
            return Pinned(commits, touches_dtensor(compared.paths), landing)
        try:
            with self._holding(commits) as git:
                return Pinned(commits, touches_dtensor(git.changed(commits.base, commits.head)), landing)
        except OSError as error:  # Not knowing is never "no DTensor files".
            log.warning("cannot list the changed files", error=str(error))
            return Pinned(commits, True, landing)

    def stack(self, pull: Pull) -> Landing:
        if (branch := landing_branch(pull.head.ref)) is None:
            return Landing()
        default = self.client.about().default_branch
        with contextlib.suppress(NotFound):  # ghstack pushes the branch after it has opened the PRs.
            found = self.client.compare(default, branch, all_commits=True)
            if found and (lower := lower_pulls(pull.number, found.messages.values())) is not None:
                return Landing(lower, found.merge_base, tuple(commit[:10] for commit in found.messages))
        return Landing(() if pull.base.ref == default else None)

    def sources(self, commits: Commits, settings: BuildSettings, *, cache: Path) -> tuple[Change, BuildChoice]:
        """All that a review needs from GitHub: the change, and the build to lay it over."""
        change, origin, env = self.read(commits), self.client.about().clone_url, self.client.git_env()
        build = choose_build(settings, change, merge_base=commits.trunk, clone_url=origin, git_env=env, cache=cache)
        return change, build

    def read(self, commits: Commits) -> Change:
        """Raises Outage for what may pass, and UsageError for what is wrong with the commits."""
        with self._holding(commits) as git:
            changed = git.changed(commits.trunk, commits.base) | git.changed(commits.base, commits.head)
            base, head = (blobs_to_read(git, commit, changed) for commit in (commits.base, commits.head))
            # git cannot tell a file's size without fetching it, and fetching one means unpacking it.
            self._refuse_over_limit(self._size_on_github(git, commits.head, head.keys() & changed))
            here = git.text("cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split()
            if missing := {*base.values(), *head.values()}.difference(here):
                git.run(*_FETCH, stdin=lines(missing))
            self._refuse_over_limit(max(git.total_size(base.values()), git.total_size(head.values())))
            try:
                return read_change(self.folder, commits.base, commits.head, since=commits.trunk)
            except UsageError as error:  # Its message goes into a comment.
                raise UsageError(str(error).replace(str(self.folder), self.client.repository)) from None

    def _size_on_github(self, git: Git, commit: str, paths: set[str]) -> int:
        if not paths:
            return 0
        folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
        sizes = self.client.file_sizes(git.text("rev-parse", f"{commit}:{folder}"))
        return sum(size for name, size in sizes.items() if posixpath.join(folder, name) in paths)

    def _refuse_over_limit(self, size: int) -> None:
        if size > self.max_sources_bytes:
            raise UsageError(f"This PR's Python files come to more than {self.max_sources_bytes >> 20} MiB")

    @contextlib.contextmanager
    def _holding(self, commits: Commits) -> Iterator[Git]:
        """A repository with the commits and their folders, which can fetch their files."""
        url = self.client.about().clone_url
        with _in_use:
            git = Git(self.folder, self.client.git_env(_CONFIG), _GIT_SECONDS)
            # Starting afresh is cheap, and also clears the locks of a git that was killed.
            if disk_bytes(self.folder) > self.limit_bytes or any(self.folder.glob(".git/*.lock")):
                shutil.rmtree(self.folder)
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                git.run("init", "--quiet")
                git.run("config", "remote.origin.url", url)
                git.run(*_FETCH, "--depth=1", stdin=lines({commits.trunk, commits.base, commits.head}))
                yield git
            except OSError:
                shutil.rmtree(self.folder, ignore_errors=True)
                raise
