"""What a change does to the rules that stay right: which it gains and loses, and what now communicates otherwise."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardbot.digests import digest
from shardbot.review.findings.conditions import condition_of, has_an_empty_shard
from shardbot.review.running.results import SubjectResults
from shardbot_validator.protocol.report.findings import RuleChange, RuleChangeKind
from shardbot_validator.protocol.results import CaseResult

Pair = tuple[CaseResult, CaseResult]
"""One case, at base and at head."""
LOSSES: tuple[RuleChangeKind, ...] = ("lost", "raises")


def _without_empty_collectives(result: CaseResult) -> CaseResult:
    kept = [collective for collective in result.collectives if collective.elements]
    return result if kept == result.collectives else replace(result, collectives=kept)


def _change(base: CaseResult, head: CaseResult) -> RuleChangeKind | None:
    if base.is_right and head.status == "refuses":
        return "raises"
    if not head.shows_a_rule:
        return None
    moves_nothing = (own.collectives and not _without_empty_collectives(own).collectives for own in (base, head))
    if any(moves_nothing):
        return None
    if head.status == "correct" and base.status in ("communicates", "refuses"):
        return "gained" if head.is_placed or base.status == "refuses" else None
    if (base.status, head.status) == ("correct", "communicates"):
        return "lost"
    # On replicas, only the op that made the first input can have communicated.
    both_communicate = base.status == head.status == "communicates" and head.is_placed
    before, after = (_without_empty_collectives(own).collectives for own in (base, head))
    return "communication" if both_communicate and before != after else None


def _for_any_dim(rule: str) -> str:
    return re.sub(r"\d+", "d", rule)


def changed_cases(results: SubjectResults) -> dict[tuple[RuleChangeKind, str], list[Pair]]:
    """By the kind of change and the rule. A rule that is lost in some calls is not listed again for the others."""
    changed: dict[tuple[RuleChangeKind, str], list[Pair]] = defaultdict(list)
    for head in results.head.results.values():
        if (base := results.base.results.get(head.id)) and (change := _change(base, head)):
            changed[change, str((head if change == "gained" else base).rule)].append((base, head))
    lost = {_for_any_dim(rule) for change, rule in changed if change in LOSSES}
    return {key: own for key, own in changed.items() if key[0] != "communication" or _for_any_dim(key[1]) not in lost}


def _unchanged(results: SubjectResults, change: RuleChangeKind, pairs: list[Pair], *, by_position: bool) -> list[Pair]:
    """The cases with the same placements in which the head keeps the rule, or for a gain does not have it."""
    rules = {(head if change == "gained" else base).rule for base, head in pairs}
    inputs, positions = {rule.left_side for rule in rules}, {head.position for _, head in pairs}
    alike = (
        (base, head)
        for head in results.head.results.values()
        if head.shows_a_rule and head.rule.left_side in inputs and (not by_position or head.position in positions)
        if (base := results.base.results.get(head.id))
        if not (head.id in results.cases and has_an_empty_shard(results.cases[head.id]))
    )
    if change == "gained":
        others = ((base, head) for base, head in alike if head.is_right or head.status == "refuses")
        return [(base, head) for base, head in others if head.status != "correct" or head.rule not in rules]
    was = {base.status for base, _ in pairs}
    return [(base, head) for base, head in alike if head.rule in rules and head.status in was]


def _condition(results: SubjectResults, changed: Iterable[Pair], unchanged: Iterable[Pair]) -> str:
    inside, outside = ([results.cases[r.id] for _, r in own if r.id in results.cases] for own in (changed, unchanged))
    return condition_of(inside, outside)


def rule_changes(name: str, results: SubjectResults) -> Iterator[RuleChange]:
    """None of them blocks: that takes real ranks."""
    changed = changed_cases(results)
    tried = {result.position for result in results.head.results.values()} - {None}
    # Over all dims together, since one dim alone cannot lie on every side of `dim`.
    over_dims: dict[tuple[RuleChangeKind, str], list[Pair]] = defaultdict(list)
    for (change, rule), pairs in changed.items():
        over_dims[change, _for_any_dim(rule)] += pairs
    conditions: dict[tuple[RuleChangeKind, str], str] = {}
    for (change, rule), pairs in sorted(changed.items()):
        alike = over_dims[key := (change, _for_any_dim(rule))]
        is_everywhere = tried <= {own.position for _, own in alike}
        base, head = map(_without_empty_collectives, min(pairs, key=lambda pair: (pair[1].size, pair[1].id)))
        others = [] if change == "communication" else _unchanged(results, change, pairs, by_position=not is_everywhere)
        if change != "communication" and key not in conditions:
            unchanged = _unchanged(results, change, alike, by_position=not is_everywhere)
            conditions[key] = _condition(results, alike, unchanged)
        condition = conditions.get(key, "")
        # Another rule without communication, as for the other value of keepdim, takes nothing away from a gain.
        is_partial = any(change != "gained" or own.status != "correct" for _, own in others)
        yield RuleChange(
            id=digest(name, change)[:6],
            op=name,
            rule=rule,
            change=change,
            positions=[] if is_everywhere else sorted({own.position for _, own in pairs if own.position}),
            in_some_calls=is_partial and not condition,
            condition=condition,
            before=base.collectives,
            after=head.collectives,
            error=head.problem or base.problem,
            outputs_differ=change == "communication" and base.outputs != head.outputs,
        )
