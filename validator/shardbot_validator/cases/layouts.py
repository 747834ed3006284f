"""Ways to lay the same values out in memory, as source that the simulation and the repro both apply."""

import functools
from collections.abc import Callable
from typing import Any

import torch

LAYOUTS = {
    "contiguous": "{0}",
    "transposed": "{0}.mT.contiguous().mT",
    "sliced": "torch.stack([{0}, {0}], -1)[..., 0]",
    "expanded": "{0}[:1].expand({0}.shape)",
    "channels_last": "{0}.contiguous(memory_format=torch.channels_last)",
}
"""`expanded` repeats the first row, so the whole tensor must be laid out before it is split."""
BROADCASTS = {
    "expanded": LAYOUTS["expanded"],
    "expanded over heads": "{0}[:, :1].expand({0}.shape)",
    "expanded over batch and heads": "{0}[:1, :1].expand({0}.shape)",
    "expanded over rows": "{0}[:, :1, :1].expand({0}.shape)",
}
"""The layouts that repeat values. Only attention's bias is given all of them."""
SOURCES = LAYOUTS | BROADCASTS


def fits(layout: str, tensor: Any) -> bool:
    if layout == "channels_last":
        return bool(tensor.ndim == 4)
    return bool(tensor.ndim >= {"contiguous": 0, "transposed": 2}.get(layout, 1))


@functools.cache
def _function(layout: str) -> Callable[[Any], Any]:
    return eval(f"lambda tensor: {SOURCES[layout].format('tensor')}", {"torch": torch})  # type: ignore[no-any-return]


def laid_out(tensor: Any, layout: str) -> Any:
    return _function(layout)(tensor)


def layout_of(tensor: Any) -> str:
    """Some kernels require a matrix in column order, so a sample keeps that."""
    is_column_major = tensor.ndim == 2 and not tensor.is_contiguous() and tensor.t().is_contiguous()
    return "transposed" if is_column_major else "contiguous"
