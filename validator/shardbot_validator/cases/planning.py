"""Plans are made once, on the build's plain ops, and travel as data: both trees run the very same cases."""

import itertools
import random
from collections.abc import Iterable, Iterator

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.case import OpCase, load_op_cases
from shardbot_validator.cases.ops.placing import op_cases
from shardbot_validator.cases.ops.selection import Selector
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.stand_ins import standing_in
from shardbot_validator.cases.subjects import RECIPES
from shardbot_validator.internals.ops import overload
from shardbot_validator.protocol.results import Cases, Json, Plan
from shardbot_validator.protocol.scope import Device, Scope
from shardbot_validator.protocol.subjects import is_op


def prepare() -> None:
    """For a server that only plans."""
    torch.set_num_threads(1)


def load(cases: Cases) -> list[Case]:
    if is_op(cases.subject):
        return list(load_op_cases(cases))
    return [RECIPES[cases.subject].load(case) for case in cases.cases]


def store(subject: str, cases: Iterable[Case], device: Device = "cpu") -> Cases:
    return Cases(subject=subject, device=device).with_others(*(case.stored() for case in cases))


def _distinct(cases: Iterable[Case]) -> Iterator[Case]:
    seen = set()
    for case in cases:
        if case.id not in seen:
            seen.add(case.id)
            yield case


def _input_names(cases: list[Case]) -> list[str]:
    calls = (case.program.call for case in cases if isinstance(case, OpCase))
    names = sorted({tuple(name for name, _ in call.named_tensors) for call in calls}, key=len)
    return list(names[-1]) if names and all(own == names[-1][: len(own)] for own in names) else []


def _plan(subject: str, count: int, recorded: list[Json], scope: Scope, device: Device) -> Plan:
    selector = None
    if is_op(subject):
        selector = Selector(overload(subject), list(map(Call.from_json, recorded)), scope, device)
    with standing_in(subject):
        stream = _distinct(op_cases(selector, scope)) if selector else RECIPES[subject].cases(scope)
        cases = list(itertools.islice(stream, count))
    why_empty = None if cases else selector.why_empty if selector else "no case fits the world size"
    stored, names = store(subject, cases, device), _input_names(cases)
    return Plan(cases=stored, is_whole=len(cases) < count, why_empty=why_empty, input_names=names)


def plan(counts: dict[str, int], recorded: dict[str, list[Json]], scope: Scope, device: Device) -> dict[str, Plan]:
    return {name: _plan(name, count, recorded.get(name, []), scope, device) for name, count in counts.items()}


def mutate(near: Cases, count: int, seed: int) -> Cases:
    rng, parents = random.Random(seed), load(near)
    tries = (rng.choice(parents).neighbour(rng) for _ in range(4 * count))
    with standing_in(near.subject):
        return store(near.subject, itertools.islice(_distinct(filter(None, tries)), count))
