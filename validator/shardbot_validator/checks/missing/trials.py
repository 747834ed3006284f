"""Tries one concrete rule on one call: the plain op runs on each rank's pieces, and the results are joined."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shardbot_validator.cases.ops.choices import Choice, has_partial, options_for
from shardbot_validator.cases.pieces import Shares, join, local_shapes, split
from shardbot_validator.checks.comparison import differing
from shardbot_validator.checks.missing.samples import Sample
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.placement import MAX, MIN, Placement, R

_split = functools.lru_cache(maxsize=4096)(split)  # A tensor hashes by identity, and the cache keeps it alive.


def as_rule(inputs: Choice, outputs: Choice) -> str:
    return f"{', '.join(map(str, inputs))} -> {', '.join(map(str, outputs))}"


@dataclass(frozen=True)
class Trial:
    sample: Sample
    inputs: Choice
    ranks: int
    shares: Shares = "hostile"
    seed: int = 0
    losers_are_infinite: bool = False
    """As after a max over a shard that is wholly masked."""

    @property
    def _placed(self) -> list[tuple[Any, Placement]]:
        return [(tensor, at) for tensor, at in zip(self.sample.tensors, self.inputs, strict=True) if at != R]

    @cached_property
    def sizes(self) -> set[int]:
        """Of the sharded dims."""
        return {tensor.shape[placement.dim] for tensor, placement in self._placed if placement.is_shard}

    @property
    def is_even(self) -> bool:
        return all(size % self.ranks == 0 for size in self.sizes)

    @cached_property
    def is_witness(self) -> bool:
        """Whether a rule that holds here holds by more than luck."""
        return self.sample.is_telling and all(t.numel() > 1 and 1 not in t.shape for t, _ in self._placed)

    @property
    def _is_safe(self) -> bool:
        """Kernels that trust their indices and sizes could write out of bounds on pieces that do not fit together."""
        if len(self.sizes) > 1 or any(at.is_partial and not t.is_floating_point() for t, at in self._placed):
            return False
        if not (self.sizes and is_backward(str(self.sample.program.call.op))):
            return True
        dims, tensors = {at.dim for at in self.inputs if at.is_shard}, self.sample.tensors
        ndim = max(tensor.ndim for tensor in tensors)
        is_one_left_whole = any(t.ndim == ndim and not at.is_shard for t, at in zip(tensors, self.inputs, strict=True))
        return not is_one_left_whole and (dims == {0} or all(tensor.is_floating_point() for tensor in tensors))

    def _split(self, index: int, placement: Placement) -> list[Any]:
        tensor = self.sample.tensors[index]
        if self.losers_are_infinite and placement in (MAX, MIN):
            loser = torch.full_like(tensor, -math.inf if placement == MAX else math.inf)
            return [
                tensor.where(tensor.isnan(), loser),
                *[loser] * (self.ranks - 2),
                loser.where(tensor.isnan(), tensor),
            ]
        return _split(tensor, (placement,), (self.ranks,), self.shares, 16 * self.seed + index)

    @cached_property
    def _pieces(self) -> list[list[Any]]:
        return [self._split(index, placement) for index, placement in enumerate(self.inputs)]

    @cached_property
    def _results(self) -> list[list[Any]] | None:
        """For each output, each rank's."""
        if not self._is_safe:
            return None
        try:
            by_rank = [self.sample.run(held) for held in zip(*self._pieces, strict=True)]
        except Exception:  # The op refuses the pieces, so no rule holds.
            return None
        return [list(pieces) for pieces in zip(*by_rank, strict=True)]

    def _fits(self, expected: Any, pieces: list[Any], placement: Placement) -> bool:
        mesh = (self.ranks,)
        if placement not in options_for(expected):
            return False
        if [tuple(piece.shape) for piece in pieces] != local_shapes(expected.shape, (placement,), mesh):
            return False
        return all(differing(expected, whole, pieces) is None for whole in join(pieces, (placement,), mesh))

    def gives(self, outputs: Choice) -> bool:
        return self._results is not None and all(map(self._fits, self.sample.expected, self._results, outputs))

    @cached_property
    def outputs(self) -> Choice | None:
        """The placements that the results have. None unless they come of the placed inputs' values."""
        found = []
        for whole, pieces in zip(self.sample.expected, self._results or (), strict=False):
            if (fitting := next((at for at in options_for(whole) if self._fits(whole, pieces, at)), None)) is None:
                return None
            found.append(fitting)
        return tuple(found) if set(found) - {R} and self.uses_every_share else None

    @cached_property
    def uses_every_share(self) -> bool:
        """Any placement fits an operand whose values are not read."""

        def matters(index: int) -> bool:
            others = (self.sample.with_tensor(index, share) for share in self._pieces[index])
            return any(
                not o.can_be_judged or not all(map(torch.equal, o.expected, self.sample.expected)) for o in others
            )

        return all(matters(index) for index, placement in enumerate(self.inputs) if placement.is_partial)

    def _floats(self) -> Iterator[tuple[int, Any]]:
        return ((index, tensor) for index, tensor in enumerate(self.sample.tensors) if tensor.is_floating_point())

    def harder(self, outputs: Choice) -> Iterator["Trial"]:
        """Other shares, and each operand with the other sign: a call's own values may favour a reduction."""
        if has_partial(self.inputs):
            yield from (Trial(self.sample, self.inputs, self.ranks, "hostile", seed) for seed in (1, 2))
            yield Trial(self.sample, self.inputs, self.ranks, "gentle")
        for index, tensor in self._floats() if has_partial(outputs) else ():
            if (negated := self.sample.with_tensor(index, -tensor)).can_be_judged and negated.is_finite:
                yield Trial(negated, self.inputs, self.ranks)

    def with_nan_shares(self) -> Iterator["Trial"]:
        """A collective's max and min drop a NaN that is not on the first rank, where a kernel's would keep it."""
        if {MAX, MIN} & set(self.inputs):
            yield from (Trial(self.sample, self.inputs, self.ranks, "nan", seed) for seed in range(3))

    def not_finite(self, outputs: Choice) -> Iterator["Trial"]:
        """Each operand with a NaN or an infinity. On one rank's share, an infinity may cancel into a NaN."""
        for index, tensor in self._floats() if has_partial(outputs) else ():
            for value in (math.nan, math.inf, -math.inf):
                spoiled = tensor.clone()
                spoiled.view(-1)[-1] = value
                if (sample := self.sample.with_tensor(index, spoiled)).can_be_judged:
                    yield Trial(sample, self.inputs, self.ranks, losers_are_infinite=True)
