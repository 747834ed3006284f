"""Which placements to try for a call's tensors, on one mesh dim.

DTensor turns a replicated input into a shard or a partial for free, so placing one input and replicating the rest
reaches most rules. Those, the aligned choices and a few random ones cost a sum over the inputs, not a product.
"""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

from shardbot_validator.cases.covering import in_turn
from shardbot_validator.cases.pieces import partials_for
from shardbot_validator.protocol.placement import AVG, MAX, MIN, SUM, Placement, R, shard

Choice = tuple[Placement, ...]
"""One placement for each tensor."""


def options_for(tensor: Any, ranks: int | None = None) -> list[Placement]:
    """With `ranks`, only the shards that are even over that many."""
    dims = [dim for dim, size in enumerate(tensor.shape) if not ranks or (size > 1 and size % ranks == 0)]
    return [R, *map(shard, dims), *partials_for(tensor)]


def has_partial(choice: Choice) -> bool:
    return any(placement.is_partial for placement in choice)


def _aligned(tensors: list[Any], options: list[list[Placement]]) -> Iterator[Choice]:
    def where_possible(wanted: list[Placement]) -> Choice:
        return tuple(placement if placement in own else R for placement, own in zip(wanted, options, strict=True))

    for dim in range(max(tensor.ndim for tensor in tensors)):
        yield where_possible([shard(dim)] * len(tensors))
        yield where_possible([shard(tensor.ndim - 1 - dim) for tensor in tensors])
    has_floats = any(tensor.is_floating_point() for tensor in tensors)
    for partial in (SUM, AVG, MAX, MIN):
        yield where_possible([partial if t.is_floating_point() or not has_floats else R for t in tensors])
    yield where_possible([SUM] * len(tensors))
    if len(tensors) > 1:  # A contraction: the first tensor's last dim meets the second's next to last.
        yield where_possible(
            [shard(tensors[0].ndim - 1), shard(max(0, tensors[1].ndim - 2)), *[R] * (len(tensors) - 2)]
        )


def likely_choices(tensors: list[Any], options: list[list[Placement]], rng: random.Random) -> list[Choice]:
    """The likeliest to meet a rule come first."""
    aligned = list(_aligned(tensors, options))
    singles = [
        tuple(placement if at == index else R for at in range(len(tensors)))
        for index, own in enumerate(options)
        for placement in own[1:]
    ]
    # An in-place or `out=` tensor must follow the others, while a further input may stay replicated.
    but_one = [(*c[:at], R, *c[at + 1 :]) for c in aligned for at in range(len(tensors)) if 2 < len(tensors) < 5]
    mixed = [tuple(map(rng.choice, options)) for _ in range(4)]
    rest = [*singles, *rng.sample(but_one, min(len(but_one), 6)), *mixed]
    ordered = in_turn([rng.sample(aligned, len(aligned)), rng.sample(rest, len(rest))])
    return [choice for choice in dict.fromkeys(ordered) if set(choice) != {R}]


def every_choice(tensors: list[Any], options: list[list[Placement]], most: int, rng: random.Random) -> list[Choice]:
    """The whole product if it has at most `most`, replicas and the likely ones first."""
    rest = itertools.product(*options) if math.prod(map(len, options)) <= most else ()
    return list(dict.fromkeys([(R,) * len(tensors), *likely_choices(tensors, options, rng)[:48], *rest]))
