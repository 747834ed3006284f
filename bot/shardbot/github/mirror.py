"""Fetches single commits with git: no history, and only the files that a review reads."""

import contextlib
import os
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import structlog

from shardbot.gate.commits import Commits
from shardbot.github.client import Client
from shardbot.github.records import Pull
from shardbot.runner.watchdog import disk_bytes
from shardbot.trees.changes import TESTS, WATCHED, Change, read_change, touches_dtensor

log = structlog.get_logger()

LIMIT_BYTES = 1 << 30
_GIT_SECONDS = 600
_in_use = threading.Lock()


@dataclass(frozen=True)
class Mirror:
    folder: Path
    client: Client
    limit_bytes: int = LIMIT_BYTES

    def pin(self, pull: Pull) -> tuple[Commits | None, bool]:
        """The commits that a PR stands for, if it has a merge base, and whether it touches DTensor."""
        compared = self.client.compare(pull.base.sha, pull.head.sha)
        if compared is None:
            return None, False
        default = self.client.about().default_branch
        trunk = None if pull.base.ref == default else self.client.compare(default, compared.merge_base)
        commits = Commits(base=compared.merge_base, head=pull.head.sha, trunk=(trunk or compared).merge_base)
        try:
            return commits, touches_dtensor(self._changed_paths(commits) if compared.paths is None else compared.paths)
        except OSError as error:  # Not knowing is never "no DTensor files".
            log.warning("cannot list the changed files", error=str(error))
            return commits, True

    def _changed_paths(self, commits: Commits) -> list[str]:
        with self._holding(commits) as env:
            listed = self._git(env, "diff", "--name-only", "--no-renames", "-z", commits.base, commits.head)
        return listed.split("\0")

    def read(self, commits: Commits) -> Change:
        with self._holding(commits) as env:
            # git would ask for each missing file by itself. A diff asks for all of its files at once.
            nothing = self._git(env, "hash-object", "-t", "tree", os.devnull).strip()
            self._git(env, "diff", "--shortstat", "--no-renames", nothing, commits.base, "--", *WATCHED)
            for old, new in ((commits.trunk, commits.base), (commits.base, commits.head)):
                self._git(env, "diff", "--shortstat", "--no-renames", old, new, "--", "torch/*.py", f"{TESTS}*.py")
            return read_change(self.folder, commits.base, commits.head, since=commits.trunk)

    @contextlib.contextmanager
    def _holding(self, commits: Commits) -> Iterator[Mapping[str, str]]:
        """The environment in which git can fetch more."""
        with _in_use:
            url, env = self.client.about().clone_url, self.client.git_env()
            # Starting afresh is cheap, and also clears the locks of a git that was killed.
            if disk_bytes(self.folder) > self.limit_bytes or any(self.folder.glob(".git/*.lock")):
                shutil.rmtree(self.folder)
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._git(env, "init", "--quiet")
                self._git(env, "config", "remote.origin.url", url)
                self._git(env, "config", "gc.auto", "0")
                wanted = {commits.trunk, commits.base, commits.head}
                self._git(env, "fetch", "--quiet", "--no-tags", "--depth=1", "--filter=blob:none", "origin", *wanted)
                yield env
            except OSError:
                shutil.rmtree(self.folder, ignore_errors=True)
                raise

    def _git(self, env: Mapping[str, str], *arguments: str) -> str:
        command = ["git", "-C", str(self.folder), *arguments]
        try:
            done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, timeout=_GIT_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise OSError(f"git {arguments[0]} took more than {_GIT_SECONDS} s") from error
        if done.returncode:
            raise OSError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return os.fsdecode(done.stdout)
