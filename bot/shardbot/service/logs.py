"""One JSON object a line on stderr, from our code and our libraries alike, with secrets blanked out."""

import logging
import re
from collections.abc import Iterable
from typing import Any

import structlog

_SECRET_SHAPES = (r"gh[a-z]_[\w.-]{10,}", r"eyJ[\w-]+\.[\w-]+\.[\w-]+", r"(?<=Basic )[\w+/=]{16,}")


def blank_out(text: str, secrets: Iterable[str]) -> str:
    return re.sub("|".join([*map(re.escape, filter(None, secrets)), *_SECRET_SHAPES]), "[secret]", text)


def configure_logs(*, secrets: Iterable[str], verbose: bool) -> None:
    hidden = list(secrets)

    def blank(logger: object, method: str, entry: structlog.typing.EventDict) -> dict[str, Any]:
        return {name: blank_out(value, hidden) if isinstance(value, str) else value for name, value in entry.items()}

    stamps: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    formatter = structlog.stdlib.ProcessorFormatter
    structlog.configure([*stamps, formatter.wrap_for_formatter], logger_factory=structlog.stdlib.LoggerFactory())
    handler = logging.StreamHandler()
    rendering: list[Any] = [formatter.remove_processors_meta, blank, structlog.processors.JSONRenderer()]
    handler.setFormatter(formatter(foreign_pre_chain=stamps, processors=rendering))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("shardbot").setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger("dbos").addHandler(logging.NullHandler())  # Or DBOS adds a plain one of its own.
    logging.captureWarnings(True)
