"""What a report says of a strategy: it passed, it may pass without some rules, or it cannot. Nothing here runs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardbot.reports.verdict import failure_of
from shardbot.suggest.strategy import Refusal, Strategy, left_out
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import Finding
from shardbot_validator.protocol.rules import Rule
from shardbot_validator.protocol.strategies import GeneralRule

_NAMED = 3


def _on_each_mesh_dim(rule: str) -> Iterator[tuple[list[str], list[str]]]:
    """Inputs and outputs. A strided shard follows the rule for a plain one."""
    rule = re.sub(r"SS\((\d+),\d+\)", r"S(\1)", rule).replace("plain", "R")
    for part in Rule.parse(rule).on_each_mesh_dim:
        yield [own for (own,) in part.inputs], [own for (own,) in part.outputs]


def _suspects(fault: Finding, rules: list[GeneralRule]) -> list[GeneralRule]:
    """The inputs of a finding are those before any redistribution, so its outputs say more of the row that was used."""
    seen = [own for own in _on_each_mesh_dim(fault.rule) if {*own[0], *own[1]} - {"R", "?"}]

    def likeness(rule: GeneralRule) -> tuple[bool, bool]:
        return max(
            (
                (
                    outputs == own_outputs,
                    all(given in (own, "R") for given, own in zip(inputs, own_inputs, strict=False)),
                )
                for instance in rule.instances
                for own_inputs, own_outputs in _on_each_mesh_dim(instance)
                for inputs, outputs in seen
            ),
            default=(False, False),
        )

    most = max(map(likeness, rules))
    return [rule for rule in rules if any(most) and likeness(rule) == most]


def _some(rules: Iterable[str]) -> str:
    first = sorted(set(rules), key=lambda rule: (len(rule), rule))
    return "; ".join(first[:_NAMED]) + (f"; and {len(first) - _NAMED} more" if first[_NAMED:] else "")


def _without_the_guilty(strategy: Strategy, faults: list[Finding]) -> Strategy | Refusal:
    """A fault on one mesh dim points at its rule best, so the others wait for the next try."""
    rules, remarks = list(strategy.rules), list(strategy.remarks)
    for fault in [fault for fault in faults if Rule.parse(fault.rule).mesh_dims == 1] or faults:
        guilty, why = _suspects(fault, strategy.rules), f"{fault.op} then fails at {fault.rule} ({fault.detail})"
        if not guilty:
            return Refusal(op=strategy.op, why=why, remarks=strategy.remarks)
        remarks += left_out([rule for rule in guilty if rule in rules], why)
        rules = [rule for rule in rules if rule not in guilty]
    if not rules:
        return Refusal(op=strategy.op, why="no rule passed once it was registered", remarks=remarks)
    return replace(strategy, rules=rules, remarks=remarks)


def after(report: Report, strategy: Strategy) -> Strategy | Refusal:
    """The strategy has passed if it comes back with all its rules."""
    ops = (strategy.op, *strategy.variants)
    rows = {row.op: row for row in report.ops if row.op in ops}
    new = [f for f in report.findings if f.op in ops and f.change in ("new", None) and not f.excuse]
    # An in-place op must refuse placements that it would have to change.
    faults = [f for f in new if f.kind in ("incorrect", "unconfirmed") or (f.kind, f.op) == ("refuses", strategy.op)]
    if faults:
        return _without_the_guilty(strategy, faults)
    row = rows.get(strategy.op)
    # The verdict is undecided too where a variant that got no rule is refused, which says nothing of the strategy.
    why = failure_of(report) or next((own.lost for own in rows.values() if own.lost), None)
    if row is None or why or row.not_checked:
        why = why or (row.not_checked if row else "no case ran")
        return Refusal(op=strategy.op, why=f"its strategy could not be checked: {why}", kind="undecided")
    changes = [change for change in report.rule_changes if change.op == strategy.op]
    if row.base:
        gained, lost = ({change.rule for change in changes if change.change == kind} for kind in ("gained", "lost"))
    else:
        before = {rule for rule in strategy.correct_before if Rule.parse(rule).has_placed_input}
        gained, lost = set(row.correct_rules) - before, before - set(row.correct_rules)
    holding = [f"{rule.instances[0]} holds {rule.condition or 'always'}." for rule in strategy.rules]
    if lost and strategy.has_rule:
        why = f"it has a rule, and one that stated these would lose {_some(lost)}"
        return Refusal(op=strategy.op, why=why, remarks=[*holding, *strategy.remarks])
    if not any("(" in rule for rule in gained):
        why = "DTensor already avoids all the communication that a strategy would"
        return Refusal(op=strategy.op, why=why, kind="lacks nothing", remarks=strategy.remarks)
    cases = sum(own.cases for own in rows.values() if not own.not_checked)
    checked = f"Passed {cases:,} cases on torch {report.run.torch}, with seed {report.run.seed}."
    losses = [f"In some calls, its decomposition also keeps {_some(lost)}."] * bool(lost)
    return replace(strategy, remarks=[checked, *losses, *strategy.remarks])
