"""Bounds what DTensor spends on deriving a rule: it traces the decomposition for every product of placements."""

import math
from collections.abc import Collection, Iterator
from typing import TypeVar

from shardbot_validator.cases.programs import Case
from shardbot_validator.internals import ops
from shardbot_validator.internals.dtensor import rule_tables
from shardbot_validator.protocol.subjects import is_op

Own = TypeVar("Own", bound=Case)

_TRACES_PER_CASE = 3
_MOST_FOR_ONE_CASE = 80
_MOST_FOR_MIXED_PLACEMENTS = 16


def _is_derived(subject: str) -> bool:
    """Whether DTensor derives the op's rule by tracing its decomposition."""
    if not is_op(subject) or ops.is_composite(op := ops.overload(subject)):
        return False
    return op in ops.decompositions() and not any(op in table for table in rule_tables().values())


def affordable(subject: str, cases: Collection[Own], most: int = 0) -> Iterator[Own]:
    if not _is_derived(subject):
        yield from cases
        return
    traced, left = set(), most or max(_MOST_FOR_ONE_CASE, _TRACES_PER_CASE * len(cases))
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
