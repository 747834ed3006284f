"""Tells two bugs in one rule function apart, by the kind of rule that DTensor applied when each went wrong."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from shardbot.digests import digest
from shardbot_validator.protocol.report.findings import Finding
from shardbot_validator.protocol.rules import Rule, Tensors


def applied_rule(finding: Finding) -> Rule:
    """After any redistribution. Inputs that are moved into a wrong rule show that rule's bug."""
    decision = finding.example and finding.example.decision
    return Rule.parse(decision.ran if decision else finding.rule)


def _is_pending(tensors: Tensors) -> bool:
    return any(placement.startswith("P(") for tensor in tensors for placement in tensor)


def kind_of(rule: Rule, wrong_on_one_dim: Collection[Rule] = ()) -> str:
    """A strategy states each kind apart. Empty for the commonest, in which nothing is pending."""
    part = next((own for own in rule.on_each_mesh_dim if own in wrong_on_one_dim), rule)
    return "takes a partial" if _is_pending(part.inputs) else "makes a partial" if _is_pending(part.outputs) else ""


def with_own_cause(finding: Finding, others: Iterable[Finding]) -> Finding:
    """With an id that only the faults of its kind share. `others` are the findings of the same review."""
    kind = kind_of(applied_rule(finding), {applied_rule(other) for other in others if other.op == finding.op})
    return replace(finding, id=digest(finding.id, kind)[:6]) if kind else finding
