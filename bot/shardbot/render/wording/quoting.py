"""Lets one sentence be written for Markdown and for plain text, with the report's strings made safe for each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from shardbot.render.wording import text
from shardbot.render.wording.summary import short_name


def and_list(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


@dataclass(frozen=True)
class Quoting:
    code: Callable[[str, int], str]
    prose: Callable[[str, int], str]
    """Each takes a string of the report and the most characters to keep."""

    def some(self, items: Sequence[str], most: int, noun: str = "") -> str:
        """`a, b and 3 more`, in code."""
        most, shown = max(most, 1), [self.code(item, 120) for item in items[: max(most, 1)]]
        rest = len(items) - most
        return and_list(
            [*shown, text.plural(rest, f"more {noun}") if noun else f"{rest:,} more"] if rest > 0 else shown
        )

    def ops(self, ops: Iterable[str], most: int = 2) -> str:
        """The shortest names first: they are the ones that people call."""
        names = sorted({text.one_line(short_name(op), 60) for op in ops}, key=lambda name: (len(name), name))
        return self.some(names, most, "op")


MARKDOWN = Quoting(text.code, text.inline)
PLAIN = Quoting(text.one_line, text.one_line)
