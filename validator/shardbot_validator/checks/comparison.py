"""Judges one output of the ranks against the plain op's."""

from typing import Any

import torch

from shardbot_validator.cases.pieces import local_shapes
from shardbot_validator.cases.values import magnitude
from shardbot_validator.checks.rank import Held

# The simulation flags only errors of twice a repro's tolerance, so that real ranks confirm what it flags.
_MARGIN = 2

WRONG_VALUES = "wrong values"
WRONG_SHAPE = "wrong shape"
WRONG_DTYPE = "wrong dtype"
WRONG_COUNT = "wrong number of outputs"
NO_OUTPUT = "a missing output"
RANKS_DISAGREE = "placements that differ between ranks"
NO_SUCH_DIM = "a shard dim out of range"
WRONG_PIECE = "a local shape that contradicts the spec"
STALE_SPEC = "a spec that contradicts its DTensor"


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
        return RANKS_DISAGREE
    for held in ranks:
        shape, dtype, *in_spec = held.claims
        if shape != expected.shape:
            return WRONG_SHAPE
        if {dtype, held.local.dtype} != {expected.dtype}:
            return WRONG_DTYPE
        if in_spec != [shape, dtype]:
            return STALE_SPEC
    if any(p.is_shard and not -expected.ndim <= p.dim < expected.ndim for p in first.placements):
        return NO_SUCH_DIM
    if first.is_in_order and not any(placement.kind == "SS" for placement in first.placements):
        for held, shape in zip(ranks, local_shapes(expected.shape, first.placements, mesh), strict=True):
            if held.local.shape != shape and (held.local.numel() or 0 not in shape):
                return WRONG_PIECE
    return None
