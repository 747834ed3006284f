"""Which calls an op from outside PyTorch is meant for.

Such an op seldom checks its arguments: it broadcasts by accident, and its rule was never meant for the result. So a
call counts only if it is like the author's own: finite where those are, and with the result that the op's fake
implementation promises.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.internals.ops import tree_leaves


def _types(result: Any) -> list[object]:
    return [(leaf.shape, leaf.dtype) for leaf in tree_leaves(result) if torch.is_tensor(leaf)]


def _fake_agrees(call: Call, result: Any) -> bool:
    try:
        return _types(call.run(tensor.to("meta") for tensor in call.tensors)) == _types(result)
    except Exception:  # It has none, or the result's size depends on values.
        return False


def _is_finite(values: Any) -> bool:
    floats = (leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf) and leaf.is_floating_point())
    return all(bool(tensor.float().isfinite().all()) for tensor in floats)


@dataclass(frozen=True)
class Domain:
    fake_agrees: bool = True
    is_finite: bool = True

    @classmethod
    def of(cls, calls: Iterable[Call]) -> "Domain":
        """What all of `calls` have in common. Raises if the op rejects one."""
        fake_agrees = is_finite = True
        for call in calls:
            result = call.run(tensors := [tensor.clone() for tensor in call.tensors])
            fake_agrees &= _fake_agrees(call, result)
            is_finite &= _is_finite([result, tensors])
        return cls(fake_agrees, is_finite)

    def __contains__(self, call: Call) -> bool:
        try:
            own = Domain.of([call])
        except Exception:  # Kernels reject a call with any kind of error.
            return False
        return own.fake_agrees >= self.fake_agrees and own.is_finite >= self.is_finite
