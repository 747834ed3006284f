"""Commands in comments, read as people type them."""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from markdown_it import MarkdownIt

MAX_COMMANDS = 5
MAX_CHARACTERS = 1000
MAX_OPS = 20
_FLOATS = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_DTYPES = (*_FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64")
_NUMBERS = {"--world-size": range(2, 9), "--max-samples": range(1, 1001)}
_OP = re.compile(r"[\w.:*?\[\]]{1,100}", re.ASCII)
_QUOTING_TAG = re.compile(r"<(/?)(?:blockquote|pre|code|script|style|textarea)\b", re.IGNORECASE)
_LAYOUT_TAG = re.compile(r"</?(?:b|strong|i|em|p|br|div|img|details|summary)(?:\s[^>]*)?/?>", re.IGNORECASE)
_HTML_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
_STRESSED_START = re.compile(r"^\s*([*_]{1,3})(@.*)\1")
_BOLD = re.compile(r"(?<!\w)\*\*(\S.*?)(?<!\s)\*\*(?!\w)")
_CALL = re.compile(r"(?<=\w)\([^()]*\)")
_ALIASES = {"F.": "nn.functional.", "torch.Tensor.": "", "Tensor.": "", "DTensor.": ""}
_FILLERS = ("and", "&", "please", "--op")
_MARKDOWN = MarkdownIt("commonmark").disable("emphasis")  # `*sum*` is a glob and `__and__` is an op.


@dataclass(frozen=True, kw_only=True)
class Validate:
    ops: tuple[str, ...] = ()
    dtype: str | None = None
    world_size: int | None = None
    max_samples: int | None = None

    @property
    def is_full(self) -> bool:
        """Only a full review may replace the verdict: a narrower one could miss what blocks."""
        return self == Validate()

    def __str__(self) -> str:
        flags = {"--dtype": self.dtype, "--world-size": self.world_size, "--max-samples": self.max_samples}
        return " ".join(["validate", *self.ops, *(f"{flag} {value}" for flag, value in flags.items() if value)])


@dataclass(frozen=True)
class Waive:
    finding: str
    reason: str


@dataclass(frozen=True)
class Help:
    pass


@dataclass(frozen=True)
class Mistake:
    """Something addressed to the bot that it cannot follow. `word` is the commenter's text; the rest is ours."""

    problem: str
    word: str | None = None
    suggestion: str | None = None


Command = Validate | Waive | Help | Mistake


@dataclass(frozen=True, kw_only=True)
class Request:
    """One command, from a comment or from the Re-run button."""

    id: str
    user: str
    line: str
    comment_id: int | None = None
    written_at: float | None = None
    """By GitHub's clock."""
    surplus: bool = False
    """Whether it is the first of those beyond a comment's limit."""

    @property
    def command(self) -> Command:
        if self.surplus:
            return Mistake(f"A comment takes {MAX_COMMANDS} commands, so nothing was done from here on:", self.line)
        return parse_command(self.line)


def find_commands(comment: str, *, name: str) -> list[str]:
    """What follows `@name` on each line that starts with it, outside quotes and code."""
    if f"@{name}".lower() not in comment.lower():
        return []
    addressed = re.compile(rf"\s*@{re.escape(name)}(?:\[bot\])?[:,]?(?:\s+(.*))?", re.IGNORECASE)
    found = filter(None, (addressed.fullmatch(_unstressed(line)) for line in _spoken_lines(comment)))
    return list(dict.fromkeys(" ".join((match[1] or "").split())[:MAX_CHARACTERS] for match in found))


def _unstressed(line: str) -> str:
    if "@" not in line:
        return ""
    return _STRESSED_START.sub(r"\2", _BOLD.sub(r"\1", line.strip()[: 2 * MAX_CHARACTERS]))


def _spoken_lines(comment: str) -> Iterator[str]:
    quoted, address = 0, ""
    for block in _MARKDOWN.parse(comment.lstrip("\ufeff")):
        if block.type.startswith("blockquote"):
            quoted += block.nesting
        line = "" if quoted <= 0 else ">"
        if block.type == "html_block":  # It runs to the next blank line, so it takes in what follows a pasted image.
            [block] = _MARKDOWN.parseInline(_HTML_COMMENT.sub("", block.content))
        for token in block.children or [block]:
            if token.type == "html_inline":
                quoted += sum(-1 if closing else 1 for closing in _QUOTING_TAG.findall(token.content))
                quoted = max(quoted, 0)
                line += "" if _LAYOUT_TAG.fullmatch(token.content) else token.content
            elif token.type in ("softbreak", "hardbreak"):
                yield line
                line = "" if quoted <= 0 else ">"
            elif token.type == "link_open":
                address = "" if token.markup == "autolink" else f" ({token.attrs['href']})"
                line += "" if line.strip() else "["  # A line that starts in a link is no command.
            elif token.type == "link_close":
                line += address
            elif token.type != "image":
                line += token.content if token.type == "text" else f"`{token.content}`"
        yield line


def parse_command(line: str) -> Command:
    """One result of `find_commands`."""
    verb, _, rest = line.partition(" ")
    match verb.strip("`.!?:").lower():
        case "validate":
            return _parse_validate(rest)
        case "waive":
            finding, _, reason = rest.partition(" ")
            if not (reason := reason.strip(" -–—:")):
                return Mistake("A waiver needs a finding's ID and a reason")
            return Waive(finding.strip("`,:.").lower(), reason)
        case "help" | "--help" | "-h" | "":
            return Help()
    return Mistake("There is no command", verb, suggest(verb, ("validate", "waive", "help")))


def _parse_validate(arguments: str) -> Validate | Mistake:
    dashed = re.sub("[–—]", "--", arguments)  # Phones turn two hyphens into a dash.
    words = iter(re.sub(r"[,;=`'\"“”‘’]", " ", _CALL.sub("", dashed.rstrip(".!? "))).split())  # noqa: RUF001
    ops, flags = [], dict[str, Any]()
    for word in words:
        flag = word.lower().replace("_", "-")
        if flag == "--dtype":
            dtype = flags["dtype"] = next(words, "").lower().removeprefix("torch.")
            if dtype not in _DTYPES:
                return Mistake("There is no dtype", dtype or None, suggest(dtype, _DTYPES))
        elif allowed := _NUMBERS.get(flag):
            value = next(words, "")
            if value not in map(str, allowed):
                return Mistake(f"`{flag}` takes a number from {allowed[0]} to {allowed[-1]}")
            flags[flag[2:].replace("-", "_")] = int(value)
        elif flag in _FILLERS:
            continue
        elif word.startswith("-"):
            return Mistake("There is no option", word, suggest(word, ("--dtype", *_NUMBERS)))
        elif _OP.fullmatch(word):
            ops.append(_without_alias(word))
        else:
            return Mistake("No op has a name like", word)
    if len(set(ops)) > MAX_OPS:
        return Mistake(f"A command takes at most {MAX_OPS} names; a glob counts as one")
    return Validate(ops=tuple(dict.fromkeys(ops)), **flags)


def _without_alias(name: str) -> str:
    return next((full + name.removeprefix(short) for short, full in _ALIASES.items() if name.startswith(short)), name)


def suggest(word: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), known, n=1)), None)
