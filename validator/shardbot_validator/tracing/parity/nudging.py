"""Changes a run's results in their last digits, as another order of summation would.

How far that moves each later tensor is how far rounding may have moved it on several ranks.
"""

import functools
import re
from typing import Any

import torch

from shardbot_validator.internals import running

_SUMS = re.compile(r"mm$|mv$|dot$|linear|convolution|attention|norm|^sum$|^mean$|softmax|loss|embedding.*backward")
_FINE_EPSILON = 1e-5
_UNITS_IF_FINE = 32
"""There is room above float32's rounding, and a long sum is off by more than one unit in its last place."""


@functools.cache
def adds_up(op: Any) -> bool:
    """A library's own op may. Other ops are exact, or round each element alike however the tensor is split."""
    schema, (namespace, _, name) = running.schema_of(op), str(op).partition(".")
    if not schema or any(own.alias_info for own in schema.returns):
        return False
    if namespace == "aten":
        return bool(_SUMS.search(name.partition(".")[0]))
    return not re.search("c10d|fsdp|prim|profiler|dtensor", namespace)


class Nudger:
    """Two with opposite signs push each value both ways, and so over any threshold that it is near."""

    def __init__(self, sign: int, epsilon: float) -> None:
        self._sign, self._epsilon = sign, epsilon
        self._source = torch.Generator().manual_seed(0)

    def nudge(self, result: Any) -> None:
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if not (torch.is_tensor(tensor) and tensor.is_floating_point()):
                continue
            local = running.held_by_this_rank(tensor)
            if running.storage_of(local) is None or local.is_meta or 0 in local.stride():
                continue
            epsilon = max(float(torch.finfo(local.dtype).eps), self._epsilon)
            size = self._sign * epsilon * (_UNITS_IF_FINE if epsilon < _FINE_EPSILON else 1)
            dtype = torch.float64 if local.dtype == torch.float64 else torch.float32
            noise = torch.empty(local.shape, dtype=dtype, device="cpu").uniform_(-1, 1, generator=self._source)
            local.copy_(local.to(dtype) * noise.mul_(size).add_(1).to(local.device))
