"""The comment's xfail section."""

from shardbot.render.wording.text import code, code_cell, fenced, inline
from shardbot.render.wording.xfails import MOST_ITEMS, XfailWording
from shardbot_validator.protocol.report import Report


def xfail_markdown(report: Report, limit: int) -> str:
    """The comment's xfail section in at most `limit` characters. Rows go first, and the patch is never cut."""
    for with_patch in (True, False):
        for most in (MOST_ITEMS, 30, 10, 3, 0):
            if len(section := _markdown(report, most, with_patch)) <= limit:
                return section
    return "See the full report for xfail entries."[:limit]


def _markdown(report: Report, most: int, with_patch: bool) -> str:
    wording = XfailWording(report, most, text=inline, code=code_cell, strong="**{}**".format)
    blocks = []
    for title, columns, rows, notes in wording.tables():
        cells = [columns, [":--"] * len(columns), *(["<br>".join(cell) for cell in row] for row in rows)]
        table = "".join(f"\n| {' | '.join(line)} |" for line in cells) if rows else ""
        blocks += [f"#### {title}{table}", *notes]
    if report.xfail_details.patch_is_applied:
        blocks.append("These edits have been made in the working tree.")
    elif report.xfail_patch and with_patch:
        blocks.append(_patch_to_copy(report.xfail_patch))
    elif report.xfail_patch:
        blocks.append(f"The patch is too long to show here; {code('shardbot diff --fix')} applies it.")
    return "\n\n".join(blocks + wording.caveats())


def _patch_to_copy(patch: str) -> str:
    """A browser copies every line ending as LF, so git must be told to overlook those of a CRLF file."""
    shown = patch.replace("\r\n", "\n")
    block = fenced(shown, "diff")
    if shown not in block:
        return f"This patch has characters that cannot be copied; {code('shardbot diff --fix')} applies it.\n{block}"
    command = f"git apply {'' if shown == patch else '--ignore-whitespace '}xfails.patch"
    return f"Save as {code('xfails.patch')}, then run {code(command)}:\n{block}"
