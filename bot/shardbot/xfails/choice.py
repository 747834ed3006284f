"""Chooses the tests that a change can flip, likeliest first."""

import enum
import random
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shardbot.xfails.controls import Control
from shardbot_validator.protocol.xfails import GeneratedTest, Index, Listing, Mode

_HOW: dict[Mode, str] = {"eager": "", "compiled": " under compile", "backward": " in its backward"}


@dataclass(frozen=True)
class Choice:
    test: str
    why: str
    targeted: bool = True
    """False where nothing singles the test out from the rest of its class."""


class _Cause(enum.IntEnum):
    MARK_CHANGED = enum.auto()
    REACHES_AFFECTED_OP = enum.auto()
    TEST_CHANGED = enum.auto()
    REACH_UNKNOWN = enum.auto()


@dataclass(frozen=True, order=True)
class _Turn:
    """When a targeted test runs. Lower is sooner, field by field."""

    cause: _Cause
    unmarked: bool
    """An xfail is cheap until it flips."""
    op_unlikeliness: int
    ops_reached: int
    """An OpInfo that reaches little else is likely the affected op's own."""


@dataclass(frozen=True)
class Reach:
    """Which ops each test sends to DTensor."""

    index: Index
    ops_with_strategy: Collection[str]
    controls: Mapping[str, Control] = field(default_factory=dict)

    def of(self, test: GeneratedTest) -> dict[str, str]:
        """Each op that the test's OpInfo reaches, nearest first, with a phrase that says how."""
        traced = self._traced(test.family)
        return self._closure(test.op, {"eager", *traced.result.reached} if traced else _HOW)

    def of_harness(self, family: str) -> set[str] | None:
        """The ops that a family's tests run around any OpInfo, such as the sum before a backward pass, if known."""
        if not (traced := self._traced(family)):
            return None
        return {op for ops in traced.result.reached.values() for op in ops} - self._closure(traced.op, _HOW).keys()

    def _traced(self, family: str) -> Control | None:
        control = self.controls.get(family)
        return control if control and control.result.status == "passed" and control.result.reached else None

    def _closure(self, opinfo: str, modes: Collection[str]) -> dict[str, str]:
        calls = self.index.opinfos[opinfo].calls if opinfo in self.index.opinfos else {}
        reached: dict[str, str] = {}
        for mode, how in _HOW.items():
            pending = [(op, op) for op in calls.get(mode, ()) if mode in modes]
            for op, outermost in pending:
                if op in reached:
                    continue
                through = f"reaches {op} through the decomposition of {outermost}"
                reached[op] = (f"calls {op}" if op == outermost else through) + how
                if op not in self.ops_with_strategy:
                    pending += [(inner, outermost) for inner in self.index.decompositions.get(op, ())]
        return reached


def choose(
    head: Listing,
    base: Listing,
    reach: Reach,
    affected: Mapping[str, str],
    *,
    any_op: str | None = None,
    changed_opinfos: Collection[str] = (),
    seed: int = 0,
) -> list[Choice]:
    """`affected` says why each op is affected, likeliest first, and `any_op` why any other may be."""
    places = {reason: place for place, reason in enumerate(dict.fromkeys(affected.values()))}
    families = {test.family for test in head.tests.values()}
    why_sampled = {family: any_op or _why_whole_class(reach.of_harness(family), affected) for family in families}
    turns: dict[Choice, _Turn] = {}
    sampled = []
    for name, test in head.tests.items():
        if test.mark == "skip":
            continue
        before, reached = base.tests.get(name), reach.of(test)
        hit = min((op for op in reached if op in affected), key=lambda op: places[affected[op]], default=None)
        if before and before.mark != test.mark:
            why = f"its {before.mark} mark was removed" if test.mark is None else "it is newly marked xfail"
            cause = _Cause.MARK_CHANGED
        elif not test.op:
            continue
        elif hit:
            cause, why = _Cause.REACHES_AFFECTED_OP, f"{reached[hit]} ({affected[hit]})"
        elif base.tests and (before is None or test.op in changed_opinfos):
            cause, why = _Cause.TEST_CHANGED, "its OpInfo changed" if before else "it is a new test"
        elif affected and test.op not in reach.index.opinfos:
            cause, why = _Cause.REACH_UNKNOWN, "what its OpInfo calls could not be recorded"
        else:
            if reason := why_sampled[test.family] if base.tests else "the base has no such tests":
                sampled.append(Choice(name, reason, targeted=False))
            continue
        turns[Choice(name, why)] = _Turn(cause, test.mark is None, places[affected[hit]] if hit else 0, len(reached))
    return sorted(turns, key=turns.__getitem__) + _spread(sampled, head, seed)


def _why_whole_class(harness: set[str] | None, affected: Collection[str]) -> str | None:
    if harness is None:
        return "what its class calls around each op is not known" if affected else None
    return next((f"its class calls {op} in every test" for op in affected if op in harness), None)


def _spread(choices: list[Choice], listing: Listing, seed: int) -> list[Choice]:
    """In turn from the marked and the unmarked tests of each family, so that any first few are a fair sample."""
    shuffled = random.Random(seed).sample(choices, len(choices))
    taken: Counter[object] = Counter()

    def round_of(choice: Choice) -> int:
        test = listing.tests[choice.test]
        taken[test.family, test.mark] += 1
        return taken[test.family, test.mark]

    return sorted(shuffled, key=round_of)
