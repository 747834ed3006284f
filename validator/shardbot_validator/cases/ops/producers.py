"""Ops that leave a placement which no user writes by hand. A chained case feeds one of them to the op under test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Producer:
    accepts: Callable[[Any], bool]
    inputs: Callable[[Any], list[Any]]
    """From a tensor, inputs whose result resembles it. The first is sharded on dim 0 over 2 ranks."""
    source: str


def _is_float(tensor: Any) -> bool:
    return tensor.dtype in (torch.float32, torch.float64)


def _is_bool(tensor: Any) -> bool:
    return bool(tensor.dtype == torch.bool)


def _mostly(tensor: Any) -> Any:
    return torch.arange(tensor.numel()).reshape(tensor.shape) % 3 != 2


def _table_and_rows(tensor: Any) -> list[Any]:
    table = tensor.reshape(-1, tensor.shape[-1])
    return [table, torch.arange(len(table)).reshape(tensor.shape[:-1])]


PRODUCERS = {
    # Sides of 3 and 4 make the norm exact.
    "norm": Producer(_is_float, lambda t: [torch.stack([0.75 * t, t])], "aten.linalg_vector_norm.default({}, 2, [0])"),
    "product": Producer(_is_float, lambda t: [torch.stack([t / -2, t * 0 - 2])], "aten.prod.dim_int({}, 0)"),
    "mask": Producer(
        lambda t: _is_float(t) and t.ndim > 1 and t.numel() > 0, _table_and_rows, "aten.embedding.default({}, {})"
    ),
    "any": Producer(_is_bool, lambda t: [torch.stack([t, t & _mostly(t)])], "aten.any.dim({}, 0)"),
    "all": Producer(_is_bool, lambda t: [torch.stack([t, t | _mostly(t)])], "aten.all.dim({}, 0)"),
}
