"""The report as one self-contained HTML page."""

import html

from shardbot.render.comment import render_comment
from shardbot_validator.report import Report


def render_page(report: Report) -> str:
    return (
        f'<!doctype html><meta charset="utf-8"><title>shardbot</title><pre>{html.escape(render_comment(report))}</pre>'
    )
