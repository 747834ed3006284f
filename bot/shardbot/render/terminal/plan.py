"""What a diff would run, and why: `diff --list`."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shardbot.render.wording.text import one_line, plural


def print_plan(plan: Sequence[tuple[str, int, str]], console: Console) -> None:
    """Each entry is a subject, the most cases of it that would run, and the reason."""
    running = sorted((entry for entry in plan if entry[1]), key=lambda entry: -entry[1])
    table = Table(Column("Subject", overflow="fold"), Column("Cases", justify="right"), "Why", box=None)
    for subject, cases, why in running:
        table.add_row(Text(one_line(subject)), str(cases), Text(one_line(why)))
    if running:
        console.print(table)
    left = (
        f" The budget leaves out {plural(len(plan) - len(running), 'more subject')}."
        if len(plan) > len(running)
        else ""
    )
    total = f"Up to {plural(sum(cases for _, cases, _ in running), 'case')} of {plural(len(running), 'subject')}."
    console.print(Text(total + left if plan else "No subject is affected."))
