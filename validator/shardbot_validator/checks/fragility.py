"""Tells a fault that any data shows from one that needs NaN, infinity, ties or overflow, which never blocks."""

from typing import Any

import torch

from shardbot_validator.cases.programs import Case
from shardbot_validator.names import family
from shardbot_validator.report.rules import Needs

_NARROW = (torch.uint8, torch.int8, torch.int16)
_PICKS_A_POSITION = ("arg", "sort", "topk", "kthvalue", "median", "mode", "max", "min")


def _is_finite(tensor: Any) -> bool:
    return bool(tensor.cfloat().isfinite().all() if tensor.is_complex() else tensor.double().isfinite().all())


def _has_ties(tensor: Any) -> bool:
    return not tensor.is_complex() and len(tensor.double().unique()) < tensor.numel()


def _depends_on_ties(case: Case, output: int, expected: Any) -> bool:
    call = case.program.call
    name, returns = family(str(call.op)), call.op._schema.returns
    if any(word in name for word in _PICKS_A_POSITION):
        is_position = expected.dtype == torch.int64 and (name.startswith("arg") or (len(returns) > 1 and output > 0))
        if is_position:
            return _has_ties(call.tensors[0])
    # Which of two writes to one place wins is not defined.
    overwrites = any(word in name for word in ("scatter", "put", "index_copy", "unpool")) and not (
        "add" in name or "reduce" in str(call.op) or call.given.get("accumulate") or "value" in str(call.op)
    )
    indices = [tensor for parameter, tensor in call.named_tensors if parameter in ("index", "indices")]
    if overwrites and "scatter" in name and indices and indices[0].ndim:
        ordered = indices[0].sort(call.value("dim")).values
        return bool((ordered.diff(dim=call.value("dim")) == 0).any())
    return overwrites and bool(indices) and all(map(_has_ties, indices))


def what_it_needs(case: Case, output: int, expected: Any, wrong: Any, pieces: list[Any]) -> Needs | None:
    inputs = list(case.program.inputs.values())
    if not all(map(_is_finite, inputs)) or not expected[wrong].isfinite().any():
        return "NaN or infinity"
    # A losing share of a max or min may lie outside the op's domain, where the whole tensor does not.
    has_losing_shares = any(text in ("P(max)", "P(min)") for placements in case.placements for text in placements)
    if has_losing_shares and not all(map(_is_finite, pieces)):
        return "NaN or infinity"
    if expected.dtype in _NARROW:
        limits = torch.iinfo(expected.dtype)
        shares = [piece.double() for held in case.pieces for piece in held if not piece.is_complex()]
        if any(bool(((share < limits.min) | (share > limits.max)).any()) for share in shares):
            return "overflow"
    if expected.dtype == torch.int64 and any(bool((t.double().abs() > 2**53).any()) for t in [expected, *pieces]):
        return "overflow"
    return "ties" if _depends_on_ties(case, output, expected) else None
