"""What the page draws when an op is opened: its rules, and a cell for each choice of input placements."""

from collections import defaultdict
from typing import Any

from shardbot.render.wording import changes, summary, text
from shardbot.render.wording.example import contrast
from shardbot.render.wording.rules import arrow, correct_rules
from shardbot_validator.protocol.report.findings import Finding, OpResult, RuleChange
from shardbot_validator.protocol.report.grid import Cell
from shardbot_validator.protocol.rules import Rule, side_text, tensor_text


def _inputs(rule: str) -> tuple[str, ...]:
    return tuple(map(tensor_text, Rule.parse(rule).inputs))


def _about_finding(finding: Finding, address: str) -> list[str]:
    said = f"{summary.TITLES[summary.section_of(finding)]}: {arrow(finding.rule)}"
    remarks = [finding.detail, finding.condition, summary.caveat(finding)]
    if finding.example:
        remarks.append("{} gives {}, expected {}".format(finding.example.call, *contrast(finding.example, 200)))
    return ["; ".join(filter(None, [said, *remarks])), address]


def _about_change(change: RuleChange) -> list[str]:
    return ["; ".join(filter(None, [f"{change.change.title()}: {arrow(change.rule)}", changes.effect(change)]))]


def _cells(op: OpResult, findings: list[tuple[Finding, str]], changed: list[RuleChange]) -> list[list[Any]]:
    """For each: inputs, outputs, status, how it differs from the base, and remarks with their addresses."""
    remarks, moved, doubted = defaultdict(list), {}, {}
    for finding, address in findings:
        remarks[_inputs(finding.rule)].append(_about_finding(finding, address))
        if finding.kind == "unconfirmed" and finding.change != "fixed":
            doubted[_inputs(finding.rule)] = side_text(Rule.parse(finding.rule).outputs)
        if finding.change in ("new", "fixed") and finding.kind != "missing":
            moved[_inputs(finding.rule)] = "new finding" if finding.change == "new" else "fixed"
    for change in changed:
        remarks[_inputs(change.rule)].append(_about_change(change))
        moved[_inputs(change.rule)] = "other collectives" if change.change == "communication" else change.change

    # A grid leaves out the cases that real ranks did not confirm, so the rest of such a cell would pass for all of it.
    cells = {tuple(cell.inputs): cell for cell in op.grid}
    cells |= {key: Cell(inputs=list(key), outputs="", status="correct") for key in doubted if key and key not in cells}
    drawn = []
    for key, cell in cells.items():
        is_doubted = key in doubted and cell.status != "incorrect"
        outcome = [doubted[key], "unconfirmed"] if is_doubted else [cell.outputs, cell.status]
        difference = f"base: {cell.base_status}" if cell.base_status not in (None, cell.status) else moved.get(key, "")
        drawn.append([cell.inputs, *outcome, difference, remarks.get(key, [])])
    return drawn


def _printable(value: Any) -> Any:
    return text.printable(value) if isinstance(value, str) else list(map(_printable, value))


def drawer(op: OpResult, findings: list[tuple[Finding, str]], changed: list[RuleChange]) -> dict[str, Any]:
    """`findings` come with the addresses of their causes."""
    facts = [
        op.not_checked and f"Not checked: {op.not_checked}",
        op.why and f"Why it was chosen: {op.why}",
        op.source and f"Rule at {summary.place(op.source)}",
        op.cases and text.plural(op.cases, "case"),
    ]
    links = {address: finding for finding, address in reversed(findings)}
    parts = {
        "facts": [fact for fact in facts if fact],
        "links": [
            [f"{summary.TITLES[summary.section_of(finding)]}: {arrow(finding.rule)}", address]
            for address, finding in reversed(links.items())
        ],
        "rules": correct_rules(op),
        "cells": _cells(op, findings, changed),
    }
    return {name: _printable(part) for name, part in parts.items()}
