"""Chooses the tests that a change can flip, likeliest first."""

import random
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shardbot.xfails.suite import GeneratedTest, Index, Listing, Mode, Outcome

_HOW: dict[Mode, str] = {"eager": "", "compiled": " under compile", "backward": " in its backward"}


@dataclass(frozen=True)
class Choice:
    test: str
    why: str
    targeted: bool = True
    """False where nothing singles the test out from the rest of its class."""


@dataclass(frozen=True)
class Reach:
    """Which ops each test sends to DTensor."""

    index: Index
    ops_with_strategy: Collection[str]
    scouts: Mapping[str, tuple[str, Outcome]] = field(default_factory=dict)
    """For each family, one simple OpInfo and a real run of its test. It shows what the family adds to an op."""

    def of(self, test: GeneratedTest) -> dict[str, str]:
        """Each op that the test's OpInfo reaches, nearest first, with a phrase that says how."""
        _, scout = self.scouts.get(test.family, ("", None))
        modes = {"eager", *scout.reached} if scout and scout.status == "passed" and scout.reached else _HOW
        return self._closure(test.op, modes)

    def of_harness(self, family: str) -> set[str]:
        """The ops that a family's tests run around any OpInfo, such as the sum before a backward pass."""
        if family not in self.scouts:
            return set()
        op, scout = self.scouts[family]
        return {reached for ops in scout.reached.values() for reached in ops} - self._closure(op, _HOW).keys()

    def _closure(self, opinfo: str, modes: Collection[str]) -> dict[str, str]:
        calls = self.index.opinfos[opinfo].calls
        reached: dict[str, str] = {}
        for mode, how in _HOW.items():
            pending = [(op, op) for op in calls.get(mode, ()) if mode in modes]
            for op, outermost in pending:
                if op in reached:
                    continue
                through = f"reaches {op} through the decomposition of {outermost}"
                reached[op] = (f"calls {op}" if op == outermost else through) + how
                if op not in self.ops_with_strategy:
                    pending += [(inner, outermost) for inner in sorted(self.index.decompositions.get(op, ()))]
        return reached


def choose_scouts(listing: Listing, index: Index) -> list[str]:
    """For each family, an unmarked test of an OpInfo that has few samples and is one differentiable op."""
    ranked = sorted(
        (found.sample_count, test.op.lower().replace("_", "~"), name)
        for name, test in listing.tests.items()
        if test.mark is None and (found := index.opinfos.get(test.op)) and found.calls.get("backward")
        if len(calls := found.calls.get("eager", [])) == 1 and calls[0] in listing.ops_with_strategy
    )
    return list({listing.tests[name].family: name for *_, name in reversed(ranked)}.values())


def choose(
    head: Listing,
    base: Listing,
    reach: Reach,
    affected: Mapping[str, str],
    *,
    changed_opinfos: Collection[str] = (),
    seed: int = 0,
) -> list[Choice]:
    """`affected` says why each op is affected, likeliest first, and under `*` why any may be."""
    reasons = {reason: place for place, reason in enumerate(dict.fromkeys(affected.values()))}
    harness = {
        family: sorted(reach.of_harness(family) & affected.keys()) for family in {t.family for t in head.tests.values()}
    }
    ranked: list[tuple[tuple[int, bool, int, int], Choice]] = []
    others = []
    for name, test in head.tests.items():
        before = base.tests.get(name)
        reached = reach.of(test) if test.op in reach.index.opinfos else {}
        hit = min((op for op in reached if op in affected), key=lambda op: reasons[affected[op]], default=None)
        # An xfail is cheap until it flips, and an OpInfo that reaches little else is likely the op's own.
        order = (test.mark is None, reasons[affected[hit]] if hit else 0, len(reached))
        if test.mark == "skip":
            continue
        if before and before.mark != test.mark:
            why = f"its {before.mark} mark was removed" if test.mark is None else "it is newly marked xfail"
            ranked.append(((0, *order), Choice(name, why)))
        elif not test.op:
            continue
        elif hit:
            ranked.append(((1, *order), Choice(name, f"{reached[hit]} ({affected[hit]})")))
        elif not base.tests:
            others.append(Choice(name, "the base has no such tests", targeted=False))
        elif before is None or test.op in changed_opinfos:
            ranked.append(((2, *order), Choice(name, "its OpInfo changed" if before else "it is a new test")))
        elif "*" in affected:
            others.append(Choice(name, affected["*"], targeted=False))
        elif harness[test.family]:
            others.append(Choice(name, f"its class calls {harness[test.family][0]} in every test", targeted=False))
        elif affected and test.op not in reach.index.opinfos:
            others.append(Choice(name, "what its OpInfo calls could not be recorded", targeted=False))
    return [choice for _, choice in sorted(ranked, key=lambda pair: pair[0])] + _spread(others, head, seed)


def _spread(choices: list[Choice], listing: Listing, seed: int) -> list[Choice]:
    """In turn from the marked and the unmarked tests of each family, so that any first few are a fair sample."""
    shuffled = random.Random(seed).sample(choices, len(choices))
    taken: Counter[object] = Counter()

    def turn(choice: Choice) -> int:
        test = listing.tests[choice.test]
        taken[test.family, test.mark] += 1
        return taken[test.family, test.mark]

    return sorted(shuffled, key=turn)
