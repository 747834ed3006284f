"""Takes the cases that the simulation flags on one tree through shrinking, and then to real ranks."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardbot.runner.host import Host
from shardbot.runner.pool import each_done
from shardbot.runner.server import TaskFailed
from shardbot.runner.validator import Validator
from shardbot_validator.protocol.confirming import try_each_form
from shardbot_validator.protocol.results import RAISES, Answer, CaseResult, Cases, Symptom, Witness
from shardbot_validator.protocol.subjects import OPERATIONS, is_op
from shardbot_validator.protocol.tasks import Confirm, WriteUp

T = TypeVar("T")
_SHRINKING_MILLISECONDS = 12_000
_MOST_TRIES = 40
_PER_TASK = 48


@dataclass(frozen=True, eq=False)
class Suspect:
    """A case that the simulation finds incorrect, or to have lost its rule."""

    result: CaseResult
    case: Cases

    @property
    def subject(self) -> str:
        return self.case.subject


@dataclass(frozen=True)
class Tried(Generic[T]):
    answers: list[tuple[Witness, T]]
    """About its smallest form, then about itself. Empty if it did not recur."""
    failure: str | None = None
    """Why it could not be written up."""


def _kind(cases: Cases) -> tuple[str, str]:
    """One process serves ops, or one other subject."""
    return cases.device, "" if is_op(cases.subject) else cases.subject


def _in_tasks(items: Sequence[T], kind: Callable[[T], tuple[str, ...]], size: int) -> list[tuple[T, ...]]:
    groups = (list(group) for _, group in itertools.groupby(sorted(items, key=kind), key=kind))
    return [tuple(group[start : start + size]) for group in groups for start in range(0, len(group), size)]


def _shrinking_tries(suspect: Suspect) -> int:
    if suspect.case.device == "cuda":  # Smaller calls may be invalid, which a GPU cannot bear.
        return 0
    workload = OPERATIONS.get(suspect.subject)
    return min(_MOST_TRIES, _SHRINKING_MILLISECONDS // workload.milliseconds) if workload else _MOST_TRIES


def shrink_and_try(
    validator: Validator,
    suspects: Sequence[Suspect],
    host: Host,
    *,
    shrinking: Collection[Suspect],
    ask: Callable[[list[Witness]], Sequence[T]],
    until: T,
) -> dict[Suspect, Tried[T]]:
    """Writes each suspect up on one tree, and `ask`s about its forms."""
    forms: dict[Suspect, list[Witness]] = {suspect: [] for suspect in suspects}
    failures: dict[Suspect, str] = {}

    def write_up(some: tuple[Suspect, ...]) -> None:
        batch = [(own.case, _shrinking_tries(own) if own in shrinking else 0) for own in some]
        try:
            written = validator.run(WriteUp(batch, validator.speed_ups, some[0].result.status), some[0].case.device)
            forms.update(zip(some, written, strict=True))
        except (TaskFailed, ValueError) as failure:
            failures.update(dict.fromkeys(some, f"it could not be written up: {failure}"))

    tasks = _in_tasks(suspects, lambda own: (*_kind(own.case), own.result.status), _PER_TASK // 2)
    list(each_done(write_up, tasks, "Shrinking", host))
    answers = try_each_form(list(forms.values()), ask, until=until)
    return {suspect: Tried(own, failures.get(suspect)) for suspect, own in zip(forms, answers, strict=True)}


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


def ask_in_turn(
    first: Validator, second: Validator, witnesses: Sequence[Witness], host: Host
) -> list[tuple[Answer, Answer | None]]:
    """The second tree is asked only about what shows its symptom on the first."""
    answers = ask_real_ranks(first, witnesses, host)
    shown = [at for at, own in enumerate(witnesses) if answers[at] == answer_that_shows(own.symptom)]
    others = dict(zip(shown, ask_real_ranks(second, [witnesses[at] for at in shown], host), strict=True))
    return [(answer, others.get(at)) for at, answer in enumerate(answers)]


def answer_that_shows(symptom: Symptom) -> Answer:
    return "raises" if symptom.problem == RAISES else "mismatch"
