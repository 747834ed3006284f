"""Cases for ops that merge and split dims, on the shards that only such ops make, or have to treat apart."""

import itertools
from collections.abc import Iterator

from shardbot_validator.cases.covering import in_turn
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.ops.programs import Variant
from shardbot_validator.cases.ops.selection import Selector
from shardbot_validator.cases.values import resized
from shardbot_validator.protocol.placement import Mesh, Placements, R, shard, strided
from shardbot_validator.protocol.scope import Scope

Reshape = tuple[list[int], list[int], Placements]
"""The shape before, the shape after, and the input's placements on mesh dims of two ranks."""

_MERGED = 24  # Each of `_FACTORS` leaves blocks that two ranks share evenly.
_FACTORS = (2, 3, 4, 6)


def _splitting_a_strided_dim() -> Iterator[Reshape]:
    """Merging dims leaves a strided shard, which the next split may keep or resolve."""
    for factor, outer in itertools.product(_FACTORS, repeat=2):
        yield [_MERGED], [outer, _MERGED // outer], (strided(0, factor),)
        yield [2 * _MERGED], [2, outer, _MERGED // outer], (shard(0), strided(0, factor))


def _undoing_a_merge() -> Iterator[Reshape]:
    """Three dims were merged, of which the middle one or the last was sharded."""
    for factor in _FACTORS:
        yield [2 * _MERGED], [factor, 2, _MERGED // factor], (strided(0, factor),)
        yield [2 * _MERGED], [factor, _MERGED // factor, 2], (strided(0, _MERGED),)
        yield [2 * _MERGED], [factor, 2, _MERGED // factor], (R, strided(0, factor))


def _merging_an_uneven_dim() -> Iterator[Reshape]:
    """Whether that is allowed depends on what the later mesh dims shard."""
    for before, after in (([2, 3], [6]), ([2, 3, 4], [6, 4]), ([2, 3, 4], [24]), ([4, 2, 3], [4, 6])):
        for later in (R, *map(shard, range(len(before)))):
            yield before, after, (shard(before.index(3)), later)


def reshape_cases(selector: Selector, scope: Scope) -> Iterator[OpCase]:
    """None unless the op is a view whose only argument is the new shape."""
    if not (selector.op.is_view and selector.can_vary and selector.bases) or scope.world_size:
        return
    call, rng = selector.bases[0].program.call, selector.rng("reshapes")
    if list(call.parameters)[1:] not in (["size"], ["shape"]):
        return
    tensor_name, shape_name = call.parameters
    kinds = [list(_splitting_a_strided_dim()), list(_merging_an_uneven_dim()), list(_undoing_a_merge())]
    for before, after, placements in in_turn(rng.sample(kind, len(kind)) for kind in kinds):
        reshaping = call.with_values(**{tensor_name: resized(call.tensors[0], before, rng), shape_name: after})
        if program := selector.program(Variant(reshaping, rarity=1)):
            mesh = Mesh((2,) * len(placements))
            yield OpCase(
                subject=str(selector.op), program=program, mesh=mesh, placements=(placements,), seed=scope.seed
            )
