"""The PR comment, in GitHub's Markdown."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import jinja2

from shardbot.render import summary, text
from shardbot.render.context import NO_CONTEXT, CommentContext
from shardbot.render.headline import icon, sentence
from shardbot.render.xfails import xfail_markdown
from shardbot_validator.report import Report
from shardbot_validator.report.rules import OpResult

MARKER = "<!-- shardbot -->"
MAX_CHARACTERS = 60_000  # GitHub refuses more than 65,536.
_XFAIL_CHARACTERS = 20_000


@dataclass(frozen=True)
class _Room:
    """How many items each list may show. What is folded away gives way first."""

    open: int
    folded: int
    repro_characters: int = 8000


_ROOMS = (_Room(40, 200), _Room(40, 60), _Room(30, 20), _Room(15, 8), _Room(8, 3), _Room(3, 1), _Room(1, 0, 0))


def headline(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    """The verdict as plain text, for a check run's title."""
    return sentence(report, context, quote=str)


def render_comment(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    """The report comment. It starts with `MARKER`."""
    return f"{MARKER}\n{_render(report, context, gating=True)}"


def render_reply(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    """The answer to a command that named ops: it shows every op, and says nothing of the PR as a whole."""
    return _render(report, context, gating=False)


def _render(report: Report, context: CommentContext, *, gating: bool) -> str:
    standing = context.after_waivers(report)
    changed, unchanged = _split_ops(report, show_all=not gating or report.run.command == "validate")
    values = {
        "report": standing,
        "context": context,
        "gating": gating,
        "icon": icon(standing, context),
        "sentence": sentence(report, context, quote=text.code),
        "sections": summary.causes_by_section(standing.findings),
        "failing": summary.failing_ops(standing),
        "changed": changed,
        "unchanged": unchanged,
        "unchecked": list(summary.unchecked_by_reason(report).items()),
        "reasons": _reasons_chosen(report),
        "xfails": xfail_markdown(report, _XFAIL_CHARACTERS),
    }
    for room in _ROOMS:
        comment = _template().render(values, room=room).strip() + "\n"
        if len(comment) < MAX_CHARACTERS - len(MARKER):
            break
    return comment


def _split_ops(report: Report, *, show_all: bool) -> tuple[list[OpResult], list[OpResult]]:
    """The checked ops that get a row in the open, failing ones first, and those that are folded away."""
    failing, changed = summary.failing_ops(report), summary.changed_ops(report)
    checked = [op for op in report.ops if op.not_checked is None]
    checked.sort(key=lambda op: (op.op not in failing, op.op not in changed, op.op))
    if show_all:
        return checked, []
    return [op for op in checked if op.op in changed], [op for op in checked if op.op not in changed]


def _reasons_chosen(report: Report) -> list[tuple[str, list[str]]]:
    ops: dict[str, list[str]] = {}
    for op in report.ops:
        if op.why:
            ops.setdefault(op.why, []).append(op.op)
    return list(ops.items())


def _code_list(items: list[str], limit: int) -> str:
    shown = ", ".join(text.code(item, 120) for item in items[: max(limit, 1)])
    return f"{shown} and {len(items) - max(limit, 1):,} more" if len(items) > max(limit, 1) else shown


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardbot.render"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters: dict[str, Any] = {
        "inline": text.inline,
        "code": text.code,
        "code_cell": text.code_cell,
        "fenced": text.fenced,
        "code_list": _code_list,
        "stop": lambda phrase: re.sub(r"(?<![.!?…])$", ".", phrase),
    }
    environment.filters.update(summary.FILTERS | filters)
    return environment.get_template("comment.md.jinja", globals={"titles": summary.TITLES})
