"""Reports as JSON. Reading validates, because a report may come from a machine that ran a stranger's code."""

from pydantic import TypeAdapter, ValidationError

from shardbot.errors import UsageError
from shardbot_validator.protocol.report import Report

_REPORT = TypeAdapter(Report)


def dump_report(report: Report) -> str:
    return _REPORT.dump_json(report).decode()


def load_report(text: str | bytes) -> Report:
    try:
        return _REPORT.validate_json(text, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"not a shardbot report: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
