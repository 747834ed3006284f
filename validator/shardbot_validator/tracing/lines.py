"""Which line of the user's a rank is running."""

import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import FrameType

from shardbot_validator.internals import running
from shardbot_validator.internals.library import is_in_torch
from shardbot_validator.protocol.report.findings import SourceLine

OURS = str(Path(__file__).parents[1])
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def frames() -> Iterator[FrameType]:
    """From the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_the_users(file: str) -> bool:
    return not (is_in_torch(file) or file.startswith((OURS, "<", *_INSTALLED)))


def users_line(in_backward: SourceLine | None = None) -> SourceLine | None:
    """The innermost that is not in an installed package. `in_backward` stands for the line that started a backward."""
    installed = None
    for frame in frames():
        file = frame.f_code.co_filename
        if in_backward and frame.f_code.co_name == running.BACKWARD_STARTS_IN:
            return in_backward
        if is_the_users(file):
            return SourceLine(file, frame.f_lineno)
        if not (installed or is_in_torch(file) or file.startswith((OURS, "<"))):
            installed = SourceLine(file, frame.f_lineno)
    return installed


def relative(source: SourceLine | None, start: Path) -> SourceLine | None:
    if source is None or not (file := start / source.path).is_relative_to(start):
        return source
    return replace(source, path=str(file.relative_to(start)))


def at(source: SourceLine | None) -> str:
    """For the middle of a sentence."""
    return f" at {Path(source.path).name}:{source.line}" if source else ""
