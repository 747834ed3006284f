"""Reads the files that matter out of a git repository, so that nothing later needs the repository."""

import io
import json
import os
import subprocess
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from shardbot.errors import UsageError

DTENSOR = "torch/distributed/tensor/"
TESTS = "test/distributed/tensor/"
OPINFO = ("torch/testing/_internal/common_methods_invocations.py", "torch/testing/_internal/opinfo/")
WATCHED = (DTENSOR, TESTS, "torch/testing/_internal/common_ops_unbacked.py", *OPINFO)
_COMPILED = ("aten/", "c10/", "torch/", "torchgen/", "tools/autograd/", "third_party/")

Files = Mapping[str, bytes]


def touches_dtensor(paths: Iterable[str]) -> bool:
    return any(path.startswith(WATCHED) for path in paths)


def _is_laid_over(path: str) -> bool:
    return path.endswith(".py") and path.startswith(("torch/", TESTS)) and ".." not in PurePosixPath(path).parts


@dataclass(frozen=True, kw_only=True)
class Change:
    """Two commits' watched Python files, and every other Python file of torch that differs between them."""

    base_commit: str
    head_commit: str | None
    """None for the working tree."""
    base: Files
    head: Files
    changed: tuple[str, ...]
    """Every path that differs, Python or not; a rename gives both names."""

    @property
    def uncovered(self) -> list[str]:
        """Changed files that only a rebuild would reflect."""
        inert = (".py", ".pyi", ".md", ".rst")
        return [
            path
            for path in self.changed
            if path.startswith(_COMPILED) and not (path.startswith("torch/") and path.endswith(inert))
        ]

    def pack(self) -> bytes:
        """The change as one blob, for a worker on another machine."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            about = {"format": 1, "base": self.base_commit, "head": self.head_commit, "changed": self.changed}
            archive.writestr("change.json", json.dumps(about | {"deleted": sorted(set(self.base) - set(self.head))}))
            for path, content in self.base.items():
                archive.writestr(f"base/{path}", content)
            for path, content in self.head.items():
                if content != self.base.get(path):
                    archive.writestr(f"head/{path}", content)
        return packed.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> "Change":
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            about = json.loads(archive.read("change.json"))
            base, edited = (
                {
                    path: archive.read(name)
                    for name in archive.namelist()
                    if name.startswith(side) and _is_laid_over(path := name.removeprefix(side))
                }
                for side in ("base/", "head/")
            )
        head = {path: content for path, content in base.items() if path not in about["deleted"]} | edited
        return cls(
            base_commit=about["base"], head_commit=about["head"], base=base, head=head, changed=tuple(about["changed"])
        )


@dataclass(frozen=True)
class _Repository:
    folder: Path
    env: Mapping[str, str]

    def git(self, *arguments: str, stdin: bytes = b"", otherwise: str | None = None) -> bytes:
        command = ["git", "-C", str(self.folder), *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, env={**os.environ, **self.env}, check=False)
        if done.returncode and otherwise:
            raise UsageError(otherwise)
        if done.returncode:
            raise OSError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def paths(self, *arguments: str) -> list[str]:
        return [os.fsdecode(path) for path in self.git(*arguments).split(b"\0") if path]

    def commit(self, revision: str) -> str:
        arguments = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        return self.git(*arguments, otherwise=f"{revision!r} is not a revision in {self.folder}").decode().strip()

    def changed(self, base: str, head: str | None) -> set[str]:
        diff = ("diff", "--name-only", "--no-renames", "-z", base)
        if head:
            return set(self.paths(*diff, head, "--"))
        return {*self.paths(*diff, "--"), *self.paths("ls-files", "-z", "--others", "--exclude-standard")}

    def files(self, commit: str | None, also: set[str]) -> dict[str, bytes]:
        def wanted(path: str) -> bool:
            return _is_laid_over(path) and (path.startswith(WATCHED) or path in also)

        if commit is None:
            listed = self.paths("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", "torch", TESTS)
            return {p: (self.folder / p).read_bytes() for p in listed if wanted(p) and (self.folder / p).is_file()}
        blobs = {}
        for entry in self.paths("ls-tree", "-r", "-z", commit, "--", "torch", TESTS):
            about, path = entry.split("\t", 1)
            if about.startswith("100") and wanted(path):  # Plain files only: a symlink could point at the host.
                blobs[path] = about.split()[2]
        stream = io.BytesIO(self.git("cat-file", "--batch", stdin="".join(f"{b}\n" for b in blobs.values()).encode()))
        return {path: stream.read(int(stream.readline().split()[2]) + 1)[:-1] for path in blobs}


def read_change(
    repo: Path, base: str, head: str | None, *, since: str | None = None, git_env: Mapping[str, str] | None = None
) -> Change:
    """The change from `base` to `head`, or to the working tree.

    Files changed between `since` and `base` are read too: the lower PRs of a stack, which the build lacks.
    """
    repository = _Repository(repo, git_env or {})
    up = repository.git("rev-parse", "--show-cdup", otherwise=f"{repo} is not a git repository").decode().strip()
    repository = _Repository(repo / up, repository.env)
    base_commit = repository.commit(base)
    head_commit = None if head is None else repository.commit(head)
    changed = repository.changed(base_commit, head_commit)
    also = changed | (repository.changed(repository.commit(since), base_commit) if since else set())
    base_files = repository.files(base_commit, also)
    if not any(path.startswith(DTENSOR) for path in base_files):
        raise UsageError(f"{repo} is not a PyTorch checkout: {base} has no {DTENSOR}")
    return Change(
        base_commit=base_commit,
        head_commit=head_commit,
        base=base_files,
        head=repository.files(head_commit, also),
        changed=tuple(sorted(changed)),
    )
