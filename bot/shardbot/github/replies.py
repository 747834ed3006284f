"""Answers to commands. They are a courtesy, so one that GitHub refuses does not hold up the check."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import structlog

from shardbot.gate.commands import Help, Mistake, Request, Validate
from shardbot.gate.decision import Memory, PullState, answers
from shardbot.gate.policy import Policy
from shardbot.gate.requests import Reply, follow
from shardbot.gate.waivers import Waiver
from shardbot.github.client import Client
from shardbot.github.connection import GitHubError, Unavailable
from shardbot.github.records import Pull
from shardbot.render.github.comment import render_reply
from shardbot.render.github.display import comment_context

log = structlog.get_logger()


MARKER_START = "<!-- shardbot reply "


def reply_marker(request_id: str) -> str:
    return f"{MARKER_START}{request_id} -->"


def follow_request(
    client: Client, request: Request, state: PullState, policy: Policy, pull: Pull | None
) -> tuple[Validate | Reply, PullState]:
    """The review to start or the reply to give, and the state afterwards."""
    can_write = not isinstance(request.command, Help | Mistake) and client.can_write(request.user)
    is_author = pull is not None and request.user == pull.author
    answer, memory = follow(request, state, policy, can_write=can_write, is_author=is_author)
    return answer, replace(state, memory=memory)


def acknowledge(client: Client, request: Request, answer: Validate | Reply) -> None:
    if request.comment_id and not isinstance(answer, Help | Waiver):
        with unless_refused():
            client.react(request.comment_id, "eyes" if isinstance(answer, Validate) else "confused")


def answer_ended_reviews(
    client: Client, number: int | None, state: PullState, policy: Policy, *, finish: Callable[[str], str] = str
) -> Memory:
    """Reply to each command whose review has ended. Returns the memory without them."""
    ended = answers(state)
    for request, result in ended.items():
        if result.report:
            context = comment_context(policy, state.memory.waivers, result.url)
            reply(client, number, request, finish(render_reply(result.report, context)))
    return replace(state.memory, awaited=tuple(request for request in state.memory.awaited if request not in ended))


def reply(client: Client, number: int | None, request: Request, text: str) -> None:
    """Answer a command, once however often this is called. The Re-run button is answered by the check alone."""
    if number and request.comment_id:
        with unless_refused():
            client.put_comment(number, reply_marker(request.id), text)


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    """A locked conversation takes no comments, and that must not hold up the check."""
    try:
        yield
    except Unavailable:
        raise
    except GitHubError as error:
        log.warning("GitHub refused", error=str(error))
