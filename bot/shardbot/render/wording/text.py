"""Untrusted text stays text: in Markdown it cannot mention, link, open HTML or close a fence."""

import re

_BREAK = "\N{ZERO WIDTH SPACE}"
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# GitHub finds mentions, references, addresses and emoji after it has removed escapes, so these are split instead.
_LINKIFIED = re.compile(r"@|#(?=\w)|:(?=/|[\w+-]+:)|www(?=\.)|gh-(?=\d)", re.IGNORECASE)
# Other programs read a comment's source, code included: merge bots look for their name, and we for our marker.
_READ_BY_BOTS = re.compile(r"@(?=pytorch)|<(?=!--)", re.IGNORECASE)


def printable(text: str) -> str:
    """`text` with control codes, bidirectional overrides and lone surrogates spelled out. Newlines and tabs stay."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str, limit: int = 300) -> str:
    """Printable, on one line, and at most `limit` characters. For a terminal, put it in a `rich.text.Text`."""
    line = printable(" ".join(text.split())[: limit + 1])
    return line if len(line) <= limit else f"{line[: limit - 1]}…"


def inline(text: str, limit: int = 300) -> str:
    """Markdown that shows `text` as it is, in a paragraph, a list item or a table cell."""
    escaped = _MARKUP.sub(r"\\\g<0>", one_line(text, limit))
    return _LINKIFIED.sub(rf"\g<0>{_BREAK}", _LIST_NUMBER.sub(r"\1\\\2", escaped)).translate(_ENTITIES)


def code(text: str, limit: int = 300) -> str:
    """A code span. In a table, where a bar ends the cell even inside code, use `code_cell`."""
    line = _hide_from_bots(one_line(text, limit)) or " "
    ticks = "`" * (_longest_backtick_run(line) + 1)
    return f"{ticks} {line} {ticks}" if "`" in line else f"{ticks}{line}{ticks}"


def code_cell(text: str, limit: int = 300) -> str:
    return code(text.replace("|", "\N{BROKEN BAR}"), limit)


def fenced(text: str, language: str = "") -> str:
    """A code block, to be placed at the start of a line. It is never shortened: half a script or patch is no use."""
    body = _hide_from_bots(printable(text)).removesuffix("\n")
    fence = "`" * max(3, _longest_backtick_run(body) + 1)
    return f"{fence}{language}\n{body}\n{fence}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _hide_from_bots(text: str) -> str:
    return _READ_BY_BOTS.sub(rf"\g<0>{_BREAK}", text)


def _longest_backtick_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
