"""Judges one output of the ranks against the plain op's."""

from dataclasses import dataclass
from typing import Any

import torch

from shardbot_validator.cases.placements import Placements, can_join, local_shapes, shard_dim
from shardbot_validator.cases.values import magnitude

# The simulation flags only errors of twice a repro's tolerance, so that real ranks confirm what it flags.
_MARGIN = 2


@dataclass(frozen=True)
class Held:
    """What one rank holds of one output, and what its DTensor claims about it."""

    local: Any
    placements: Placements = ()
    """Empty for a number or a plain tensor."""
    claims: tuple[Any, ...] = ()
    """The DTensor's shape and dtype, then its spec's."""
    default_order: bool = True

    @property
    def can_join(self) -> bool:
        return self.default_order and can_join(self.placements)


def tolerance(expected: Any) -> tuple[float, float]:
    """Relative and absolute."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0, 0
    relative = 1e-4 if torch.finfo(expected.dtype).bits >= 32 else 4 * torch.finfo(expected.dtype).eps
    return relative, float(f"{relative * max(magnitude(expected), 0.1):.1g}")


def differing(expected: Any, actual: Any, pieces: list[Any] | None = None) -> Any | None:
    """A mask of the elements that differ beyond rounding, or None if none does."""
    if torch.equal(expected, actual):
        return None
    relative, absolute = tolerance(expected)
    if not relative:
        return expected != actual
    if expected.element_size() < 4:  # Each share was rounded on its own, and shares may dwarf their sum.
        absolute += relative * max(map(magnitude, pieces or [expected]))
        expected, actual = expected.float(), actual.float()
    mask = ~torch.isclose(actual, expected, _MARGIN * relative, _MARGIN * absolute, equal_nan=True)
    return mask if mask.any() else None


def spec_problem(expected: Any, ranks: list[Held], mesh: tuple[int, ...]) -> str | None:
    """How a DTensor's shape, dtype or spec contradicts the plain result or its own local tensor."""
    first = ranks[0]
    if any(held.placements != first.placements for held in ranks):
        return "placements that differ between ranks"
    for held in ranks:
        shape, dtype, spec_shape, spec_dtype = held.claims
        if shape != expected.shape or spec_shape != expected.shape:
            return "wrong shape"
        if {dtype, spec_dtype, held.local.dtype} != {expected.dtype}:
            return "wrong dtype"
    if any(
        (dim := shard_dim(text)) is not None and not -expected.ndim <= dim < expected.ndim for text in first.placements
    ):
        return "a shard dim out of range"
    if first.default_order and not any(text.startswith("SS") for text in first.placements):
        for held, shape in zip(ranks, local_shapes(expected.shape, first.placements, mesh), strict=True):
            if held.local.shape != shape and (held.local.numel() or 0 not in shape):
                return "a local shape that contradicts the spec"
    return None
