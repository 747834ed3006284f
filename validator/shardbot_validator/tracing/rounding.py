"""Compares a call of a real run with the plain op, and tells a wrong result from rounding.

A run's values are not ours to choose: its gradients may be tiny, and its sums long. So no fixed tolerance will do.
What rounding can explain is measured, by nudging each input in its last digit and asking the plain op again.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardbot_validator.cases.values import generator, identical, magnitude
from shardbot_validator.checks.comparison import NO_OUTPUT, WRONG_COUNT, WRONG_VALUES, spec_problem
from shardbot_validator.internals.ops import marking_uninitialised_memory
from shardbot_validator.tracing.joining import Joined
from shardbot_validator.tracing.pieces import NotCompared, Spread
from shardbot_validator.tracing.recording import outputs_of

_MARGIN = 4
_NUDGES = 3
_GROSS = 0.02
"""Of the result's magnitude. No other order of summation, and no other device's kernel, is off by as much."""
_GROSS_SHARE = 0.25
"""Of a result's integers. Fewer may be positions among ties."""
_ABOUT_MEMORY = ("as_strided", "is_set_to", "is_pinned", "set_", "record_stream")


@dataclass(frozen=True)
class Deviation:
    problem: str
    output: int = 0
    expected: Any = None
    actual: Any = None
    is_certain: bool = True
    """False where rounding is unlikely to explain it, yet could."""


def _plain(joined: Joined, tensors: list[Any]) -> list[Any]:
    copies = [tensor.clone() for tensor in tensors]
    return outputs_of(joined.call, joined.call.run(copies), copies)


