"""What a change does to the rules that stay right: which it gains and loses, and what now communicates otherwise."""

import re
from collections import defaultdict
from collections.abc import Iterator

from shardbot.digests import digest
from shardbot.review.running.results import SubjectResults
from shardbot_validator.protocol.report.findings import RuleChange, RuleChangeKind
from shardbot_validator.protocol.results import CaseResult


def _change(base: CaseResult, head: CaseResult) -> RuleChangeKind | None:
    if base.is_right and head.status == "refuses":
        return "raises"
    if not head.shows_a_rule:
        return None
    if head.status == "correct" and base.status in ("communicates", "refuses"):
        return "gained" if head.is_placed or base.status == "refuses" else None
    if (base.status, head.status) == ("correct", "communicates"):
        return "lost"
    # On replicas, only the op that made the first input can have communicated.
    both_communicate = base.status == head.status == "communicates" and head.is_placed
    return "communication" if both_communicate and base.collectives != head.collectives else None


def _for_any_dim(rule: str) -> str:
    return re.sub(r"\d+", "d", rule)


def rule_changes(name: str, results: SubjectResults, *, losses_block: bool) -> Iterator[RuleChange]:
    changed: dict[tuple[RuleChangeKind, str], list[tuple[CaseResult, CaseResult]]] = defaultdict(list)
    for head in results.head.results.values():
        if (base := results.base.results.get(head.id)) and (change := _change(base, head)):
            changed[change, str((head if change == "gained" else base).rule)].append((base, head))
    tried = {result.position for result in results.head.results.values()} - {None}
    for (change, rule), pairs in sorted(changed.items()):
        # Over all dims together, since one dim alone cannot lie on every side of `dim`.
        alike = (own for key, own in changed.items() if key[0] == change and _for_any_dim(key[1]) == _for_any_dim(rule))
        is_everywhere = tried <= {own.position for group in alike for _, own in group}
        base, head = min(pairs, key=lambda pair: (pair[1].size, pair[1].id))
        positions = [] if is_everywhere else sorted({own.position for _, own in pairs if own.position})
        kept = (own for own in results.head.results.values() if str(own.rule) == rule and own.status == base.status)
        is_partly_kept = any(own.shows_a_rule and (not positions or own.position in positions) for own in kept)
        yield RuleChange(
            id=digest(name, change)[:6],
            op=name,
            rule=rule,
            change=change,
            blocking=losses_block and change in ("lost", "raises"),
            positions=positions,
            in_some_calls=change in ("lost", "raises") and is_partly_kept,
            before=base.collectives,
            after=head.collectives,
            error=head.problem or base.problem,
        )
