"""Bounds what DTensor spends on deriving a rule: it traces the decomposition for every product of placements."""

import math
from collections.abc import Collection, Iterator
from typing import TypeVar

from shardbot_validator.cases.programs import Case

Own = TypeVar("Own", bound=Case)

_TRACES_PER_CASE = 3
_MOST_FOR_ONE_CASE = 80
_MOST_FOR_MIXED_PLACEMENTS = 16


def affordable(cases: Collection[Own]) -> Iterator[Own]:
    traced, left = set(), max(_MOST_FOR_ONE_CASE, _TRACES_PER_CASE * len(cases))
    for case in cases:
        tensors = case.program.inputs.values()
        sorts = frozenset(p._replace(dim=0) for at in case.placements for p in at if p.is_shard or p.is_partial)
        traces = math.prod(1 + sum(t.ndim if sort.is_shard else 1 for sort in sorts) for t in tensors)
        key = case.program.body, tuple((tensor.shape, tensor.dtype) for tensor in tensors), sorts
        if key not in traced:
            if traces > min(left, _MOST_FOR_MIXED_PLACEMENTS if len(sorts) > 1 else _MOST_FOR_ONE_CASE):
                continue
            traced.add(key)
            left -= traces
        yield case