def _epsilon(tensor: Any) -> float:
    return float(torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() or tensor.is_complex() else 0


def _wide(tensor: Any) -> Any:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


class _Reference:
    """The plain op's outputs, and on demand how far rounding could move them."""

    def __init__(self, joined: Joined) -> None:
        self._joined = joined
        try:
            self.outputs = _plain(joined, joined.call.tensors)
        except NotImplementedError as error:
            raise NotCompared("the plain op has no kernel for the CPU") from error
        except Exception as error:  # Kernels reject a call with any kind of error.
            raise NotCompared(f"the plain op raises {type(error).__name__} on the gathered inputs") from error

    def _nudged(self, direction: Callable[[Any], Any]) -> list[Any]:
        """Each share of a pending sum is rounded on its own, and shares may dwarf their sum."""
        tensors = []
        for whole, spread in zip(self._joined.call.tensors, self._joined.inputs, strict=True):
            if whole.is_floating_point():
                is_sum = any(placement.reduction in ("sum", "avg") for placement in spread.placements)
                size = spread.wholes(lambda pieces: [p.abs() for p in pieces])[0] if is_sum else whole
                step = _epsilon(whole) * _wide(size).abs().nan_to_num(0, 0, 0) * direction(whole)
                whole = (_wide(whole) + step).to(whole.dtype)
            tensors.append(whole)
        return tensors

    def _on_each(self, inputs: list[list[Any]]) -> list[list[Any]]:
        results = []
        for tensors in inputs:
            with contextlib.suppress(Exception):  # No float64 kernel, or a nudge out of the op's domain.
                results.append(_plain(self._joined, tensors))
        return results

    @functools.cached_property
    def marked(self) -> list[Any]:
        with marking_uninitialised_memory():
            return next(iter(self._on_each([self._joined.call.tensors])), self.outputs)

    @functools.cached_property
    def likely(self) -> list[list[Any]]:
        source = generator(0)
        nudged = [self._nudged(lambda t: 2 * torch.randint(2, t.shape, generator=source) - 1) for _ in range(_NUDGES)]
        return self._on_each([[_wide(t) if t.is_floating_point() else t for t in self._joined.call.tensors], *nudged])

    @functools.cached_property
    def at_worst(self) -> list[list[Any]]:
        """With every error in one direction."""
        return self._on_each([self._nudged(lambda tensor: 1), self._nudged(lambda tensor: -1)])


def _in_values(joined: Joined, reference: _Reference, index: int, actual: Any) -> Deviation | None:
    expected, inputs = torch.as_tensor(reference.outputs[index]), joined.call.tensors
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Deviation(WRONG_VALUES, index, expected, actual)
    if identical(expected, actual):
        return None

    def others(results: list[list[Any]]) -> list[Any]:
        own = (torch.as_tensor(outputs[index]) for outputs in results if outputs[index] is not None)
        return [_wide(other) for other in own if other.shape == expected.shape]

    wanted = _wide(expected)
    is_defined = wanted.isfinite() & (wanted == _wide(torch.as_tensor(reference.marked[index])))
    error = (_wide(actual) - wanted).abs().nan_to_num(torch.inf, torch.inf).where(is_defined, 0)
    if not _epsilon(expected):
        is_stable = functools.reduce(torch.logical_and, [own == wanted for own in others(reference.likely)], is_defined)
        share = float(((actual != expected) & is_stable).double().mean())
        is_certain = share > _GROSS_SHARE and expected.numel() > 1 / _GROSS_SHARE
        return Deviation(WRONG_VALUES, index, expected, actual, is_certain) if share else None

    def moved(results: list[list[Any]]) -> float:
        return max((magnitude((other - wanted).where(is_defined, 0)) for other in others(results)), default=0)

    largest, size = float(error.max()), magnitude(wanted.where(is_defined, 0))
    last_digit = max(map(_epsilon, [expected, *inputs])) * max(size, *map(magnitude, joined.outputs[index].locals))
    if largest <= _MARGIN * last_digit or largest <= (likely := _MARGIN * (last_digit + moved(reference.likely))):
        return None
    may_overflow = expected.dtype == torch.float16 or not all(bool(_wide(t).isfinite().all()) for t in inputs)
    is_certain = largest > max(likely + _MARGIN * moved(reference.at_worst), _GROSS * size)
    return Deviation(WRONG_VALUES, index, expected, actual, is_certain and not (largest == torch.inf and may_overflow))


def _in_spec(index: int, expected: Any, spread: Spread) -> Deviation | None:
    ranks = [piece.held for piece in spread.pieces]
    if any(held.local is None for held in ranks):
        return Deviation(NO_OUTPUT, index, expected)
    problem = spread.placements and spec_problem(expected, ranks, spread.pieces[0].mesh)
    return Deviation(problem, index, expected) if problem else None


def _has_values(joined: Joined) -> bool:
    call = joined.call
    if "dropout_p" in call.parameters:
        return not call.value("dropout_p")
    return torch.Tag.nondeterministic_seeded not in call.op.tags


def deviation_of(joined: Joined) -> Deviation | None:
    """Raises NotCompared."""
    name = joined.note.op.split(".")[1]
    if name.startswith(_ABOUT_MEMORY):
        raise NotCompared("its result depends on where its input lies in memory")
    reference = _Reference(joined)
    if len(reference.outputs) != len(joined.outputs):
        return Deviation(WRONG_COUNT)
    wanted = next(
        (joined.call.given[mask] for mask in ("output_mask", "grad_input_mask") if mask in joined.call.given), ()
    )
    judged = [
        (index, torch.as_tensor(expected), spread)
        for index, (expected, spread) in enumerate(zip(reference.outputs, joined.outputs, strict=True))
        if (torch.is_tensor(expected) or isinstance(expected, int | float)) and all(wanted[index : index + 1])
    ]
    if wrong := next(filter(None, (_in_spec(*output) for output in judged)), None):
        return wrong
    if not _has_values(joined):
        raise NotCompared("it is random, so only its shape and placements were checked")
    found = [
        deviation
        for index, expected, spread in judged
        if expected.numel() and "empty" not in name and "resize" not in name
        for actual in spread.wholes()
        if (deviation := _in_values(joined, reference, index, actual))
    ]
    return max(found, key=lambda deviation: deviation.is_certain, default=None)
