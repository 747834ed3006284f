"""Imports a tree. It is a task apart from loading the harness, because only this one can fail by the PR's fault."""

import ctypes
import hashlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from shardbot_validator.server import marks

executed_on_import: list[str] = []


def import_tree(marked: Sequence[str]) -> None:
    marks.install(marked)
    for module in ("", ".parallel", ".experimental"):
        importlib.import_module(marks.PACKAGE + module)
    executed_on_import.extend(marks.lines_of(marks.take()))


def digest_loaded(paths: list[str]) -> dict[str, str]:
    names = {path: path.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for path in paths}
    files = {path: getattr(sys.modules.get(name), "__file__", None) for path, name in names.items()}
    return {
        path: hashlib.sha256(Path(file).read_bytes()).hexdigest()
        for path, file in files.items()
        if file and Path(file).name == Path(path).name  # A module may have become a package.
    }


def may_have_a_gpu() -> bool:
    """Asks nothing of CUDA, which is hidden from this server."""
    import torch

    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return torch.version.cuda is not None


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name(0) if torch.cuda.is_available() else None
