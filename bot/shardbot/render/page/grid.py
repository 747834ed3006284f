"""What the page draws when an op is opened: its rules, and a cell for each choice of input placements."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardbot.render.wording import changes, summary, text
from shardbot.render.wording.example import contrast
from shardbot.render.wording.quoting import and_list
from shardbot.render.wording.rules import arrow, correct_rules
from shardbot_validator.protocol.report.findings import Finding, OpResult, RuleChange
from shardbot_validator.protocol.report.grid import Cell, Outcome
from shardbot_validator.protocol.rules import Rule, side_text, tensor_text

_OUTCOMES: dict[Outcome, str] = {
    "incorrect": "incorrect",
    "unconfirmed": "wrong in the simulation only",
    "correct": "correct",
    "communicates": "with communication",
    "refuses": "refused",
}
_EXCEPTION = re.compile(r"\b[A-Z]\w{0,40}(?:Error|Exception)\b")


class Linked(NamedTuple):
    finding: Finding
    address: str
    """Of its cause."""


class _Remark(NamedTuple):
    text: str
    link: str = ""
    """What follows the text, and leads to `address`."""
    address: str = ""


@dataclass
class _Evidence:
    """All that a report says of one choice of input placements."""

    cell: Cell | None = None
    findings: list[Linked] = field(default_factory=list)
    changes: list[RuleChange] = field(default_factory=list)
    case_of: Linked | None = None
    """For a red cell with no finding of its own, the one that it repeats on one dim of its mesh."""

    def outputs_of(self, kind: str) -> str | None:
        """Of its first finding of this kind that the head has."""
        rules = (
            own.finding.rule for own in self.findings if own.finding.kind == kind and own.finding.change != "fixed"
        )
        return next((side_text(Rule.parse(rule).outputs) for rule in rules), None)

    @property
    def outcome(self) -> tuple[str, str] | None:
        """Its status and outputs. A cell alone would pass for clean where its wrong cases are unconfirmed."""
        if self.cell and self.cell.status == "incorrect":
            return "incorrect", self.cell.outputs
        for kind in ("incorrect", "unconfirmed"):
            if outputs := self.outputs_of(kind):
                return kind, outputs
        if self.cell and self.cell.cases.get("unconfirmed"):
            return "unconfirmed", ""
        return (self.cell.status, self.cell.outputs) if self.cell else None


def _key(rule: str) -> str:
    """A rule's left side as a cell spells it, with the title."""
    parsed = Rule.parse(rule)
    return parsed.title + side_text(parsed.inputs)


def _evidence(op: OpResult, findings: list[Linked], changed: list[RuleChange]) -> dict[str, _Evidence]:
    known = defaultdict(_Evidence, {", ".join(cell.inputs): _Evidence(cell) for cell in op.grid})
    for own in findings:
        known[_key(own.finding.rule)].findings.append(own)
    for change in changed:
        known[_key(change.rule)].changes.append(change)
    wrong = {
        own.finding.rule: own for own in findings if own.finding.kind == "incorrect" and own.finding.change != "fixed"
    }
    for evidence in known.values():
        if (cell := evidence.cell) and cell.status == "incorrect" and not evidence.outputs_of("incorrect"):
            parts = map(str, Rule.between(cell.inputs, cell.outputs).on_each_mesh_dim)
            evidence.case_of = next((wrong[part] for part in parts if part in wrong), None)
    return known


def _title(finding: Finding) -> str:
    return f"{summary.TITLES[summary.section_of(finding)]}: {arrow(finding.rule)}"


def _about_finding(own: Linked, lead: str = "") -> _Remark:
    finding = own.finding
    said = [_title(finding), finding.detail, finding.condition, summary.caveat(finding)]
    if finding.example:
        said.append("{} gives {}, expected {}".format(finding.example.call, *contrast(finding.example, 200)))
    link = "See the example" if finding.example else "See the finding"
    return _Remark(f"{lead}{'; '.join(filter(None, said)).removesuffix('.')}.", link, own.address)


def _collectives(cell: Cell) -> str:
    return ", ".join(kind if count == 1 else f"{count} {kind}s" for kind, count in Counter(cell.collectives).items())


