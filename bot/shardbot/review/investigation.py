"""Turns flagged cases into findings. Each claim about a tree is tried on that tree's real ranks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardbot.review.checking import Shown
from shardbot.review.comparison import Standing, blocks, is_the_bases_fault, only_exposes_a_stale_key, standing
from shardbot.review.faults import Suspect, ask_real_ranks, best_first, is_implied, write_up
from shardbot.review.findings import Cause, fault, finding
from shardbot.runner.host import Host
from shardbot.runner.validator import Validator
from shardbot_validator.report.rules import Finding, Novelty
from shardbot_validator.results import CaseResult, Witness

_SHRUNK_PER_SUBJECT = 3
_SHRUNK_PER_ROUND = 16
"""The best examples come first, and they are the ones that people read."""
_CASES_TRIED_PER_RULE = 3
_DID_NOT_RECUR = "it did not recur in the simulation"


def _shrink_the_best(suspects: list[Suspect], most: int) -> None:
    seen = Counter[str]()
    for suspect in suspects:
        seen[suspect.subject] += 1
        suspect.is_shrunk = seen[suspect.subject] <= _SHRUNK_PER_SUBJECT and (most := most - 1) >= 0


@dataclass(kw_only=True)
class NewFaults:
    """Looks into what is wrong at head and not in the same way at base, round by round."""

    head: Validator
    base: Validator
    host: Host
    cause_of: Callable[[str, CaseResult], Cause]
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    """The gravest so far for each subject and rule."""
    unanswered: dict[str, str] = field(default_factory=dict)
    _tried: dict[tuple[str, str], set[str]] = field(default_factory=dict)

    def _is_settled(self, name: str, result: CaseResult) -> bool:
        own = {
            rule: found
            for (subject, rule), found in self.findings.items()
            if subject == name and found.kind == "incorrect"
        }
        is_mild = bool(result.needs or result.excuse)
        settled = {rule for rule, found in own.items() if found.blocking or (is_mild and found.change == "new")}
        return result.rule in settled or is_implied(result.rule, settled)

    def _suspects(self, shown: Mapping[str, Shown], *, on_one_dim: bool) -> Iterator[Suspect]:
        for name, own in shown.items():
            differing = (r for r in own.head.results.values() if not is_the_bases_fault(r, own.base.results.get(r.id)))
            for rule, results in best_first(differing).items():
                tried = self._tried.setdefault((name, rule), set())
                # A case that the base gets right is the likeliest to be new.
                left = sorted(
                    (r for r in results if r.id not in tried),
                    key=lambda r: getattr(own.base.results.get(r.id), "status", "") == "incorrect",
                )
                could_block = bool(left) and not (left[0].needs or left[0].excuse)
                may_try = left and len(tried) < _CASES_TRIED_PER_RULE * (1 + could_block)
                if may_try and ("[" not in rule) == on_one_dim and not self._is_settled(name, left[0]):
                    tried.add(left[0].id)
                    yield Suspect(left[0], own.wrong[left[0].id])

    def _try_on_both(self, witnesses: list[Witness]) -> list[Standing]:
        at_head = ask_real_ranks(self.head, witnesses, self.host)
        shown = [witness for witness, answer in zip(witnesses, at_head, strict=True) if answer == "mismatch"]
        at_base = iter(ask_real_ranks(self.base, shown, self.host))
        return [standing(answer, next(at_base) if answer == "mismatch" else None) for answer in at_head]

    def _keep(self, suspect: Suspect, witness: Witness | None, found: Standing, own: Shown) -> None:
        name, rule, cause = suspect.subject, suspect.result.rule, self.cause_of(suspect.subject, suspect.result)
        if found == "unanswered":
            self.unanswered[name] = f"real ranks gave no answer about {rule}" + (
                f": {suspect.failure}" if suspect.failure else ""
            )
        at_base = own.base.results.get(suspect.result.id)
        if found == "existing" and at_base and at_base.status == "incorrect":
            return  # The base's own results list it, under the base's rule.
        if witness is None:
            made = finding(name, cause, "unconfirmed", rule, "new", suspect.failure or _DID_NOT_RECUR)
        else:
            if found == "new" and only_exposes_a_stale_key(witness, suspect.result.id, own.base.results):
                witness = replace(witness, excuse="the op's cache key is already incomplete at the base")
            change: Novelty = "existing" if found == "existing" else "new"
            made = fault(name, cause, witness, change, confirmed=found in ("new", "existing"))
            made = replace(made, blocking=blocks(witness, found))
        known = self.findings.get((name, rule))
        self.findings[name, rule] = max(
            filter(None, [known, made]), key=lambda f: (f.blocking, f.kind == "incorrect", f.change == "new")
        )

    def _look_into(self, suspects: list[Suspect], shown: Mapping[str, Shown]) -> None:
        suspects.sort(key=lambda suspect: (bool(suspect.result.needs or suspect.result.excuse), suspect.result.size))
        _shrink_the_best(suspects, _SHRUNK_PER_ROUND)
        write_up(self.head, suspects, self.host)
        best: dict[Suspect, tuple[Witness | None, Standing]] = {
            suspect: (None, "unanswered" if suspect.failure else "unconfirmed") for suspect in suspects
        }
        # The smallest form, then the case as it was: shrinking may have led the simulation astray, or to an old fault.
        for form in range(2):
            trying = [suspect for suspect in suspects if suspect.forms[form:] and best[suspect][1] != "new"]
            for suspect, found in zip(trying, self._try_on_both([s.forms[form] for s in trying]), strict=True):
                if form == 0 or found == "new" or best[suspect][1] != "existing":
                    best[suspect] = suspect.forms[form], found
        for suspect, (witness, found) in best.items():
            self._keep(suspect, witness, found, shown[suspect.subject])

    @property
    def blocking(self) -> int:
        return sum(found.blocking for found in self.findings.values())

    def investigate(self, shown: Mapping[str, Shown], *, fail_fast: bool) -> None:
        for on_one_dim in (True, False):
            while not (fail_fast and self.blocking) and (
                suspects := list(self._suspects(shown, on_one_dim=on_one_dim))
            ):
                suspects.sort(
                    key=lambda suspect: (bool(suspect.result.needs or suspect.result.excuse), suspect.result.size)
                )
                first, rest = (
                    (suspects[:_SHRUNK_PER_SUBJECT], suspects[_SHRUNK_PER_SUBJECT:]) if fail_fast else (suspects, [])
                )
                self._look_into(first, shown)
                if rest and not self.blocking:
                    self._look_into(rest, shown)


def _known_suspects(own: Shown, *, of_base: bool) -> Iterator[tuple[Suspect, Novelty | None]]:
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
        rules = best_first(results)
        grave = {rule for rule, cases in rules.items() if not (cases[0].needs or cases[0].excuse)}
        for rule, (best, *_) in rules.items():
            if not is_implied(rule, grave if rule in grave else rules):
                yield Suspect(best, own.wrong[best.id]), change


def known_faults(
    validator: Validator, shown: Mapping[str, Shown], cause_of: Callable[[str], Cause], host: Host, *, of_base: bool
) -> list[Finding]:
    """One tree's own faults: the head's in `validate`, and in a diff the base's, each existing or fixed."""
    changes = dict(pair for own in shown.values() for pair in _known_suspects(own, of_base=of_base))
    suspects = list(changes)
    _shrink_the_best([s for s in suspects if changes[s] != "existing"], _SHRUNK_PER_ROUND if of_base else len(suspects))
    write_up(validator, suspects, host)
    confirmed: dict[Suspect, Witness] = {}
    for form in range(2):
        trying = [suspect for suspect in suspects if suspect.forms[form:] and suspect not in confirmed]
        answers = ask_real_ranks(validator, [suspect.forms[form] for suspect in trying], host)
        for suspect, answer in zip(trying, answers, strict=True):
            confirmed |= {suspect: suspect.forms[form]} if answer == "mismatch" else {}
            suspect.failure = f"real ranks gave no answer about {suspect.result.rule}" if answer == "none" else None
    findings = []
    for suspect, change in changes.items():
        name, cause = suspect.subject, cause_of(suspect.subject)
        if suspect.failure and not of_base and suspect not in confirmed:
            shown[name].lost = shown[name].lost or suspect.failure
        if suspect.forms and (suspect in confirmed or change != "fixed"):
            findings.append(
                fault(name, cause, confirmed.get(suspect, suspect.forms[0]), change, confirmed=suspect in confirmed)
            )
        elif change != "fixed":
            findings.append(
                finding(name, cause, "unconfirmed", suspect.result.rule, change, suspect.failure or _DID_NOT_RECUR)
            )
    return findings
