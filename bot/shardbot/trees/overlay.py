"""A tree is a built torch with one commit's Python laid over it, in a scratch folder of symlinks."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import shardbot_validator
from shardbot.digests import digest
from shardbot.errors import UsageError
from shardbot.trees.changes import UNBACKED_LISTS, Change, Files
from shardbot.trees.git import merge_file
from shardbot_validator.protocol.checked_code import CHECKED_CODE

EDITED_IN_PLACE = (*CHECKED_CODE, UNBACKED_LISTS)
"""No sample depends on these."""
VALIDATOR = Path(shardbot_validator.__file__).parent
_WITHOUT_PYTHON = ("include", "__pycache__")
_LOCATE = """
import importlib.util, json, os, sys
spec = importlib.util.find_spec("torch")
torch = spec and spec.origin and [os.path.dirname(spec.origin), *spec.submodule_search_locations]
print(json.dumps([torch, sys.executable, [sys.prefix, sys.base_prefix, *filter(None, sys.path)]]))
"""


@dataclass(frozen=True)
class Build:
    python: str
    torch_folders: tuple[Path, ...]
    """That of the Python sources comes first. An editable install keeps what it compiled in another."""
    folders: tuple[Path, ...]
    """All that the interpreter imports from."""

    @classmethod
    def of(cls, python: str) -> "Build":
        try:
            done = subprocess.run([python, "-P", "-c", _LOCATE], capture_output=True, check=True, timeout=60)
            torch, executable, folders = json.loads(done.stdout)
        except (OSError, subprocess.SubprocessError, ValueError) as error:
            raise UsageError(f"{python} is not a working Python 3.11 or later") from error
        if not torch:
            raise UsageError(f"{python} has no torch installed")
        return cls(
            executable, tuple(map(Path, dict.fromkeys(torch))), tuple(Path(f) for f in folders if Path(f).exists())
        )

    @property
    def torch(self) -> Path:
        return self.torch_folders[0]

    @cached_property
    def _sources(self) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for root in reversed(self.torch_folders):
            for folder, inner, names in os.walk(root):
                inner[:] = [name for name in inner if name not in _WITHOUT_PYTHON]
                place = f"torch{folder.removeprefix(str(root))}"
                found |= {f"{place}/{name}": Path(folder, name) for name in names if name.endswith(".py")}
        return found

    @cached_property
    def key(self) -> str:
        """Changes when the build does, except in the checked code, which a maintainer edits in a source build."""
        libraries = sorted(file for folder in self.torch_folders for file in folder.glob("lib/libtorch*"))
        stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in libraries]
        others = (file for path, file in self._sources.items() if not path.startswith(EDITED_IN_PLACE))
        return digest(stats, sorted(zlib.crc32(file.read_bytes()) for file in others))

    @cached_property
    def checked_code(self) -> dict[str, bytes]:
        return {
            path: file.read_bytes() for path, file in sorted(self._sources.items()) if path.startswith(CHECKED_CODE)
        }

    @property
    def has_bytecode(self) -> bool:
        return any(self.torch.glob("_dynamo/__pycache__/*.pyc"))

    @property
    def version(self) -> str:
        """Read without importing torch."""
        found = re.search(rb"__version__ = ['\"](.+)['\"]", self.read("torch/version.py") or b"")
        return found[1].decode() if found else ""

    def read(self, path: str) -> bytes | None:
        files = (folder.parent / path for folder in self.torch_folders if path.startswith(f"{folder.name}/"))
        return next((file.read_bytes() for file in files if file.is_file()), None)


@dataclass(frozen=True)
class Tree:
    build: Build
    root: Path
    """Shaped like the repository, with `torch/` and `test/`, and first on the import path."""
    files: Mapping[str, bytes | None]
    """Where the tree differs from the build; None is a deleted file."""

    def key(self, *prefixes: str, without: tuple[str, ...] = ()) -> str:
        """Identifies the build and the tree's files under `prefixes`."""
        files = {**self.build.checked_code, **self.files}
        chosen = {p: c for p, c in files.items() if p.startswith(prefixes) and not p.startswith(without)}
        return digest(
            self.build.key, {p: None if c is None else hashlib.sha256(c).hexdigest() for p, c in chosen.items()}
        )

    def read(self, path: str) -> bytes | None:
        return self.files[path] if path in self.files else self.build.read(path)


@contextlib.contextmanager
def lay_out(build: Build, files: Files, *, deleted: Iterable[str] = ()) -> Iterator[Tree]:
    """The build under `files`. The build is only ever linked to, never written."""
    wanted: dict[str, bytes | None] = {**dict.fromkeys(deleted), **files}
    differing = {path: content for path, content in wanted.items() if content != build.read(path)}
    with tempfile.TemporaryDirectory(prefix="shardbot-tree-") as scratch:
        root = Path(scratch)
        root.chmod(0o755)
        (root / VALIDATOR.name).symlink_to(VALIDATOR)
        (root / build.torch.name).symlink_to(build.torch)
        for path, content in differing.items():
            target = _make_room(root, path)
            if content is not None:
                target.write_bytes(content)
        yield Tree(build, root, differing)


def _make_room(root: Path, path: str) -> Path:
    """Turn each linked folder above `path` into a real folder of links, and clear `path` itself."""
    folder = root
    for name in Path(path).parent.parts:
        folder /= name
        linked = folder.readlink() if folder.is_symlink() else None
        if not folder.is_dir() or linked:
            folder.unlink(missing_ok=True)
            folder.mkdir()
        for entry in linked.iterdir() if linked and linked.is_dir() else ():
            (folder / entry.name).symlink_to(entry)
    target = root / path
    if target.is_dir() and not target.is_symlink():
        shutil.rmtree(target)
    target.unlink(missing_ok=True)
    return target


def move_onto_build(change: Change, build: Build) -> Change | None:
    """The same edits made to the build's own files, for a base that does not fit it. None if they conflict."""
    base = {path: content for path, content in change.base.items() if not path.startswith("torch/")}
    head = {path: content for path, content in change.head.items() if not path.startswith("torch/")}
    for path in {*change.base, *change.head} - {*base, *head}:
        old, new, built = change.base.get(path), change.head.get(path), build.read(path)
        if old == new:
            continue
        if built is not None:
            base[path] = built
        if new is not None:
            merged = new if old == built else merge_file(built or b"", old or b"", new)
            if merged is None:
                return None
            head[path] = merged
    return replace(change, base=base, head=head)
