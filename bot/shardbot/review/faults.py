"""Takes what the simulation flags on one tree through shrinking and confirmation on real ranks."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from shardbot.review.findings import Subject
from shardbot.runner.validator import Checker
from shardbot_validator.report.rules import Finding, Novelty
from shardbot_validator.results import CaseResult, Witness

T = TypeVar("T")
RULES_PER_TASK = 24


def in_batches(items: Mapping[str, T], size: int = RULES_PER_TASK) -> Iterator[dict[str, T]]:
    pairs = list(items.items())
    return (dict(pairs[start : start + size]) for start in range(0, len(pairs), size))


def first_confirmed(checker: Checker, candidates: Mapping[str, list[Witness]]) -> dict[str, Witness]:
    """For each rule, the first of its witnesses that real ranks get wrong."""
    confirmed: dict[str, Witness] = {}
    for turn in range(max(map(len, candidates.values()), default=0)):
        trying = {rule: own[turn] for rule, own in candidates.items() if rule not in confirmed and turn < len(own)}
        answers = checker.confirm([witness.repro for witness in trying.values()])
        confirmed |= {rule: trying[rule] for rule, answer in zip(trying, answers, strict=True) if answer == "mismatch"}
    return confirmed


def confirm_faults(
    checker: Checker, subject: Subject, rules: Mapping[str, list[CaseResult]], device: str, change: Novelty | None
) -> list[Finding]:
    findings = []
    for batch in in_batches(rules):
        written = dict(zip(batch, checker.write_up([cases[0].case for cases in batch.values()], device), strict=True))
        confirmed = first_confirmed(checker, written)
        for rule, witnesses in written.items():
            if witnesses:
                witness = confirmed.get(rule, witnesses[0])
                findings.append(subject.fault(rule, witness, change, confirmed=rule in confirmed))
            else:
                findings.append(subject.finding("unconfirmed", rule, change, "it did not recur in the simulation"))
    return findings
