"""An op's plan: its calls on meshes and placements, in an order that makes any start of it a fair sample."""

import itertools
import random
from collections.abc import Iterator

from shardbot_validator.cases.covering import Covering, in_turn
from shardbot_validator.cases.ops.attention import is_attention
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.ops.placer import OTHER_MESHES, Placer
from shardbot_validator.cases.ops.reshapes import reshape_cases
from shardbot_validator.cases.ops.selection import Chosen, Selector
from shardbot_validator.protocol.scope import Scope

_FIRST_PASS = 3
"""Each varied call gets this many cases before any gets more."""
_FIRST_PASS_OF_A_PAIR = 8
_AROUND_A_CALL = (
    Placer.written_through,
    Placer.after_another_op,
    Placer.laid_out,
    Placer.with_plain_scalars,
    Placer.warmed_otherwise,
)


class _Planner:
    def __init__(self, selector: Selector, scope: Scope) -> None:
        self._selector, self._scope = selector, scope
        self._bases = list(map(self._placer, selector.bases))
        self._other_samples = selector.samples[len(self._bases) :]
        self._pairs = Covering()
        self._rng: random.Random = selector.rng("meshes")

    def _placer(self, chosen: Chosen) -> Placer:
        return Placer(chosen, self._selector, self._scope)

    def _on_another_mesh(self, placer: Placer) -> Iterator[OpCase]:
        """The one that the call's choices have met least."""
        names = self._rng.sample(list(OTHER_MESHES)[:-1], 4)
        name = self._pairs.take_best(names, lambda name: (*placer.chosen.choices, name))
        yield from filter(None, [placer.on_mesh(name)])

    def _settings_of_bases(self) -> Iterator[OpCase]:
        meshes = (base.on_mesh(name) for base in [*self._bases, *self._bases[:1]] for name in OTHER_MESHES)
        ways = [*_AROUND_A_CALL, Placer.tied_across_ranks]
        others = in_turn(itertools.chain.from_iterable(map(way, self._bases)) for way in ways)
        return in_turn([filter(None, meshes), others])

    def _singles(self) -> Iterator[OpCase]:
        later: list[Iterator[OpCase]] = []
        siblings: list[Chosen] = list(self._selector.bases)
        for placer in map(self._placer, self._selector.singles()):
            likely = placer.likely()
            yield from itertools.islice(likely, _FIRST_PASS)
            if placer.chosen.in_another_mode:
                yield from placer.with_each_partial()
            extras = [likely, self._on_another_mesh(placer)]
            if placer.chosen.sibling_of:
                extras.append(placer.with_a_shard_and_a_partial())
                warm = placer.after_a_sibling([*siblings, *self._other_samples])
                siblings.append(placer.chosen)
                yield from itertools.islice(warm, 1)
                extras += [itertools.islice(placer.laid_out(), 2), warm, itertools.islice(placer.written_through(), 2)]
                extras += [placer.on_strided_shards()] if placer.chosen.focus == "shards" else []
            if placer.is_first_input_special():
                yield from placer.after_another_op()
            later.append(in_turn(extras))
        yield from in_turn(later)

    def _samples(self) -> Iterator[OpCase]:
        placers = map(self._placer, self._other_samples)
        return in_turn(
            in_turn(
                [
                    p.likely(),
                    self._on_another_mesh(p),
                    itertools.islice(p.laid_out(), 2),
                    p.written_through(),
                    p.with_plain_scalars(),
                ]
            )
            for p in placers
        )

    def _pairs_of_choices(self) -> Iterator[OpCase]:
        for placer in map(self._placer, self._selector.pairs()):
            left = list(itertools.islice(placer.likely(), _FIRST_PASS_OF_A_PAIR + 2))
            for _ in range(min(len(left), _FIRST_PASS_OF_A_PAIR)):
                case = self._pairs.take_best(left, lambda case: (*placer.chosen.choices, case.placements))  # noqa: B023
                left.remove(case)
                yield case
            if self._rng.random() < 0.5:
                yield from self._on_another_mesh(placer)
            elif self._rng.random() < 0.5:
                yield from itertools.islice(placer.laid_out(), 1)

    def _of_attention(self) -> Iterator[OpCase]:
        """Its samples cover its choices already. Varying one is left to show a stale cache, and the unforeseen."""
        by_roles = in_turn(self._placer(sample).by_roles() for sample in self._selector.samples)
        others = in_turn([self._singles(), self._settings_of_bases()])
        return in_turn([by_roles, by_roles, by_roles, others])

    def cases(self) -> Iterator[OpCase]:
        if is_attention(self._selector.op):
            return self._of_attention()
        placements = in_turn(base.every_placement() for base in self._bases)
        singles = self._singles()
        streams = [placements, singles, singles, self._settings_of_bases(), placements, singles, self._samples()]
        pairs = self._pairs_of_choices()
        return in_turn([*streams, pairs, singles, pairs, reshape_cases(self._selector, self._scope)])


def _at_a_glance(selector: Selector, scope: Scope) -> Iterator[OpCase]:
    """A few cases on a few calls, cheap enough to ask of every op. Each op draws other ones, so that all differ."""
    rng = selector.rng("glance")
    sample = Placer(rng.choice([*selector.bases, selector.bases[-1]]), selector, scope)
    varied = (Placer(chosen, selector, scope).likely() for chosen in itertools.islice(selector.pairs(), 1))
    meshes = filter(None, map(sample.on_mesh, rng.sample(list(OTHER_MESHES)[:-1], 3)))
    around = itertools.chain.from_iterable(way(sample) for way in rng.sample(_AROUND_A_CALL, len(_AROUND_A_CALL)))
    others = itertools.chain(
        *(itertools.islice(own, 1) for own in rng.sample([sample.every_placement(), meshes, around], 3))
    )
    return in_turn([sample.likely(), *varied, others])


def op_cases(selector: Selector, scope: Scope) -> Iterator[OpCase]:
    if not scope.profile.varies_samples:
        placers = (Placer(Chosen(program), selector, scope) for program in selector.as_recorded())
        return itertools.chain.from_iterable(placer.as_the_peer_does() for placer in placers)
    if scope.at_a_glance and selector.bases and not is_attention(selector.op):
        return _at_a_glance(selector, scope)
    return _Planner(selector, scope).cases()
