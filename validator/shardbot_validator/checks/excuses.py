"""Tells the faults that may block from those that need edge values, or that are not DTensor's or no user could meet."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from shardbot_validator.cases import layouts
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.ops.programs import OpProgram, with_calls
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.reference import expected_outputs
from shardbot_validator.cases.values import magnitude
from shardbot_validator.checks.comparison import differing
from shardbot_validator.internals import ops
from shardbot_validator.protocol.names import family, is_backward
from shardbot_validator.protocol.placement import MAX, MIN
from shardbot_validator.protocol.report.findings import Needs

_NARROW = (torch.uint8, torch.int8, torch.int16)
_NEAR_HALF_OVERFLOW = torch.finfo(torch.float16).max ** 0.5 / 4


def _is_finite(tensor: Any) -> bool:
    return bool(tensor.cfloat().isfinite().all() if tensor.is_complex() else tensor.double().isfinite().all())


def _has_ties(tensor: Any) -> bool:
    return not tensor.is_complex() and len(tensor.double().unique()) < tensor.numel()


def _is_a_position_among_ties(program: OpProgram, output: int, expected: Any) -> bool:
    """Such an output ignores a shift of all values, and changes with how ties are broken."""
    first = program.call.tensors[0]
    if expected.dtype != torch.int64 or not _has_ties(first):
        return False
    order = torch.arange(first.numel()).reshape(first.shape) / first.numel()
    distinct = first.double().unique()
    step = float(distinct.diff().min()) / 2 if len(distinct) > 1 else 1.0

    def on(nudge: Any) -> Any:
        def nudged(call: Any) -> Any:
            rest = (t.double() if t.is_floating_point() else t for t in call.tensors[1:])
            return call.with_tensors([first.double() + nudge, *rest])

        return expected_outputs(with_calls(program, nudged), "cpu")[output]

    try:
        return torch.equal(on(1), expected) and not torch.equal(on(step * order), on(-step * order))
    except Exception:  # The op takes no floats, so it compares no values.
        return False


def _overwrites_one_place_twice(program: OpProgram) -> bool:
    """Which of two writes to one place wins is not defined."""
    call = program.call
    name = family(str(call.op))
    overwrites = any(word in name for word in ("scatter", "put", "index_copy", "unpool")) and not (
        "add" in name or "reduce" in str(call.op) or call.given.get("accumulate") or "value" in str(call.op)
    )
    indices = [tensor for parameter, tensor in call.named_tensors if parameter in ("index", "indices")]
    if overwrites and "scatter" in name and indices and indices[0].ndim:
        ordered = indices[0].sort(call.value("dim")).values
        return bool((ordered.diff(dim=call.value("dim")) == 0).any())
    return overwrites and bool(indices) and all(map(_has_ties, indices))


def overflowed(expected: Any, actual: Any) -> bool:
    return bool(
        actual.dtype == torch.float16
        and actual.shape == expected.shape
        and (expected.isfinite() > actual.isfinite()).any()
    )


def _is_near_half_overflow(inputs: Iterable[Any]) -> bool:
    return any(tensor.dtype == torch.float16 and magnitude(tensor) > _NEAR_HALF_OVERFLOW for tensor in inputs)


def widened(program: OpProgram) -> OpProgram:
    return with_calls(
        program, lambda call: call.with_tensors(t.double() if t.is_floating_point() else t for t in call.tensors)
    )


def where_the_plain_op_overflows(case: Case, output: int, expected: Any) -> Any:
    """A mask of the elements that have no right value to compare with. Dividing by zero is no overflow."""
    inputs, infinite = case.program.inputs.values(), expected.isinf()
    if infinite.any() and all(map(_is_finite, inputs)):
        if _is_near_half_overflow(inputs):
            return infinite
        if isinstance(case, OpCase):
            with contextlib.suppress(Exception):  # It has no float64 kernel.
                return infinite & torch.as_tensor(expected_outputs(widened(case.program), "cpu")[output]).isfinite()
    return torch.zeros_like(infinite)


def what_it_needs(case: Case, output: int, expected: Any, wrong: Any, pieces: list[Any]) -> Needs | None:
    inputs = list(case.program.inputs.values())
    if not all(map(_is_finite, inputs)) or case.shares == "nan":
        return "NaN or infinity"
    if _is_near_half_overflow(inputs):
        return "overflow"
    # A losing share of a max or min may lie outside the op's domain, where the whole tensor does not.
    has_losing_shares = any(placement in (MAX, MIN) for placements in case.placements for placement in placements)
    if not expected[wrong].isfinite().any() or (has_losing_shares and not all(map(_is_finite, pieces))):
        return "NaN or infinity"
    if expected.dtype in _NARROW:
        limits = torch.iinfo(expected.dtype)
        shares = [piece.double() for held in case.pieces for piece in held if not piece.is_complex()]
        if any(bool(((share < limits.min) | (share > limits.max)).any()) for share in shares):
            return "overflow"
    if expected.dtype in (torch.int64, torch.int32):
        limit = min(2**53, torch.iinfo(expected.dtype).max // 4)
        if any(bool((tensor.double().abs() > limit).any()) for tensor in [expected, *pieces]):
            return "overflow"
    if isinstance(case, OpCase):
        program = case.program
        return (
            "ties"
            if _is_a_position_among_ties(program, output, expected) or _overwrites_one_place_twice(program)
            else None
        )
    return None


def is_beyond_reach(case: OpCase) -> bool:
    """Only autograd calls a backward op, and its gradients are floats, of the dtype that the saved tensors have."""
    tensors = case.program.call.tensors
    is_gradient = tensors[0].is_floating_point() or tensors[0].is_complex()
    is_mixed = torch.float64 in (dtypes := {tensor.dtype for tensor in tensors}) and torch.float32 in dtypes
    return is_backward(case.subject) and (not is_gradient or is_mixed)


@functools.lru_cache(maxsize=64)
def depends_on_layout(program: OpProgram, device: str) -> bool:
    """Whether the plain op gives other values when an input lies otherwise in memory."""

    def outputs(laid_out: dict[str, str]) -> list[Any]:
        return expected_outputs(replace(program, layouts=laid_out), device)

    others = [
        {name: layout}
        for name, tensor in program.inputs.items()
        for layout in ("transposed", "sliced", "channels_last")
        if layouts.fits(layout, tensor)
    ]
    for laid_out in [program.layouts, *others]:
        with contextlib.suppress(Exception):  # A kernel that refuses a layout does not disagree.
            for dense, other, judged in zip(outputs({}), outputs(laid_out), program.judged, strict=True):
                if judged == "values" and differing(torch.as_tensor(dense), torch.as_tensor(other)) is not None:
                    return True
    return False


def with_contiguous_kernels() -> contextlib.AbstractContextManager[Any]:
    def on_copies(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_kernel = op.namespace == "aten" and not (op.is_view or ops.is_mutable(op))
        return op(*(ops.map_tensors(lambda tensor: tensor.contiguous(), args) if is_kernel else args), **kwargs)

    return ops.Intercepting(on_copies)
