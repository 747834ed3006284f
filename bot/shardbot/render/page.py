"""The report as one self-contained HTML page."""

import base64
import functools
import hashlib
import importlib.resources
import re
from collections import defaultdict
from typing import Any

import jinja2
from markupsafe import Markup

from shardbot.render import summary, text
from shardbot.render.context import NO_CONTEXT, CommentContext
from shardbot.render.headline import icon, sentence
from shardbot_validator.report import Report
from shardbot_validator.report.rules import OpResult

_NUMBER = re.compile(r"(-?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)|True|False)")


def render_page(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    standing = context.after_waivers(report)
    sections = summary.causes_by_section(standing.findings)
    failing, changed = summary.failing_ops(standing), summary.changed_ops(standing)
    ops = sorted(report.ops, key=lambda op: (op.op not in failing, op.op not in changed, op.op))
    links = _links_to_causes(sections)
    return _template().render(
        report=standing,
        context=context,
        icon=icon(standing, context),
        sentence=sentence(report, context, quote=str),
        sections=sections,
        ops=ops,
        failing=failing,
        changed=changed,
        links=links,
        unchecked=summary.unchecked_by_reason(report),
        details=[_details(op, links.get(op.op, {})) for op in ops],
    )


def _links_to_causes(sections: dict[summary.Section, list[summary.Cause]]) -> dict[str, dict[str, str]]:
    """For each op, the anchors of its causes, with their labels."""
    links: dict[str, dict[str, str]] = defaultdict(dict)
    for section, causes in sections.items():
        for number, cause in enumerate(causes, start=1):
            for finding in cause.findings:
                links[finding.op].setdefault(
                    f"{section}-{number}", f"{summary.TITLES[section]}: {summary.arrow(finding.rule)}"
                )
    return links


def _details(op: OpResult, links: dict[str, str]) -> dict[str, Any]:
    """What the script draws when a row is opened. As elements, the whole registry's grids would take seconds."""
    facts = [
        op.not_checked and f"Not checked: {op.not_checked}",
        op.why and f"Chosen because: {op.why}",
        op.source and f"Rule: {summary.place(op.source)}",
        op.cases and text.plural(op.cases, "case"),
    ]
    return {
        "facts": [text.printable(fact) for fact in facts if fact],
        "links": {anchor: text.printable(label) for anchor, label in links.items()},
        "grid": [
            [list(map(text.printable, cell.inputs)), text.printable(cell.outputs), cell.status, cell.base_status]
            for cell in op.grid
        ],
    }


def _stacked(value: str) -> str:
    """A nested list with each row on a line of its own."""
    depth = min(len(value) - len(value.lstrip("[")), 8)
    return re.sub(r"\], (\[+)", lambda row: f"],\n{row[1].rjust(depth)}", value)


def _marked(value: str, other: str) -> list[tuple[str, bool]]:
    """`value` in pieces, with the numbers flagged that differ from those of `other`, if the two have one shape."""
    pieces, others = _NUMBER.split(value), _NUMBER.split(other)
    if len(pieces) != len(others):
        return [(value, False)]
    return [(piece, index % 2 == 1 and piece != others[index]) for index, piece in enumerate(pieces)]


def _inline_asset(name: str) -> dict[str, str]:
    """Its text, and the hash by which the page's policy allows it and nothing else."""
    source = importlib.resources.files("shardbot.render").joinpath("templates", name).read_text(encoding="utf-8")
    return {"text": Markup(source), "hash": base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("shardbot.render"),
        autoescape=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(summary.FILTERS, marked=_marked, stacked=_stacked)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = {"style": _inline_asset("page.css"), "script": _inline_asset("page.js")}
    return environment.get_template("page.html.jinja", globals={"titles": summary.TITLES, **assets})
