"""The cases of one call: its placements, its meshes, and what may happen around it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from shardbot_validator.cases.covering import in_turn
from shardbot_validator.cases.layouts import LAYOUTS, fits
from shardbot_validator.cases.ops.attention import attention_choices, is_attention
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.ops.choices import Choice, every_choice, has_partial, likely_choices, options_for
from shardbot_validator.cases.ops.operands import squared, with_ties_in_the_middle
from shardbot_validator.cases.ops.producers import PRODUCERS
from shardbot_validator.cases.ops.programs import RANDOM_STATE, OpProgram, WarmUp
from shardbot_validator.cases.ops.selection import Chosen, Selector
from shardbot_validator.cases.pieces import Shares
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.placement import MAX, MIN, PLAIN, SUM, Mesh, R, can_mix, shard, strided
from shardbot_validator.protocol.scope import Scope

_WHOLE_PRODUCT_UP_TO = {"default": 64, "pytorch": 512}
OTHER_MESHES = {
    "three": Mesh((3,)),
    "nested": Mesh((2, 2)),
    "shard and partial": Mesh((2, 2)),
    "four": Mesh((4,)),
    "two shards": Mesh((2, 2)),
    "strided": Mesh((2, 2)),
    "partial and shard": Mesh((2, 2), "flattened"),
    "one dim of two": Mesh((2, 2)),
    "sub-mesh": Mesh((2,), "outer"),
    "three dims": Mesh((2, 2, 2)),
}
_MOST_DIMS_ON_A_CUBE = 4  # The cost of choosing a rule is the cube of a 1-D mesh's.
_MOST_DIMS_ON_A_SQUARE = 6


class Placer:
    """The cases of one call."""

    def __init__(self, chosen: Chosen, selector: Selector, scope: Scope) -> None:
        self.chosen, self._selector, self._scope = chosen, selector, scope
        self._program, self._tensors = chosen.program, chosen.program.call.tensors
        self._rng = selector.rng("placing", chosen.program.key)
        self._line = Mesh((scope.world_size or 2,))
        named = chosen.program.call.named_tensors
        self._options = [[R] if name in RANDOM_STATE else options_for(tensor) for name, tensor in named]

    @cached_property
    def _choices(self) -> list[Choice]:
        if is_attention(self._selector.op):
            return attention_choices(self._program.call, self._rng)
        return likely_choices(self._tensors, self._options, self._rng) or [(R,) * len(self._tensors)]

    @cached_property
    def _shards(self) -> list[Choice]:
        return [choice for choice in self._choices if not has_partial(choice)] or self._choices

    @cached_property
    def _partials(self) -> list[Choice]:
        return [choice for choice in self._choices if has_partial(choice)] or self._choices

    def _case(
        self, *choices: Choice, mesh: Mesh | None = None, program: OpProgram | None = None, shares: Shares | None = None
    ) -> OpCase:
        is_gentle = any(map(has_partial, choices)) and self._rng.random() < 0.25
        return OpCase(
            subject=str(self._selector.op),
            program=program or self._program,
            mesh=mesh or self._line,
            placements=tuple(zip(*choices, strict=True)),
            shares=shares or ("gentle" if is_gentle else "hostile"),
            seed=self._scope.seed,
        )

    def as_the_peer_does(self) -> Iterator[OpCase]:
        options = [options_for(tensor, self._line.size) for tensor in self._tensors]
        return map(self._case, every_choice(self._tensors, options, _WHOLE_PRODUCT_UP_TO["pytorch"], self._rng))

    def every_placement(self) -> Iterator[OpCase]:
        choices = every_choice(self._tensors, self._options, _WHOLE_PRODUCT_UP_TO["default"], self._rng)
        yield from map(self._case, choices)
        extremes = [choice for choice in self._choices if {MAX, MIN} & set(choice)]
        yield from (self._case(choice, shares="nan") for choice in extremes[:6])

    def by_roles(self) -> Iterator[OpCase]:
        """Each of attention's choices, and its usual two on three ranks and together."""
        cases, (by_heads, by_batch) = list(map(self._case, self._choices)), self._choices[:2]
        if not self._scope.world_size:
            on_three = [self._case(choice, mesh=OTHER_MESHES["three"]) for choice in (by_heads, by_batch)]
            cases[8:8] = [*on_three, self._case(by_batch, by_heads, mesh=OTHER_MESHES["two shards"])]
        return iter(cases)

    def likely(self) -> Iterator[OpCase]:
        sums_first = sorted(self._partials, key=lambda choice: not set(choice) <= {SUM, R})
        shards = iter(self._shards[:5])
        partials = iter(sums_first[:8] if self.chosen.focus == "partials" else self._partials[:5])
        turns = {
            "shards": [shards, shards, shards, itertools.islice(partials, 1)],
            "partials": [partials, partials, partials, itertools.islice(shards, 1)],
            "both": [shards, partials],
        }
        first = list(in_turn(turns[self.chosen.focus]))
        others = [*self._shards, *(own for own in sums_first if set(own) <= {SUM, R} or own[0].is_partial)]
        return map(self._case, dict.fromkeys([*first, *others]))

    def with_each_partial(self) -> Iterator[OpCase]:
        """Also with each flag the other way, since one may keep the first tensor out of the result."""
        call, others = self._program.call, [R] * (len(self._tensors) - 1)
        flags = {name: value for name in call.parameters if isinstance(value := call.value(name), bool)}
        flipped = (replace(self._program.variant, call=call.with_values(**{name: not flags[name]})) for name in flags)
        for program in filter(None, [self._program, *map(self._selector.program, flipped)]):
            partials = (own for own in self._options[0] if own.is_partial)
            yield from (self._case((own, *others), program=program, shares="hostile") for own in partials)

    def on_mesh(self, name: str) -> OpCase | None:
        mesh, rng = OTHER_MESHES[name], self._rng
        first, second, partial = rng.choice(self._shards), rng.choice(self._shards), rng.choice(self._partials)
        sums = [choice for choice in self._partials if SUM in choice]
        can_stride = all(t.shape[p.dim] % 4 == 0 for t, p in zip(self._tensors, first, strict=True) if p.is_shard)
        by_dim = {
            "nested": (first, first),
            "two shards": (first, second),
            "shard and partial": (first, rng.choice(sums or self._partials)),
            "partial and shard": (partial, second),
            "one dim of two": ((R,) * len(first), second),
            "strided": (tuple(strided(p.dim) if p.is_shard and can_stride else R for p in first), first),
            "three dims": (first, partial, second),
        }.get(name, (rng.choice([first, first, partial]),))
        dims = sum(tensor.ndim for tensor in self._tensors)
        is_base = not self.chosen.choices and self.chosen in self._selector.bases
        too_costly = mesh.ndim == 3 and dims > _MOST_DIMS_ON_A_CUBE
        too_costly |= mesh.ndim == 2 and dims > _MOST_DIMS_ON_A_SQUARE and not (is_base or self.chosen.sibling_of)
        case = self._case(*by_dim, mesh=mesh)
        return None if too_costly or self._scope.world_size or not all(map(can_mix, case.placements)) else case

    def with_a_shard_and_a_partial(self) -> Iterator[OpCase]:
        """A rule that looks at all mesh dims at once may carry one dim's decision over to the other."""
        yield from filter(None, [self.on_mesh("shard and partial")])

    def on_strided_shards(self) -> Iterator[OpCase]:
        """Rules that shift a dim treat these apart. Few samples have sizes that two ranks can stride."""
        if self._scope.world_size or is_backward(str(self._selector.op)):  # Its saved tensors would no longer fit.
            return
        try:
            call = squared(self._program.call, self._rng)
        except Exception:  # The change does not apply to this call.
            return
        if program := self._selector.program(replace(self._program.variant, call=call)):
            for dim in range(min(2, call.tensors[0].ndim)):
                can_stride = [tensor.shape[dim : dim + 1] == (4,) for tensor in call.tensors]
                if can_stride[0]:
                    yield self._case(tuple(strided(dim) if own else R for own in can_stride), program=program)

    def _around(self, choices: list[Choice], mesh: Mesh | None = None, **around: object) -> Iterator[OpCase]:
        variant = replace(self._program.variant, **around)  # type: ignore[arg-type]
        if choices and (program := self._selector.program(variant)):
            yield from (self._case(choice, mesh=mesh, program=program) for choice in choices)

    def after_a_sibling(self, siblings: list[Chosen]) -> Iterator[OpCase]:
        """A stale cache entry shows only after a call that shares its key and has another result."""
        call = self._program.call
        forms = [(tensor.shape, tensor.dtype) for tensor in call.tensors]
        for like in (sibling.program.call for sibling in siblings):
            if [(t.shape, t.dtype) for t in like.tensors] != forms or not call.differs_in_one_value(like):
                continue
            other = self._selector.program(replace(self._program.variant, call=like.with_tensors(call.tensors)))
            if other and self._selector.have_other_results(self._program, other):
                yield from self._around([*self._shards[:2], *self._partials[:1]], before=other.call)
                # A stale decision shows only if the first call allowed more than the second, so try both orders.
                yield from self._around(self._shards[:2], call=other.call, before=call)
                return

    def written_through(self) -> Iterator[OpCase]:
        if self._program.call.op.is_view:
            yield from self._around([*self._shards[:3], *self._partials[:1]], write_through=True)

    def after_another_op(self) -> Iterator[OpCase]:
        for name, producer in PRODUCERS.items():
            if self._line.size == 2 and producer.accepts(self._tensors[0]):
                count = len(self._tensors) + len(producer.inputs(self._tensors[0])) - 1
                yield from self._around([(shard(0), *[R] * (count - 1))], producer=name)

    def laid_out(self) -> Iterator[OpCase]:
        for layout in list(LAYOUTS)[1:]:
            for index in dict.fromkeys([0, len(self._tensors) - 1]):
                if fits(layout, self._tensors[index]):
                    yield from self._around(self._shards[: 3 if layout == "transposed" else 1], layout=(index, layout))

    def warmed_otherwise(self) -> Iterator[OpCase]:
        even = [c for c in self._shards if all(p in options_for(t, 2) for t, p in zip(self._tensors, c, strict=True))]
        ways: list[tuple[WarmUp, list[Choice], Mesh | None]] = [
            ("dtype", self._shards, None),
            ("strides", self._shards, None),
        ]
        ways += [] if self._scope.world_size else [("mesh", even, Mesh((2,), "inner"))]
        for way, choices, mesh in () if self._program.mutated else ways:
            yield from self._around(choices[:1], mesh, warm_up=way)

    def with_plain_scalars(self) -> Iterator[OpCase]:
        """DTensor takes a plain tensor of one element as replicated."""
        named = enumerate(self._program.call.named_tensors)
        parameters = self._program.call.parameters
        plain = {at for at, (name, tensor) in named if at and tensor.numel() == 1 and not parameters[name].is_out}
        for choice in [*self._shards[:3], *self._partials[:1]] if plain else ():
            yield self._case(tuple(PLAIN if at in plain else placement for at, placement in enumerate(choice)))

    def tied_across_ranks(self) -> Iterator[OpCase]:
        """Which of equal values wins depends on the order in which the ranks meet, over each mesh dim in turn."""
        is_free = self._selector.can_vary and not self._scope.world_size
        for sign in (1, -1) if is_free and self._selector.gives_positions(self._program) else ():
            call = with_ties_in_the_middle(self._program.call, sign, self._rng)
            if program := self._selector.program(replace(self._program.variant, call=call)):
                yield from (self._case(own, own, mesh=Mesh((2, 2)), program=program) for own in self._shards[:3])

    def is_first_input_special(self) -> bool:
        return not self._tensors[0].is_floating_point()
