"""Picks, from the trees' decisions, the cases whose values are worth running.

Many placements of one call end in the same kernel on the same pieces, and one of them tells as much as all. Where both
trees decide alike and carry the decision out with the same code, they give the same result.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from shardbot.review.planning.budget import ENOUGH_FOR_A_REPORT
from shardbot.review.planning.target import Target
from shardbot.review.running.results import SubjectResults
from shardbot_validator.protocol.results import Decided, Decision

_ALIKE_FOR_EACH_ROW, _ALIKE_FOR_ALL_ROWS = 24, 4 * ENOUGH_FOR_A_REPORT
"""Of the cases that both trees decide alike: what any op may run, and what the first ops share beyond that."""


@dataclass
class Picked:
    """Ids of cases."""

    on_both: set[str] = field(default_factory=set)
    at_head: set[str] = field(default_factory=set)
    """The base has decided the same."""


class Sieve:
    def __init__(self) -> None:
        self._kernels: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._moves: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
        self._paths = Counter[object]()
        self._alike_run = Counter[str]()

    def _repeats(self, subject: str, name: str, head: Decision, base: Decision) -> str | None:
        """The earlier case that moved its inputs in the same way, if its kernels have run too."""
        kernels, move = (head.kernels, base.kernels), (head.move, base.move)
        has_run = not any(kernels) or kernels in self._kernels[subject]
        self._kernels[subject].add(kernels)
        first = self._moves[subject].setdefault(move, name) if any(move) else name
        return first if has_run and first != name else None

    def _samples_its_path(self, head: Decision, base: Decision) -> bool:
        """The 1st, 2nd, 4th and so on through the edited code. A run shows that nothing but the decision came of it."""
        path = tuple(head.watched), tuple(base.watched), bool(head.kernels)
        self._paths[path] += 1
        return bool(head.watched or base.watched) and self._paths[path].bit_count() == 1

    def _for_the_report(self, target: Target, alike: list[str]) -> set[str]:
        """They show what the change leaves alone, and which faults and missing rules the op still has."""
        if not target.trusts_decisions:
            return set(alike)
        run = self._alike_run[target.subject.name]
        shared = min(ENOUGH_FOR_A_REPORT - run, _ALIKE_FOR_ALL_ROWS - self._alike_run.total())
        chosen = alike[: max(0, shared, _ALIKE_FOR_EACH_ROW - run)]
        self._alike_run[target.subject.name] += len(chosen)
        return set(chosen)

    def pick(self, target: Target, at_head: Decided, at_base: Decided, own: SubjectResults) -> Picked:
        """Also notes in `own` what the decisions show."""
        picked, subject = Picked(), target.subject.name
        digests = {name: (it.digest, at_base.by_case.get(name, it).digest) for name, it in at_head.by_case.items()}
        own.decides_differently |= any(after != before for after, before in digests.values() if after and before)
        alike = [name for name, (after, before) in digests.items() if after and after == before]
        reported = self._for_the_report(target, alike) if target.runs_values or own.decides_differently else set()
        for name, head in sorted(at_head.by_case.items(), key=lambda item: (bool(item[1].move), item[0])):
            base = at_base.by_case.get(name, Decision())
            own.asked_lines.update(head.watched)
            if not (head.digest and base.digest):
                picked.on_both.add(name)
                continue
            differs = head.digest != base.digest
            if not differs and self._samples_its_path(head, base):
                picked.on_both.add(name)
            elif not (differs or name in reported or (target.required_by and not self._kernels[subject])):
                own.decided_alike |= bool(head.kernels)
            elif first := self._repeats(subject, name, head, base):
                own.stands_for[name] = first
            else:
                (picked.on_both if differs else picked.at_head).add(name)
        own.settled += len(at_head.by_case) - len(picked.on_both) - len(picked.at_head)
        return picked
