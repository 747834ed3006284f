"""The terminal report's xfail section."""

from rich import box
from rich.console import RenderableType
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from shardbot.render.wording.text import one_line, printable
from shardbot.render.wording.xfails import MOST_ITEMS, XfailWording
from shardbot_validator.protocol.report import Report


def xfail_renderables(report: Report) -> list[RenderableType]:
    wording = XfailWording(report, MOST_ITEMS, text=one_line, code=one_line, strong=str)
    shown: list[RenderableType] = []
    for title, columns, rows, notes in wording.tables():
        table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", title_style="bold")
        for column in columns:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*(Text("\n".join(cell)) for cell in row))
        shown += [table, *map(Text, notes)]
    if report.xfail_patch:
        text = printable(report.xfail_patch.replace("\r\n", "\n")).rstrip("\n")
        patch = Syntax(text, "diff", theme="ansi_dark", word_wrap=True)
        is_applied = report.xfail_details.patch_is_applied
        how = (
            "This patch has been applied to the working tree:"
            if is_applied
            else "`shardbot diff --fix` applies this patch:"
        )
        shown += [Text(how), patch]
    return shown + [Text(line, style="yellow") for line in wording.caveats()]
