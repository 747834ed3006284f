"""The report as one self-contained HTML page."""

import base64
import functools
import hashlib
import importlib.resources
from collections import Counter, defaultdict
from collections.abc import Collection
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from shardbot.render.page import values
from shardbot.render.page.grid import Linked, drawer
from shardbot.render.wording import changes, coverage, summary, text
from shardbot.render.wording.advice import advice
from shardbot.render.wording.context import NO_CONTEXT, CommentContext
from shardbot.render.wording.example import decision_of, picture_of
from shardbot.render.wording.headline import besides, icon, kept_rules, long_reason, sentence
from shardbot.render.wording.quoting import PLAIN
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import Finding, RuleChange, SourceLine

_MOST_NAMED = 200


def render_page(report: Report, context: CommentContext = NO_CONTEXT) -> str:
    report = context.after_waivers(report)
    sections = _with_addresses(summary.sections_of(report))
    findings, changed = defaultdict(list), defaultdict(list)
    for address, cause in (named for causes in sections.values() for named in causes.items()):
        for finding in cause.findings:
            findings[finding.op].append(Linked(finding, address))
    for change in report.rule_changes:
        changed[change.op].append(change)
    rows, failing = summary.rows_of(report), summary.failing_ops(report)
    marks = {row.op.op: _marks(row, [f for f, _ in findings[row.op.op]], changed[row.op.op]) for row in rows}
    rows.sort(key=lambda row: (row.op.op not in failing, "changed" not in marks[row.op.op], not row.op.cases))
    raising = coverage.always_raising(report)
    return _template().render(
        report=report,
        context=context,
        is_pr=summary.is_pr(report.run),
        icon=icon(report, context),
        sentence=sentence(report, context, PLAIN),
        lead=list(
            filter(
                None,
                [
                    long_reason(report),
                    advice(report, context, PLAIN),
                    besides(report, PLAIN),
                    kept_rules(report, PLAIN),
                ],
            )
        ),
        blamed_lines=_blamed_lines(sections),
        checked=coverage.checked(report, PLAIN),
        uncovered=coverage.uncovered(report, PLAIN, _MOST_NAMED),
        left_out=coverage.left_out(report, PLAIN, _MOST_NAMED),
        sections={section: causes for section, causes in sections.items() if causes},
        blocks=changes.blocks_of(report),
        lacking_backwards=changes.lacking_backwards(report, PLAIN),
        losses=summary.losses_with_a_repro(report),
        change_counts=Counter(change.change for change in summary.shown_changes(report)),
        rows=rows,
        lists_rules=summary.lists_rules(report),
        failing=failing,
        marks=marks,
        uncounted={row.op.op: _in_place_of_counts(row, raising) for row in rows},
        unchecked=coverage.unchecked_by_reason(report),
        # As elements, the whole registry's grids would take seconds to load.
        drawers=[drawer(row.op, findings[row.op.op], changed[row.op.op]) for row in rows],
    )


def _address(name: str, value: str) -> str:
    """What follows the `#` of a link into the page."""
    return urlencode({name: text.one_line(value)})


def _with_addresses(
    sections: dict[summary.Section, list[summary.Cause]],
) -> dict[summary.Section, dict[str, summary.Cause]]:
    """A cause's address is made from its id, so that a link outlives the next push."""
    seen: Counter[str] = Counter()

    def address(cause: summary.Cause) -> str:
        plain = _address("finding", cause.first.id)
        seen[plain] += 1
        return plain if seen[plain] == 1 else f"{plain}.{seen[plain]}"

    return {section: {address(cause): cause for cause in causes} for section, causes in sections.items()}


def _marks(row: summary.Row, findings: list[Finding], changed: list[RuleChange]) -> list[str]:
    """The choices of the page's filter that show this row."""
    is_redrawn = any(cell.base_status not in (None, cell.status) for cell in row.op.grid)
    remaining = {finding.kind for finding in findings if finding.change != "fixed"}
    marks = {
        "changed": changed or row.is_recounted or is_redrawn or any(f.change in ("new", "fixed") for f in findings),
        "incorrect": "incorrect" in remaining,
        "lost": any(change.change in ("lost", "raises") for change in changed),
        "gained": any(change.change == "gained" for change in changed),
        "missing": "missing" in remaining,
        "findings": findings,
        "unchecked": not row.counts,
    }
    return [mark for mark, applies in marks.items() if applies]


def _in_place_of_counts(row: summary.Row, raising: Collection[str]) -> str:
    """Empty for a row whose counts mean something."""
    if not row.counts:
        return "always raises" if row.op.op in raising else "not checked"
    return "" if row.op.cases else "both trees decide alike" if row.op.decisions else "no case was run"


def _blamed_lines(sections: dict[summary.Section, dict[str, summary.Cause]]) -> dict[SourceLine, str]:
    """The lines that the faults of the headline come from, each with the address of its first cause."""
    lines: dict[SourceLine, str] = {}
    for address, cause in sections["incorrect"].items():
        if cause.source and (cause.first.blocking or cause.first.change is None):
            lines.setdefault(cause.source, address)
    return lines


def _inline_asset(*names: str) -> dict[str, str]:
    """Their text, and the hash by which the page's policy allows it and nothing else."""
    folder = importlib.resources.files(__package__)
    source = "\n".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)
    return {"text": Markup(source), "hash": base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(summary.FILTERS, picture=picture_of, decision=lambda own: decision_of(own, PLAIN))
    environment.filters.update(against=values.against, stacked=values.stacked, result_pieces=values.result_pieces)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = {"style": _inline_asset("page.css"), "script": _inline_asset("page.js", "grid.js", "address.js")}
    shared = {"titles": summary.TITLES, "signs": changes.SIGNS, "address": _address}
    return environment.get_template("page.html.jinja", globals=shared | assets)
