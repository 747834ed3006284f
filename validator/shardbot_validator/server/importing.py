"""Imports a tree. It is a task apart from loading the harness, because only this one can fail by the PR's fault."""

import ctypes
import importlib

from shardbot_validator.server import marks

executed_on_import: list[str] = []


def import_tree(with_marks: bool) -> None:
    if with_marks:
        marks.install()
    for module in ("", ".parallel", ".experimental"):
        importlib.import_module(marks.PACKAGE + module)
    executed_on_import.extend(marks.lines_of(marks.take()))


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
