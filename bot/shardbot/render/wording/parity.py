"""The verdict of `shardbot parity` in one line. Its rows are modules and parameters, and its cases are tensors."""

from shardbot.render.wording.coverage import count_unchecked
from shardbot.render.wording.quoting import Quoting
from shardbot.render.wording.summary import place
from shardbot.render.wording.text import plural
from shardbot_validator.protocol.report import Report


def sentence(report: Report, quote: Quoting) -> str:
    """For a pass or a fail."""
    for first in report.findings[:1]:
        where = f", at {quote.code(place(first.source), 200)}" if first.source else ""
        what = f"{quote.code(first.op, 120)}: its {quote.prose(first.rule, 60)}"
        return f"The first to depart from one rank is {what}{where}"
    unchecked = count_unchecked(report)
    gap = f"; {unchecked:,} of the modules and parameters not checked" if unchecked else ""
    return f"The run agrees with one rank in {plural(report.effort.cases, 'tensor')}{gap}"
