"""Reads the files that matter out of a git repository, so that nothing later needs the repository."""

import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from shardbot.errors import UsageError
from shardbot.trees.git import Git
from shardbot_validator.protocol.checked_code import CHECKED_CODE, DTENSOR

TESTS = "test/distributed/tensor/"
OPINFO = ("torch/testing/_internal/common_methods_invocations.py", "torch/testing/_internal/opinfo/")
UNBACKED_LISTS = "torch/testing/_internal/common_ops_unbacked.py"
XFAIL_FILES = (TESTS, UNBACKED_LISTS, *OPINFO)
WATCHED = (*CHECKED_CODE, *XFAIL_FILES)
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
    base_is_merged: bool = True
    """False if the base holds the lower PRs of a stack, whose code nobody has accepted yet."""

    @property
    def uncovered(self) -> list[str]:
        """Changed files that only a rebuild would reflect."""
        inert = (".py", ".pyi", ".md", ".rst")
        return [
            path
            for path in self.changed
            if path.startswith(_COMPILED) and not (path.startswith("torch/") and path.endswith(inert))
        ]

    @property
    def outside_the_checked_code(self) -> list[str]:
        """Changed Python files of torch, which the trees hold and no case is chosen for."""
        return [path for path in self.changed if _is_laid_over(path) and not path.startswith(WATCHED)]

    def pack(self) -> bytes:
        """The change as one blob, for a worker on another machine."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            about = {"format": 1, "base": self.base_commit, "head": self.head_commit, "changed": self.changed}
            about |= {"deleted": sorted(set(self.base) - set(self.head)), "base_is_merged": self.base_is_merged}
            archive.writestr("change.json", json.dumps(about))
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
            base_commit=about["base"],
            head_commit=about["head"],
            base=base,
            head=head,
            changed=tuple(about["changed"]),
            base_is_merged=about.get("base_is_merged", False),
        )


def read_change(repo: Path, base: str, head: str | None, *, since: str | None = None) -> Change:
    """The change from `base` to `head`, or to the working tree.

    Files changed between `since` and `base` are read too: the lower PRs of a stack, which the build lacks.
    """
    git = Git(repo).at_root()
    base_commit = git.commit(base)
    head_commit = None if head is None else git.commit(head)
    trunk = git.commit(since) if since else base_commit
    changed = git.changed(base_commit, head_commit)
    also = changed | git.changed(trunk, base_commit)
    base_files = git.read(blobs_to_read(git, base_commit, also))
    if not any(path.startswith(DTENSOR) for path in base_files):
        raise UsageError(f"{repo} is not a PyTorch checkout: {base} has no {DTENSOR}")
    return Change(
        base_commit=base_commit,
        head_commit=head_commit,
        base=base_files,
        head=git.read(blobs_to_read(git, head_commit, also)) if head_commit else _working_files(git, also),
        changed=tuple(sorted(changed)),
        base_is_merged=trunk == base_commit,
    )


def _is_read(path: str, changed: set[str]) -> bool:
    return _is_laid_over(path) and (path.startswith(WATCHED) or path in changed)


def blobs_to_read(git: Git, commit: str, changed: set[str]) -> dict[str, str]:
    """The IDs, by path, of the files that a `Change` holds of one commit."""
    return {path: blob for path, blob in git.blobs(commit, "torch", TESTS).items() if _is_read(path, changed)}


def _working_files(git: Git, changed: set[str]) -> dict[str, bytes]:
    listed = git.paths("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", "torch", TESTS)
    return {p: (git.folder / p).read_bytes() for p in listed if _is_read(p, changed) and (git.folder / p).is_file()}
