"""Runs what backs a rule change: a loss on both trees' real ranks, and the backward pass of an op that gains rules."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardbot.review.findings.rule_changes import LOSSES, Pair, changed_cases
from shardbot.review.planning.subjects import is_variant
from shardbot.review.running.real_ranks import Suspect, answer_that_shows, ask_in_turn, shrink_and_try
from shardbot.review.running.results import SubjectResults
from shardbot.runner.host import Host
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.report.findings import RuleChange, RuleChangeKind
from shardbot_validator.protocol.results import Cases, Witness
from shardbot_validator.protocol.subjects import is_op
from shardbot_validator.protocol.tasks import FindRulelessBackwards

Cause = tuple[str, RuleChangeKind]
"""A subject and a kind of change. Its rule changes share an id."""

_CASES_TRIED_PER_LOSS = 3
_MOST_SHRUNK = 8
_CASES_OFFERED_FOR_A_BACKWARD = 8


@dataclass
class ChangeEvidence:
    repros: dict[Cause, tuple[str, str]] = field(default_factory=dict)
    """For each loss that real ranks confirm, one of its rules and the repro of that."""
    unanswered: dict[str, str] = field(default_factory=dict)
    """For a subject, why one of its losses could be neither confirmed nor dismissed."""
    backward_lacks: dict[str, str] = field(default_factory=dict)

    def added_to(self, change: RuleChange, *, losses_block: bool) -> RuleChange:
        if change.change == "gained":
            return replace(change, backward_lacks=self.backward_lacks.get(change.op))
        rule, repro = self.repros.get((change.op, change.change), (None, None))
        return replace(change, blocking=losses_block and bool(repro), repro=repro if rule == change.rule else None)


def _best_first(pair: Pair) -> tuple[bool, bool, int, str]:
    """A rank that hangs takes seconds to give up on."""
    _, head = pair
    return head.error == "hangs", not head.shows_a_rule, head.size, head.id


def _confirm(
    evidence: ChangeEvidence,
    trees: Sequence[Validator],
    suspects: Mapping[Suspect, tuple[Cause, str]],
    host: Host,
) -> None:
    base, head = trees

    def ask(witnesses: list[Witness]) -> list[bool | None]:
        """None for silence."""
        answers = zip(witnesses, ask_in_turn(head, base, witnesses, host), strict=True)
        return [None if "none" in said else said == (answer_that_shows(own.symptom), "right") for own, said in answers]

    shrinking = sorted(suspects, key=lambda own: len(own.subject))[:_MOST_SHRUNK]
    confirmed: bool | None = True
    tried = shrink_and_try(head, list(suspects), host, shrinking=shrinking, ask=ask, until=confirmed)
    for suspect, (cause, rule) in suspects.items():
        answers = tried[suspect].answers
        if answers and answers[-1][1]:
            evidence.repros[cause] = rule, answers[-1][0].repro
        elif tried[suspect].failure or (answers and answers[-1][1] is None):
            evidence.unanswered[suspect.subject] = f"real ranks gave no answer about the loss of {rule}"


def _lacking_backward_rules(head: Validator, gains: Mapping[str, list[Cases]]) -> dict[str, str]:
    if batch := [Cases.with_others(*some) for some in gains.values() if some]:
        with contextlib.suppress(TaskFailed):  # It is only a remark.
            lacking = head.run(FindRulelessBackwards(batch, head.speed_ups))
            return {own.subject: op for own, op in zip(batch, lacking, strict=False) if op}
    return {}


def change_evidence(trees: Sequence[Validator], results: Mapping[str, SubjectResults], host: Host) -> ChangeEvidence:
    """`trees` are the base and the head. One tree alone has no changes."""
    evidence, changed = ChangeEvidence(), defaultdict[Cause, list[Pair]](list)
    for name, own in results.items():
        for (change, _), pairs in changed_cases(own).items():
            changed[name, change] += [pair for pair in pairs if pair[1].id in own.cases]
    for pairs in changed.values():
        pairs.sort(key=_best_first)
    for turn in range(_CASES_TRIED_PER_LOSS):
        suspects = {
            Suspect(head, results[cause[0]].cases[head.id]): (cause, str(base.rule))
            for cause, pairs in changed.items()
            if cause[1] in LOSSES and cause not in evidence.repros
            for base, head in pairs[turn : turn + 1]
        }
        if suspects:
            _confirm(evidence, trees, suspects, host)
    unconfirmed = {name for name, change in changed if change in LOSSES and (name, change) not in evidence.repros}
    evidence.unanswered = {name: why for name, why in evidence.unanswered.items() if name in unconfirmed}
    gains = {
        name: [cases for _, head in pairs if (cases := results[name].cases[head.id]).device == "cpu"]
        for (name, change), pairs in changed.items()
        if change == "gained" and is_op(name) and not (is_variant(name) or is_backward(name))
    }
    offered = {name: some[:_CASES_OFFERED_FOR_A_BACKWARD] for name, some in gains.items()}
    evidence.backward_lacks = _lacking_backward_rules(trees[-1], offered)
    return evidence
