"""The faults that are not a change's doing: those of one tree, and in a diff those that remain or are fixed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardbot.review.findings.causes import with_own_cause
from shardbot.review.findings.faults import (
    DID_NOT_RECUR,
    SHRUNK_PER_ROUND,
    Faults,
    is_the_rules_doing,
    worth_shrinking,
)
from shardbot.review.findings.rows import fault, finding
from shardbot.review.planning.subjects import Origin
from shardbot.review.running.real_ranks import Suspect, Tried, ask_in_turn, ask_real_ranks, shrink_and_try
from shardbot.review.running.results import SubjectResults
from shardbot.runner.host import Host
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.confirming import suspects_among
from shardbot_validator.protocol.report.findings import Novelty
from shardbot_validator.protocol.results import Answer, CaseResult, Witness


def _suspects_among(results: Iterable[CaseResult], own: SubjectResults) -> Iterator[Suspect]:
    return (Suspect(best, own.wrong[best.id]) for best in suspects_among(results))


Answers = tuple[Answer, Answer | None]
"""Of the tree that a fault is written up on, and of the other one if that was asked."""


@dataclass(kw_only=True)
class _KnownFaults:
    origin_of: Callable[[str], Origin]
    host: Host
    faults: Faults = field(default_factory=Faults)

    def _tried(
        self, trees: Sequence[Validator], suspects: list[Suspect], shrinking: list[Suspect], goal: Answers
    ) -> dict[Suspect, Tried[Answers]]:
        def ask(witnesses: list[Witness]) -> list[Answers]:
            if trees[1:]:
                return ask_in_turn(trees[0], trees[1], witnesses, self.host)
            return [(answer, None) for answer in ask_real_ranks(trees[0], witnesses, self.host)]

        if not suspects:
            return {}
        return shrink_and_try(trees[0], suspects, self.host, shrinking=shrinking, ask=ask, until=goal)

    def add(
        self,
        trees: Sequence[Validator],
        suspects: list[Suspect],
        change: Novelty | None,
        *,
        most_shrunk: int | None,
        on_the_other: Answer | None = None,
    ) -> list[Suspect]:
        """Writes each up on the first tree. A second must answer `on_the_other`: gives back those where it does not."""
        goal: Answers = "mismatch", on_the_other
        given_back = []
        in_order = sorted(suspects, key=lambda own: own.result.rule.mesh_dims)
        for suspect, tried in self._tried(trees, in_order, worth_shrinking(suspects)[:most_shrunk], goal).items():
            name, rule, origin = suspect.subject, suspect.result.rule, self.origin_of(suspect.subject)
            witness, answers = tried.answers[-1] if tried.answers else (None, (None, None))
            failure = f"real ranks gave no answer about {rule}" if answers[0] == "none" else tried.failure
            if failure and change is None:
                self.faults.unanswered.setdefault(name, failure)
            if witness and answers == goal:
                made = fault(name, origin, witness, change, confirmed=True)
                made = with_own_cause(made, self.faults.findings) if is_the_rules_doing(suspect) else made
            elif on_the_other:
                given_back.append(suspect)
                continue
            elif witness:
                made = fault(name, origin, tried.answers[0][0], change, confirmed=False)
            else:
                made = finding(name, origin, "unconfirmed", rule, change, failure or DID_NOT_RECUR)
            self.faults.findings.append(made)
        return given_back


def known_faults(
    trees: Sequence[Validator],
    results: Mapping[str, SubjectResults],
    origin_of: Callable[[str], Origin],
    host: Host,
    *,
    edited: Collection[str] = (),
) -> Faults:
    """The first tree's own faults. In a diff each is existing or fixed, and `edited` has the ops whose rule changed."""
    known = _KnownFaults(origin_of=origin_of, host=host)
    if not trees[1:]:
        suspects = [s for own in results.values() for s in _suspects_among(own.head.results.values(), own)]
        known.add(trees, suspects, None, most_shrunk=None)
        return known.faults
    base, head = trees
    fixed, left, untouched = list[Suspect](), list[Suspect](), list[Suspect]()
    for name, own in results.items():
        # A case that now raises is neither fixed nor still wrong.
        wrong = [(r, own.head.results.get(r.id, r)) for r in own.base.results.values() if r.status == "incorrect"]
        fixed += _suspects_among((before for before, now in wrong if now.is_right), own)
        if name in edited:
            left += _suspects_among((now for _, now in wrong), own)
        else:
            untouched += _suspects_among((before for before, now in wrong if now.status == "incorrect"), own)
    known.add([base, head], fixed, "fixed", most_shrunk=SHRUNK_PER_ROUND, on_the_other="right")
    # What the head gets wrong in such a case may be a new fault, which must not be listed as the base's.
    for suspect in known.add([head, base], left, "existing", most_shrunk=SHRUNK_PER_ROUND, on_the_other="mismatch"):
        untouched.append(Suspect(results[suspect.subject].base.results[suspect.result.id], suspect.case))
    known.add([base], untouched, "existing", most_shrunk=0)
    return known.faults
