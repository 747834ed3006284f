"""Turns flagged cases into findings. Each claim about a tree is tried on that tree's real ranks."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardbot.review.findings.novelty import (
    Confirmation,
    blocks,
    confirmation,
    is_the_bases_fault,
    only_exposes_a_stale_key,
)
from shardbot.review.findings.rows import fault, finding
from shardbot.review.planning.subjects import Origin
from shardbot.review.running.real_ranks import Suspect, Tried, ask_real_ranks, shrink_and_try
from shardbot.review.running.results import SubjectResults
from shardbot.runner.host import Host
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.confirming import suspects_among, wrong_by_rule
from shardbot_validator.protocol.report.findings import Finding, Novelty
from shardbot_validator.protocol.results import Answer, CaseResult, Witness
from shardbot_validator.protocol.rules import Rule

_SHRUNK_PER_SUBJECT = 3
_SHRUNK_PER_ROUND = 16
"""The best examples come first, and they are the ones that people read."""
_CASES_TRIED_PER_RULE = 3
_CASES_TRIED_IF_IT_COULD_BLOCK = 6
_DID_NOT_RECUR = "it did not recur in the simulation"


@dataclass
class Faults:
    findings: list[Finding] = field(default_factory=list)
    unanswered: dict[str, str] = field(default_factory=dict)
    """For a subject, why one of its faults could be neither confirmed nor dismissed."""


def _worth_shrinking(suspects: Iterable[Suspect]) -> list[Suspect]:
    seen, firsts = Counter[str](), []
    for suspect in suspects:
        seen[suspect.subject] += 1
        if seen[suspect.subject] <= _SHRUNK_PER_SUBJECT:
            firsts.append(suspect)
    return firsts


def _base_ran(suspect: Suspect, own: SubjectResults) -> bool:
    """An older build that lacks the op has refused it."""
    at_base = own.base.results.get(suspect.result.id)
    return at_base.status != "no result" if at_base else not own.why_incomplete


def _gravest(tried: Tried[Confirmation]) -> tuple[Witness | None, Confirmation]:
    if not tried.answers:
        return None, "unanswered" if tried.failure else "unconfirmed"
    first, last = tried.answers[0], tried.answers[-1]
    return first if first[1] == "existing" and last[1] != "new" else last


@dataclass(kw_only=True)
class NewFaults:
    """Looks into what is wrong at head and not in the same way at base, round by round."""

    head: Validator
    base: Validator
    host: Host
    origin_of: Callable[[str, CaseResult], Origin]
    _gravest: dict[tuple[str, Rule], Finding] = field(default_factory=dict)
    _unanswered: dict[str, str] = field(default_factory=dict)
    _tried: dict[tuple[str, Rule], set[str]] = field(default_factory=dict)

    @property
    def so_far(self) -> Faults:
        return Faults(list(self._gravest.values()), self._unanswered)

    @property
    def blocking(self) -> int:
        return sum(found.blocking for found in self._gravest.values())

    def _is_settled(self, name: str, result: CaseResult) -> bool:
        settled = {
            rule
            for (subject, rule), found in self._gravest.items()
            if subject == name and found.kind == "incorrect"
            if found.blocking or (result.is_special and found.change == "new")
        }
        return result.rule in settled or result.rule.is_implied_by(settled)

    def _suspects(self, name: str, own: SubjectResults, *, on_one_dim: bool) -> Iterator[Suspect]:
        at_base = own.base.results
        differing = (r for r in own.head.results.values() if not is_the_bases_fault(r, at_base.get(r.id)))
        for rule, results in wrong_by_rule(differing).items():
            tried = self._tried.setdefault((name, rule), set())
            if (rule.mesh_dims == 1) != on_one_dim or not (left := [r for r in results if r.id not in tried]):
                continue
            # A case that the base gets right is the likeliest to be new.
            best = min(left, key=lambda result: result.id in at_base and at_base[result.id].status == "incorrect")
            most = _CASES_TRIED_PER_RULE if best.is_special else _CASES_TRIED_IF_IT_COULD_BLOCK
            if len(tried) < most and not self._is_settled(name, best):
                tried.add(best.id)
                yield Suspect(best, own.wrong[best.id])

    def _try_on_both(self, witnesses: list[Witness], *, base_ran_the_case: bool) -> list[Confirmation]:
        at_head = ask_real_ranks(self.head, witnesses, self.host)
        shown = [witness for witness, answer in zip(witnesses, at_head, strict=True) if answer == "mismatch"]
        at_base = iter(ask_real_ranks(self.base, shown, self.host))
        return [
            confirmation(answer, next(at_base) if answer == "mismatch" else None, base_ran_the_case=base_ran_the_case)
            for answer in at_head
        ]

    def _keep(self, suspect: Suspect, tried: Tried[Confirmation], own: SubjectResults) -> None:
        name, rule, origin = suspect.subject, suspect.result.rule, self.origin_of(suspect.subject, suspect.result)
        witness, found = _gravest(tried)
        if found == "unanswered":
            self._unanswered[name] = ": ".join(filter(None, [f"real ranks gave no answer about {rule}", tried.failure]))
        at_base = own.base.results.get(suspect.result.id)
        if found == "existing" and at_base and at_base.status == "incorrect":
            return  # The base's own results list it, under the base's rule.
        if witness is None:
            made = finding(name, origin, "unconfirmed", rule, "new", tried.failure or _DID_NOT_RECUR)
        else:
            if found == "new" and only_exposes_a_stale_key(witness, suspect.result.id, own.base.results):
                witness = replace(witness, excuse="the op's cache key is already incomplete at the base")
            change: Novelty = "existing" if found == "existing" else "new"
            made = fault(name, origin, witness, change, confirmed=found in ("new", "existing"))
            made = replace(made, blocking=blocks(witness, found))
        known = self._gravest.get((name, rule), made)
        self._gravest[name, rule] = max(
            known, made, key=lambda f: (f.blocking, f.kind == "incorrect", f.change == "new")
        )

    def _look_into(self, suspects: list[Suspect], results: Mapping[str, SubjectResults]) -> None:
        best = _worth_shrinking(suspects)[:_SHRUNK_PER_ROUND]
        goal: Confirmation = "new"
        for base_ran in (True, False):
            some = [own for own in suspects if _base_ran(own, results[own.subject]) == base_ran]
            ask = functools.partial(self._try_on_both, base_ran_the_case=base_ran)
            tried = shrink_and_try(self.head, some, self.host, shrinking=best, ask=ask, until=goal) if some else {}
            for suspect, own in tried.items():
                self._keep(suspect, own, results[suspect.subject])

    def investigate(self, results: Mapping[str, SubjectResults], *, fail_fast: bool) -> None:
        for on_one_dim in (True, False):
            while not (fail_fast and self.blocking):
                found = (s for name, own in results.items() for s in self._suspects(name, own, on_one_dim=on_one_dim))
                if not (suspects := sorted(found, key=lambda own: (own.result.is_special, own.result.size))):
                    break
                first = _SHRUNK_PER_SUBJECT if fail_fast else len(suspects)
                self._look_into(suspects[:first], results)
                if suspects[first:] and not self.blocking:
                    self._look_into(suspects[first:], results)


def _known_suspects(own: SubjectResults, *, of_base: bool) -> Iterator[tuple[Suspect, Novelty | None]]:
    if not of_base:
        groups: dict[Novelty | None, list[CaseResult]] = {None: list(own.head.results.values())}
    else:
        # A case that now raises is neither fixed nor still wrong.
        now = {result.id: own.head.results.get(result.id, result) for result in own.base.results.values()}
        groups = {
            "existing": [result for result in own.base.results.values() if now[result.id].status == "incorrect"],
            "fixed": [result for result in own.base.results.values() if now[result.id].is_right],
        }
    for change, results in groups.items():
        yield from ((Suspect(best, own.wrong[best.id]), change) for best in suspects_among(results))


def known_faults(
    validator: Validator,
    results: Mapping[str, SubjectResults],
    origin_of: Callable[[str], Origin],
    host: Host,
    *,
    of_base: bool,
) -> Faults:
    """One tree's own faults: the head's in `validate`, and in a diff the base's, each existing or fixed."""

    def ask(witnesses: list[Witness]) -> list[Answer]:
        return ask_real_ranks(validator, witnesses, host)

    changes = dict(pair for own in results.values() for pair in _known_suspects(own, of_base=of_base))
    best = _worth_shrinking(suspect for suspect, change in changes.items() if change != "existing")
    best = best[:_SHRUNK_PER_ROUND] if of_base else best
    faults = Faults()
    for suspect, tried in shrink_and_try(
        validator, list(changes), host, shrinking=best, ask=ask, until="mismatch"
    ).items():
        name, rule, change, origin = suspect.subject, suspect.result.rule, changes[suspect], origin_of(suspect.subject)
        witness, answer = tried.answers[-1] if tried.answers else (None, None)
        failure = f"real ranks gave no answer about {rule}" if answer == "none" else tried.failure
        if failure and not of_base:
            faults.unanswered.setdefault(name, failure)
        if witness and answer == "mismatch":
            faults.findings.append(fault(name, origin, witness, change, confirmed=True))
        elif witness and change != "fixed":
            faults.findings.append(fault(name, origin, tried.answers[0][0], change, confirmed=False))
        elif change != "fixed":
            faults.findings.append(finding(name, origin, "unconfirmed", rule, change, failure or _DID_NOT_RECUR))
    return faults
