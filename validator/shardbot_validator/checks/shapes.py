"""Infers an op's output shapes once per call, not once per placement and rank: it is most of a case's cost."""

import functools
from typing import Any

from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._sharding_prop import ShardingPropagator

_INFER = "_propagate_tensor_meta_non_cached"
propagated: set[str] = set()
"""Every op that DTensor has looked for a rule for, those inside decompositions included."""


def _without_placements(value: Any) -> Any:
    if isinstance(value, DTensorSpec):
        return value.tensor_meta
    if isinstance(value, list | tuple):
        return tuple(map(_without_placements, value))
    return repr(value)


@functools.cache
def share_shape_inference() -> None:
    infer = getattr(ShardingPropagator, _INFER, None)
    if infer is None:  # A tree that renames it is only slower to check.
        return
    inferred: dict[Any, Any] = {}

    def infer_once(propagator: Any, schema: Any) -> Any:
        key = schema.op, _without_placements([schema.args_schema, list(schema.kwargs_schema.items())])
        if key not in inferred:
            propagated.add(str(schema.op))
            inferred[key] = infer(propagator, schema)
        return list(inferred[key]) if isinstance(inferred[key], list) else inferred[key]

    setattr(ShardingPropagator, _INFER, infer_once)
