"""Turns flagged cases into findings. Each claim about a tree is tried on that tree's real ranks."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardbot.review.findings.causes import kind_of, with_own_cause
from shardbot.review.findings.novelty import (
    Confirmation,
    blocks,
    confirmation,
    is_the_bases_fault,
    only_exposes_a_stale_key,
)
from shardbot.review.findings.rows import fault, finding
from shardbot.review.planning.subjects import Origin
from shardbot.review.running.real_ranks import Suspect, Tried, ask_in_turn, shrink_and_try
from shardbot.review.running.results import SubjectResults
from shardbot.runner.host import Host
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.confirming import wrong_by_rule
from shardbot_validator.protocol.report.findings import Finding, Novelty
from shardbot_validator.protocol.results import Answer, CaseResult, Witness
from shardbot_validator.protocol.rules import Rule
from shardbot_validator.protocol.subjects import is_op

_SHRUNK_PER_SUBJECT = 3
SHRUNK_PER_ROUND = 16
"""The best examples come first, and they are the ones that people read."""
_CASES_TRIED_PER_RULE = 3
_CASES_TRIED_IF_IT_COULD_BLOCK = 6
DID_NOT_RECUR = "it did not recur in the simulation"


@dataclass
class Faults:
    findings: list[Finding] = field(default_factory=list)
    unanswered: dict[str, str] = field(default_factory=dict)
    """For a subject, why one of its faults could be neither confirmed nor dismissed."""


def worth_shrinking(suspects: Iterable[Suspect]) -> list[Suspect]:
    """A subject's first few, and the first of each that may have a cause of its own."""
    seen, firsts = Counter[object](), []
    for suspect in suspects:
        own = suspect.result
        cause = suspect.subject, own.problem, own.needs, own.excuse, own.shows_a_rule, kind_of(own.rule)
        seen.update([suspect.subject, cause])
        if seen[suspect.subject] <= _SHRUNK_PER_SUBJECT or seen[cause] == 1:
            firsts.append(suspect)
    return firsts


def _base_ran(suspect: Suspect, own: SubjectResults) -> bool:
    """An older build that lacks the op has refused it."""
    at_base = own.base.results.get(suspect.result.id)
    return at_base.status != "no result" if at_base else not own.why_incomplete


def is_the_rules_doing(suspect: Suspect) -> bool:
    """A stale cache entry, or a view of a copy, is one bug whatever the placements."""
    return is_op(suspect.subject) and suspect.result.shows_a_rule


@dataclass(frozen=True)
class Said:
    """What real ranks make of one form of a fault."""

    found: Confirmation
    at_base: Answer | None = field(default=None, compare=False)


def gravest_form(tried: Tried[Said]) -> tuple[Witness | None, Confirmation]:
    """A fault whose smallest form is the base's too is new only if the base gets the case itself right."""
    if not tried.answers:
        return None, "unanswered" if tried.failure else "unconfirmed"
    first, last = tried.answers[0], tried.answers[-1]
    witness, said = first if first[1].found == "existing" and last[1].at_base != "right" else last
    return witness, said.found


def _is_new_only_by_raising(tried: Tried[Said]) -> bool:
    witness, found = gravest_form(tried)
    return witness is not None and blocks(witness, found) and tried.answers[-1][1].at_base == "raises"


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

    def _try_on_both(self, witnesses: list[Witness], *, base_ran_the_case: bool) -> list[Said]:
        return [
            Said(confirmation(at_head, at_base, base_ran_the_case=base_ran_the_case), at_base)
            for at_head, at_base in ask_in_turn(self.head, self.base, witnesses, self.host)
        ]

    def _keep(self, suspect: Suspect, tried: Tried[Said], own: SubjectResults) -> None:
        name, rule, origin = suspect.subject, suspect.result.rule, self.origin_of(suspect.subject, suspect.result)
        witness, found = gravest_form(tried)
        if found == "unanswered":
            self._unanswered[name] = ": ".join(filter(None, [f"real ranks gave no answer about {rule}", tried.failure]))
        at_base = own.base.results.get(suspect.result.id)
        if found == "existing" and at_base and at_base.status == "incorrect":
            return  # The base's own results list it, under the base's rule.
        if witness is None:
            made = finding(name, origin, "unconfirmed", rule, "new", tried.failure or DID_NOT_RECUR)
        else:
            if found == "new" and only_exposes_a_stale_key(witness, suspect.result.id, own.base.results):
                witness = replace(witness, excuse="the op's cache key is already incomplete at the base")
            change: Novelty = "existing" if found == "existing" else "new"
            made = fault(name, origin, witness, change, confirmed=found in ("new", "existing"))
            made = replace(made, blocking=blocks(witness, found))
            if is_the_rules_doing(suspect) and not origin.is_one_edit:
                made = with_own_cause(made, self._gravest.values())
        known = self._gravest.get((name, rule), made)
        self._gravest[name, rule] = max(
            known, made, key=lambda f: (f.blocking, f.kind == "incorrect", f.change == "new")
        )

    def _try(
        self, suspects: list[Suspect], results: Mapping[str, SubjectResults], shrinking: Collection[Suspect]
    ) -> dict[Suspect, Tried[Said]]:
        tried: dict[Suspect, Tried[Said]] = {}
        for base_ran in (True, False):
            if some := [own for own in suspects if _base_ran(own, results[own.subject]) == base_ran]:
                ask = functools.partial(self._try_on_both, base_ran_the_case=base_ran)
                tried |= shrink_and_try(self.head, some, self.host, shrinking=shrinking, ask=ask, until=Said("new"))
        return tried

    def _look_into(self, suspects: list[Suspect], results: Mapping[str, SubjectResults]) -> None:
        best = worth_shrinking(suspects)[:SHRUNK_PER_ROUND]
        tried = self._try(suspects, results, best)
        faulty = {own.subject for own in tried if gravest_form(tried[own])[1] == "existing"}
        faulty |= {name for (name, _), found in self._gravest.items() if found.change == "existing"}
        faulty |= {name for name, own in results.items() if own.wrong and wrong_by_rule(own.base.results.values())}
        # Where the base has faults, only a smaller form can tell whether one that it merely refused is among them.
        doubtful = [s for s in tried if s not in best and s.subject in faulty and _is_new_only_by_raising(tried[s])]
        for suspect, own in (tried | self._try(doubtful, results, doubtful)).items():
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
