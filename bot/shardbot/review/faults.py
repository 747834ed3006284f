"""Takes the cases that the simulation flags on one tree through shrinking, and then to real ranks."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed, surviving_crashes
from shardbot.runner.validator import Validator
from shardbot_validator.results import Answer, CaseResult, Cases, Witness
from shardbot_validator.subjects import OPERATIONS, is_op
from shardbot_validator.tasks import Confirm, WriteUp

T = TypeVar("T")
_SHRINKING_MILLISECONDS = 12_000
_MOST_TRIES = 40
_PER_TASK = 48


@dataclass(eq=False)
class Suspect:
    """The best case of one rule that the simulation finds incorrect."""

    result: CaseResult
    case: Cases
    is_shrunk: bool = False
    forms: list[Witness] = field(default_factory=list)
    """Its smallest form, then itself. Empty if it did not recur."""
    failure: str | None = None
    """Why it could not be written up or tried."""

    @property
    def subject(self) -> str:
        return self.case.subject


def best_first(results: Iterable[CaseResult]) -> dict[str, list[CaseResult]]:
    """The incorrect cases of each rule. The best example comes first, and so does the rule that has it."""
    rules = defaultdict(list)
    wrong = (result for result in results if result.status == "incorrect")
    for result in sorted(wrong, key=lambda result: (bool(result.needs or result.excuse), result.size, result.id)):
        rules[result.rule].append(result)
    return dict(rules)


def is_implied(rule: str, rules: Collection[str]) -> bool:
    """Whether a rule on several mesh dims is one of `rules` on one of them."""
    dims = max((placements.count(", ") + 1 for placements in re.findall(r"\[(.*?)\]", rule)), default=0)
    on_each = (re.sub(r"\[(.*?)\]", lambda found: found[1].split(", ")[dim - dims], rule) for dim in range(dims))  # noqa: B023
    return any(own in rules for own in on_each)


def _kind(cases: Cases) -> tuple[str, str]:
    """One process serves ops, or one other subject."""
    return cases.device, "" if is_op(cases.subject) else cases.subject


def _in_tasks(items: Sequence[T], kind: Callable[[T], tuple[str, str]], size: int) -> list[tuple[T, ...]]:
    groups = (list(group) for _, group in itertools.groupby(sorted(items, key=kind), key=kind))
    return [tuple(group[start : start + size]) for group in groups for start in range(0, len(group), size)]


def _tries(suspect: Suspect) -> int:
    if not suspect.is_shrunk or suspect.case.device == "cuda":  # Smaller calls may be invalid, which a GPU cannot bear.
        return 0
    workload = OPERATIONS.get(suspect.subject)
    return min(_MOST_TRIES, _SHRINKING_MILLISECONDS // workload.milliseconds) if workload else _MOST_TRIES


def write_up(validator: Validator, suspects: Sequence[Suspect], host: Host) -> None:
    def write(own: tuple[Suspect, ...]) -> None:
        task = WriteUp([(suspect.case, _tries(suspect)) for suspect in own], validator.speed_ups, [])
        try:
            written = surviving_crashes(
                lambda crashing: validator.run(replace(task, crashing=crashing), own[0].case.device)
            )
            for suspect, forms in zip(own, written, strict=True):
                suspect.forms = forms
        except (TaskFailed, ValueError) as failure:
            for suspect in own:
                suspect.failure = f"it could not be written up: {failure}"

    list(each_done(write, _in_tasks(suspects, lambda suspect: _kind(suspect.case), _PER_TASK // 2), "Shrinking", host))


def ask_real_ranks(validator: Validator, witnesses: Sequence[Witness], host: Host) -> list[Answer]:
    """A repro that dies, or ranks that cannot start, give the answer `none`."""

    def ask(positions: tuple[int, ...]) -> list[Answer]:
        faults = [(witnesses[at].case, witnesses[at].symptom) for at in positions]
        try:
            answers = validator.run(Confirm(faults), faults[0][0].device)
        except TaskFailed:
            answers = []
        return answers if len(answers) == len(positions) else ["none"] * len(positions)

    tasks = _in_tasks(range(len(witnesses)), lambda at: (witnesses[at].case.device, ""), _PER_TASK)
    answers: dict[int, Answer] = {}
    for positions, given in each_done(ask, tasks, "Confirming on real ranks", host):
        answers |= dict(zip(positions, given, strict=True))
    return [answers[position] for position in range(len(witnesses))]
