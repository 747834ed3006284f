"""Lines up the runs' notes of one step: which tensor on each rank stands for which of the one rank's."""

import contextlib
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardbot_validator.tracing.parity.comparing import Comparison, Rounding
from shardbot_validator.tracing.parity.notes import Call, Kept, Step, Store, stored_of
from shardbot_validator.tracing.pieces import NotCompared

_SAMPLED = 8
_BY_PARAMETER = ("initial", "after_backward", "gradients", "updated", "rates")

_Calls = dict[tuple[str, bool], list[Call]]


def module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _new_paths(one: dict[str, Kept], own: dict[str, Kept]) -> dict[str, str]:
    """For each module whose weights the one rank has under another path, and only there."""
    names = defaultdict(list)
    for name, kept in one.items():
        names[stored_of(kept)].append(name)
    paths = {}
    for name, kept in own.items():
        if stored_of(kept) and len(found := names[stored_of(kept)]) == 1 and found[0] != name:
            old, new = module_of(name).split("."), module_of(found[0]).split(".")
            paths[".".join(old)] = ".".join(new)
            while old[1:] and new[1:] and old[-1] == new[-1]:  # The modules around it have moved too.
                old, new = old[:-1], new[:-1]
                paths[".".join(old)] = ".".join(new)
    return paths


def rename_as_on_one_rank(one: list[Step], steps: list[Step]) -> None:
    """A rank that holds some of the experts or layers may number them from 0."""
    wanted, own = ({name: kept for step in run for name, kept in step.initial.items()} for run in (one, steps))
    if wanted.keys() <= own.keys() or not (paths := _new_paths(wanted, own)):
        return

    def renamed(path: str) -> str:
        old = max((old for old in paths if f"{path}.".startswith(f"{old}.")), key=len, default=None)
        return path if old is None else (paths[old] + path.removeprefix(old)).lstrip(".")

    for step in steps:
        for call in step.calls:
            call.path = renamed(call.path)
        for table in _BY_PARAMETER:
            setattr(step, table, {renamed(name): value for name, value in getattr(step, table).items()})


def _by_module(step: Step) -> _Calls:
    calls = defaultdict(list)
    for call in step.calls:
        calls[call.path, call.is_training].append(call)
    return calls


@dataclass(frozen=True)
class Paired:
    """One step of each run. Its methods raise NotCompared."""

    store: Store
    one: Step
    ranks: list[Step]
    nudged: list[Step]
    epsilon: float
    """Of a type that only the several ranks compute in."""

    @functools.cached_property
    def _calls(self) -> tuple[_Calls, list[_Calls], list[_Calls]]:
        return _by_module(self.one), list(map(_by_module, self.ranks)), list(map(_by_module, self.nudged))

    @functools.cached_property
    def _rounding(self) -> Rounding:
        shares = []
        for name in list(self.one.after_backward)[-_SAMPLED:] if self.nudged else ():
            with contextlib.suppress(NotCompared):
                nudged = [[step.after_backward.get(name)] for step in self.nudged]
                compared = Comparison(self.store, [self.one.after_backward[name]], {}, nudged)
                shares += [compared.noise / compared.scale] if compared.scale else []
        return Rounding(self.epsilon, statistics.median_low(shares or [0]))

    def _compared(
        self,
        one: list[Kept],
        ranks: Iterable[list[Kept]],
        nudged: Iterable[list[Kept]],
        before: Kept = None,
    ) -> Comparison:
        if not (several := {rank: kept for rank, kept in enumerate(ranks) if kept}):
            raise NotCompared("only the run on one rank has it")
        return Comparison(self.store, one, several, list(nudged), self._rounding, before)

    def parameter(self, table: str, name: str, before: Kept = None) -> Comparison:
        """`table` is one of a step's."""

        def of(step: Step) -> list[Kept]:
            return [getattr(step, table)[name]] if name in getattr(step, table) else []

        return self._compared(of(self.one), map(of, self.ranks), map(of, self.nudged), before)

    def loss(self) -> Comparison:
        if any(len(step.losses) != 1 for step in (self.one, *self.ranks)):
            raise NotCompared("the step has several")
        return self._compared(self.one.losses, (s.losses for s in self.ranks), (s.losses for s in self.nudged))

    def calls_like(self, call: Call) -> list[list[Call]]:
        """Of the same module, on each rank."""
        return [own.get((call.path, call.is_training), []) for own in self._calls[1]]

    def tensor_of(self, call: Call, side: str, name: str) -> list[Comparison]:
        """Of this call, and then of all the module's calls end to end: the runs may cut other micro-batches."""
        key, (one, _, nudged) = (call.path, call.is_training), self._calls
        index = next(index for index, own in enumerate(one[key]) if own is call)

        def compared(choose: Callable[[list[Call]], list[Call]]) -> Comparison:
            def of(calls: list[Call]) -> list[Kept]:
                return [getattr(own, side)[name] for own in choose(calls) if name in getattr(own, side)]

            return self._compared(
                of(one[key]), map(of, self.calls_like(call)), (of(own.get(key, [])) for own in nudged)
            )

        counts = {len(calls) for calls in self.calls_like(call)} - {0}
        alone = [compared(lambda calls: calls[index : index + 1])] if counts <= {len(one[key])} else []
        return alone if alone and len(one[key]) == 1 else [*alone, compared(list)]
