"""Answers to commands. They are a courtesy, so one that GitHub refuses does not hold up the check."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import structlog

from shardbot.gate.requests import Request
from shardbot.github.client import Client
from shardbot.github.connection import GitHubError, Unavailable

log = structlog.get_logger()


MARKER_START = "<!-- shardbot reply "


def reply_marker(request_id: str) -> str:
    return f"{MARKER_START}{request_id} -->"


def reply(client: Client, number: int | None, request: Request, text: str) -> None:
    """Answer a command, once however often this is called. The Re-run button is answered by the check alone."""
    if number and request.comment_id:
        with unless_refused():
            client.put_comment(number, reply_marker(request.id), text)


def react(client: Client, request: Request, content: Literal["eyes", "confused"]) -> None:
    if request.comment_id:
        with unless_refused():
            client.react(request.comment_id, content)


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    """A locked conversation takes no comments, and that must not hold up the check."""
    try:
        yield
    except Unavailable:
        raise
    except GitHubError as error:
        log.warning("GitHub refused", error=str(error))
