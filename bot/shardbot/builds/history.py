"""A repository's commits without their trees or files: enough to tell how far apart two of them are."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path

from shardbot.trees.git import Git, GitError

# A nightly's commit is on a branch of its own, and names the commit of main whose tree it has.
_NIGHTLY_SUBJECT = re.compile(r"nightly.*\b([0-9a-f]{40,64})\b", re.IGNORECASE)
_NO_SUCH_COMMIT = re.compile("not our ref|couldn't find remote ref|unadvertised object")
_TIMEOUT_SECONDS = 1800


class UnknownCommit(OSError):
    pass


@dataclass(frozen=True)
class History:
    folder: Path
    clone_url: str
    git_env: Mapping[str, str]

    def fetch(self, commit: str) -> None:
        """Asks the server only for what is not here yet."""
        if not (self.folder / "HEAD").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            self._git("init", "--quiet", "--bare")
        self._git("config", "remote.origin.url", self.clone_url)
        wanted = f"+{commit}:refs/latest/{commit[0]}"
        try:
            self._git("fetch", "--quiet", "--no-tags", "--filter=tree:0", "origin", wanted)
        except GitError as error:
            if _NO_SUCH_COMMIT.search(str(error)):
                raise UnknownCommit(str(error)) from None
            raise

    def day(self, commit: str) -> date:
        return datetime.fromtimestamp(int(self._git("log", "-1", "--format=%ct", commit)), UTC).date()

    def distance(self, git_version: str, merge_base: str) -> tuple[int, int] | None:
        """How many commits a build is behind and ahead of `merge_base`. None if it is of another repository."""
        try:
            self.fetch(git_version)
            if named := _NIGHTLY_SUBJECT.search(self._git("log", "-1", "--format=%s", git_version)):
                self.fetch(git_version := named[1])
        except UnknownCommit:
            return None
        behind, ahead = self._git("rev-list", "--left-right", "--count", f"{merge_base}...{git_version}").split()
        return int(behind), int(ahead)

    def _git(self, *arguments: str) -> str:
        return Git(self.folder, {**self.git_env, "GIT_DIR": "."}, _TIMEOUT_SECONDS).text(*arguments)