def _remarks(evidence: _Evidence) -> Iterator[_Remark]:
    if evidence.case_of:
        yield _about_finding(evidence.case_of, "One dim of this mesh follows a rule that is wrong by itself. ")
    yield from map(_about_finding, evidence.findings)
    for change in evidence.changes:
        said = [f"{change.change.title()}: {arrow(change.rule)}", changes.effect(change)]
        yield _Remark(f"{'; '.join(filter(None, said))}.")
    if not (cell := evidence.cell):
        return
    if cell.cases:
        counts = [f"{count:,} {_OUTCOMES[outcome]}" for outcome, count in cell.cases.items()]
        yield _Remark(f"Cases: {and_list(counts)}.")
    if cell.collectives:
        yield _Remark(f"Collectives, in the simplest case that has any: {_collectives(cell)}.")
    if cell.error:
        yield _Remark(f"Error, in the simplest case that has one: {cell.error}")


def _caption(evidence: _Evidence, status: str) -> str:
    """What a cell says under its sign."""
    if evidence.case_of:
        return f"a case of {arrow(evidence.case_of.finding.rule)}"
    if (cell := evidence.cell) and status == "refuses" and cell.error:
        return exception[0] if (exception := _EXCEPTION.search(cell.error)) else text.one_line(cell.error, 20)
    return _collectives(cell) if cell and status == "communicates" else ""


def _difference(evidence: _Evidence, status: str) -> str:
    """How a cell differs from the base's."""
    if (cell := evidence.cell) and cell.base_status not in (None, cell.status, status):
        return f"base: {cell.base_status}"
    if evidence.changes:
        return "other collectives" if (kind := evidence.changes[-1].change) == "communication" else kind
    moved = {own.finding.change for own in evidence.findings if own.finding.kind != "missing"}
    return "new finding" if "new" in moved else "fixed" if "fixed" in moved else ""


def _title_and_inputs(key: str, cell: Cell | None) -> tuple[str, list[str]]:
    rule = Rule.parse(f"{key} -> ?")
    if not rule.outputs:
        return "", cell.inputs if cell else [key]
    return rule.title.removesuffix(": "), [tensor_text(tensor) for tensor in rule.inputs if tensor != ("()",)]


def _red_cells(op: OpResult, known: dict[str, _Evidence]) -> str:
    """Why a row counts fewer or more rules than it has red cells."""
    red = [evidence for evidence in known.values() if evidence.outcome and evidence.outcome[0] == "incorrect"]
    repeats = sum(evidence.case_of is not None for evidence in red)
    if not red or (len(red) == op.incorrect and not repeats):
        return ""
    cells, rules = text.plural(len(red), "red cell"), text.plural(op.incorrect, "incorrect rule")
    if not repeats:
        return f"{cells} for {rules}: a cell has all the rules of its inputs."
    return (
        f"{cells}: {len(red) - repeats} for the {rules}, and {repeats} where a mesh of more dims repeats one of them."
    )


def _input_names(op: OpResult) -> list[str]:
    """The tensors of a list share its name."""
    names = op.input_names
    counts, seen = Counter(names), Counter[str]()
    numbered = []
    for name in names:
        numbered.append(f"{name}[{seen[name]}]" if counts[name] > 1 else name)
        seen[name] += 1
    return numbered


def _facts(op: OpResult) -> list[str]:
    facts = [
        op.not_checked and f"Not checked: {op.not_checked}",
        op.why and f"Why it was chosen: {op.why}",
        op.source and f"Rule at {summary.place(op.source)}",
        op.cases and text.plural(op.cases, "case"),
        op.decisions and f"{text.plural(op.decisions, 'case')} settled by DTensor's decisions",
    ]
    return [fact for fact in facts if fact]


def _printable(value: Any) -> Any:
    if isinstance(value, str):
        return text.printable(value)
    return value if isinstance(value, int) else list(map(_printable, value))


def drawer(op: OpResult, findings: list[Linked], changed: list[RuleChange]) -> dict[str, Any]:
    """As `grid.js` reads it. Many cells share a remark, so they hold its position in `remarks`."""
    known = _evidence(op, findings, changed)
    remarks: dict[_Remark, int] = {}
    cells = []
    for key, evidence in known.items():
        if outcome := evidence.outcome:
            status, outputs = outcome
            said = [remarks.setdefault(remark, len(remarks)) for remark in _remarks(evidence)]
            notes = _caption(evidence, status), _difference(evidence, status)
            cells.append([key, *_title_and_inputs(key, evidence.cell), outputs, status, *notes, said])
    first_of_cause = {address: finding for finding, address in reversed(findings)}
    parts = {
        "facts": _facts(op),
        "links": [_Remark("", _title(finding), address) for address, finding in reversed(first_of_cause.items())],
        "redCells": _red_cells(op, known),
        "rules": correct_rules(op),
        "names": _input_names(op),
        "cells": cells,
        "remarks": list(remarks),
    }
    return {name: _printable(part) for name, part in parts.items()}
