"""Large tensors that few values describe, for an op that takes only whole tiles.

Each long dim is four blocks, and each block repeats three values of its own. So no two tiles or shards are alike and
none is constant, yet the tensor is stored, and written in a repro, as twelve values a dim.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardbot_validator.cases.values import identical

_BLOCKS, _PERIOD = 4, 3
_SPELLED_OUT_UP_TO = 1000


def _long_dims(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(dim, size) for dim, size in enumerate(shape) if size > _BLOCKS * _PERIOD]


def _kept(tensor: Any) -> Any:
    for dim, size in _long_dims(tensor.shape):
        starts = [-(-block * size // _BLOCKS) for block in range(_BLOCKS)]
        places = [start + (phase - start) % _PERIOD for start in starts for phase in range(_PERIOD)]
        tensor = tensor[(slice(None),) * dim + (torch.tensor(places),)]
    return tensor


def spread(values: Any, shape: Sequence[int]) -> Any:
    for dim, size in _long_dims(shape):
        at = torch.arange(size)
        values = values[(slice(None),) * dim + (at * _BLOCKS // size * _PERIOD + at % _PERIOD,)]
    return values.contiguous()


def spread_source(values: str, shape: Sequence[int]) -> str:
    """`spread`, as Python."""
    return values + "".join(
        f"[{':, ' * dim}[i * {_BLOCKS} // {size} * {_PERIOD} + i % {_PERIOD} for i in range({size})]]"
        for dim, size in _long_dims(shape)
    )


def _is_large(tensor: Any) -> bool:
    return tensor.numel() > _SPELLED_OUT_UP_TO and bool(_long_dims(tensor.shape))


def in_blocks(tensor: Any) -> Any:
    """A large tensor made of a few of its own values. A small one stays as it is."""
    return spread(_kept(tensor), tensor.shape) if _is_large(tensor) else tensor


def condensed(tensor: Any) -> Any | None:
    """The values that `spread` makes it from, if it is in blocks."""
    if _is_large(tensor) and identical(spread(values := _kept(tensor), tensor.shape), tensor):
        return values
    return None


def values_needed(tensor: Any) -> int:
    values = condensed(tensor)
    return int((tensor if values is None else values).numel())
