"""Copies of a call's tensors, each followed in memory by a margin of known values.

Some kernels trust their arguments' sizes. Given an invalid call they raise nothing, and read or write past a tensor's
end. Their result then depends on the heap, and would pass for a wrong rule.
"""

from collections.abc import Iterable
from typing import Any

import torch

_FAR_FROM_SAMPLES = 100


class WithMargins:
    def __init__(self, tensors: Iterable[Any], *, high: bool = False) -> None:
        """`high` picks one of two fillings. A valid call gives the same result with both."""
        self.tensors = [tensor.clone() for tensor in tensors]
        self._margins = []
        width = max((tensor.numel() for tensor in self.tensors), default=0)
        for index, tensor in enumerate(self.tensors):
            if not tensor.numel():  # An `out=` tensor may grow.
                continue
            is_index = not (tensor.is_floating_point() or tensor.is_complex())
            filling = int(high) if is_index else _FAR_FROM_SAMPLES if high else -_FAR_FROM_SAMPLES
            memory = tensor.new_full([tensor.numel() + width], filling)
            self.tensors[index] = memory.as_strided(tensor.shape, tensor.stride()).copy_(tensor).detach()
            margin = memory[tensor.numel() :]
            self._margins.append((self.tensors[index], tensor.shape, margin, margin.clone()))

    def were_written(self) -> bool:
        return any(
            tensor.shape == shape and not torch.equal(margin, original)
            for tensor, shape, margin, original in self._margins
        )
