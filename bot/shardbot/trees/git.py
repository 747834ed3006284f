"""The one place that runs git, so that its environment, time limit and errors are the same everywhere."""

import io
import os
import subprocess
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardbot.errors import Outage, UsageError


class GitError(Outage):
    """The message has what git said."""


@dataclass(frozen=True)
class Git:
    folder: Path
    env: Mapping[str, str] = field(default_factory=dict)
    seconds: float | None = None

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", "-C", str(self.folder), "-c", "gc.autoDetach=false", *arguments]
        env = {**os.environ, **self.env, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        try:
            done = subprocess.run(command, input=stdin, env=env, capture_output=True, timeout=self.seconds, check=False)
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} took more than {self.seconds:g} s") from None
        if done.returncode:
            raise GitError(f"git {arguments[0]} failed: {' '.join(done.stderr.decode(errors='replace').split())}")
        return done.stdout

    def text(self, *arguments: str) -> str:
        return self.run(*arguments).decode(errors="replace").strip()

    def paths(self, *arguments: str) -> list[str]:
        """The entries of a command that was given `-z`."""
        return [os.fsdecode(path) for path in self.run(*arguments).split(b"\0") if path]

    def at_root(self) -> "Git":
        try:
            return replace(self, folder=self.folder / self.text("rev-parse", "--show-cdup"))
        except GitError:
            raise UsageError(f"{self.folder} is not a git repository") from None

    def commit(self, revision: str) -> str:
        try:
            return self.text("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            raise UsageError(f"{revision!r} is not a revision in {self.folder}") from None

    def changed(self, base: str, head: str | None) -> set[str]:
        """The paths that differ, with both names of a rename. A `head` of None is the working tree."""
        diff = ("diff", "--name-only", "--no-renames", "-z", base)
        if head:
            return set(self.paths(*diff, head, "--"))
        return {*self.paths(*diff, "--"), *self.paths("ls-files", "-z", "--others", "--exclude-standard")}

    def blobs(self, commit: str, *folders: str) -> dict[str, str]:
        """The ID of each plain file, by path. A symlink is left out, because it could point at the host."""
        entries = (entry.split("\t", 1) for entry in self.paths("ls-tree", "-r", "-z", commit, "--", *folders))
        return {path: about.split()[2] for about, path in entries if about.startswith("100")}

    def total_size(self, blobs: Collection[str]) -> int:
        """In bytes, without reading them."""
        return sum(map(int, self.run("cat-file", "--batch-check=%(objectsize)", stdin=lines(blobs)).split()))

    def read(self, blobs: Mapping[str, str]) -> dict[str, bytes]:
        stream = io.BytesIO(self.run("cat-file", "--batch", stdin=lines(blobs.values())))
        return {path: stream.read(int(stream.readline().split()[2]) + 1)[:-1] for path in blobs}


def lines(words: Collection[str]) -> bytes:
    return "".join(f"{word}\n" for word in words).encode()


def merge_base(repo: Path, base: str, head: str | None) -> str:
    """The commit at which `head`, or the working tree, left `base`."""
    git = Git(repo).at_root()
    commits = git.commit(base), git.commit(head or "HEAD")
    try:
        return git.text("merge-base", *commits)
    except GitError:
        shallow = git.text("rev-parse", "--is-shallow-repository") == "true"
        cause = "the clone is shallow: run `git fetch --unshallow`" if shallow else "their histories are unrelated"
        raise UsageError(f"{base} and {head or 'HEAD'} have no merge base, because {cause}") from None


def merge_file(ours: bytes, base: bytes, theirs: bytes) -> bytes | None:
    """`ours` with the edits from `base` to `theirs`. None if they conflict."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in {"ours": ours, "base": base, "theirs": theirs}.items():
            Path(scratch, name).write_bytes(content)
        try:
            return Git(Path(scratch)).run("merge-file", "--stdout", "ours", "base", "theirs")
        except GitError:
            return None
