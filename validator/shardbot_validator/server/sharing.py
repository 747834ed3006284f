"""A server that imports torch for several trees, and forks a server for each."""

import contextlib
import importlib
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

from shardbot_validator.protocol.checked_code import DTENSOR
from shardbot_validator.server import finder, forking, marks

_SLOW_TO_IMPORT = ("torch.fx.experimental.symbolic_shapes", "numpy.random", "triton")
"""DTensor or its fake tensors load these, and they load nothing of DTensor."""
_LOADED_BY_DTENSOR = ("*.py", "_ops/_*.py", "parallel/*.py", "experimental/**/*.py")


def import_torch(root: str, marked: Sequence[str]) -> list[str]:
    finder.serve_through_the_alias(root)
    marks.install(marked)
    importlib.import_module("torch")
    for module in _SLOW_TO_IMPORT:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    for file in (file for pattern in _LOADED_BY_DTENSOR if marked for file in (finder.ALIAS / DTENSOR).glob(pattern)):
        with contextlib.suppress(SyntaxError):  # A tree that imports it will say so.
            marks.compiled_with_marks(str(file), file.read_bytes())
    files = (Path(vars(module).get("__file__") or "") for module in list(sys.modules.values()))
    return sorted(str(file.relative_to(finder.ALIAS)) for file in files if file.is_relative_to(finder.ALIAS))


def fork_server(root: str, streams: list[str]) -> int:
    opened = [os.open(path, os.O_WRONLY if at else os.O_RDONLY) for at, path in enumerate(streams)]
    if (pid := os.fork()) == 0:
        try:
            forking.die_with_parent()
            for at, stream in enumerate(opened):
                os.dup2(stream, at)
                os.close(stream)
            tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp()
            finder.serve_through_the_alias(root)
            forking.serve()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    for stream in opened:
        os.close(stream)
    return pid


def end_server(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
