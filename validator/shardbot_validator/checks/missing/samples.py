"""The calls that a rule is tried on, and their arguments as a strategy would see them."""

import functools
import itertools
import keyword
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import literal
from shardbot_validator.cases.ops.deriving import type_of
from shardbot_validator.cases.ops.programs import OpProgram, Variant, valid_program
from shardbot_validator.cases.reference import run_plain
from shardbot_validator.internals.ops import parameters, returns
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.strategies import Argument

_TAKEN = ("d", "ndim", "named_dims", "op", "strategies", "reduce_op", "size_at", "follow", "torch", "aten")
_BUILTINS_USED = ("len", "max", "min", "sum", "range", "hasattr", "getattr")
_CALLS_IN_EVERY_MODE, _MOST_MODES = 2, 24


@functools.cache
def arguments_of(op: Any) -> list[Argument]:
    def described(name: str, parameter: Any) -> Argument:
        kind, is_taken = type_of(parameter), keyword.iskeyword(name) or name in (*_TAKEN, *_BUILTINS_USED)
        return Argument(
            name=name,
            variable=f"{name}_meta" if "Tensor" in kind else f"{name}_arg" if is_taken else name,
            kind="tensor" if kind == "Tensor" else "tensors" if "Tensor" in kind else "other",
            is_keyword=parameter.kwarg_only,
            default=literal(parameter.default_value) if parameter.has_default_value() else None,
        )

    return [described(name, parameter) for name, parameter in parameters(op).items()]


@dataclass(frozen=True, eq=False)
class Sample:
    program: OpProgram
    tensors: list[Any]
    device: str

    def run(self, tensors: Iterable[Any]) -> list[Any]:
        return run_plain(self.program, [tensor.contiguous() for tensor in tensors], device=self.device)

    @cached_property
    def expected(self) -> list[Any]:
        return self.run(self.tensors)

    @cached_property
    def values(self) -> dict[str, Any]:
        """By the variable of each argument."""
        return {own.variable: self.program.call.value(own.name) for own in arguments_of(self.program.call.op)}

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """An expression for each tensor."""
        return tuple(
            f"{variable}[{index}]" if isinstance(value, list) else variable
            for variable, value in self.values.items()
            for index, item in enumerate(value if isinstance(value, list) else [value])
            if torch.is_tensor(item)
        )

    @cached_property
    def can_be_judged(self) -> bool:
        try:
            tensors = [*self.tensors, *self.expected]
        except Exception:  # Kernels reject a call with any kind of error.
            return False
        return all(torch.is_tensor(tensor) and tensor.numel() for tensor in tensors)

    @cached_property
    def is_finite(self) -> bool:
        return all(tensor.itemsize == 1 or bool(tensor.isfinite().all()) for tensor in [*self.tensors, *self.expected])

    @cached_property
    def is_rounded(self) -> bool:
        """In half precision, a right reduction may differ by more than a wrong one."""
        return any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in self.tensors)

    @cached_property
    def is_telling(self) -> bool:
        """Many wrong rules hold for a constant result."""
        varies = (bool((out != out.flatten()[0]).any() if out.numel() > 1 else out != 0) for out in self.expected)
        return self.is_finite and not self.is_rounded and all(varies)

    def with_tensor(self, index: int, tensor: Any) -> "Sample":
        return replace(self, tensors=[*self.tensors[:index], tensor, *self.tensors[index + 1 :]])


def samples_of(programs: Iterable[OpProgram | None], device: str) -> dict[OpProgram, Sample]:
    """Leaves out the calls whose rule no row of placements states: those that write, draw or return a list."""
    samples = (
        Sample(program, list(program.inputs.values()), device)
        for program in dict.fromkeys(programs)
        if program and program.variant.is_bare and not program.mutated and set(program.judged) == {"values"}
        if all(str(result.type) == "Tensor" for result in returns(program.call.op))
    )
    return {sample.program: sample for sample in samples if sample.can_be_judged}


def modes_of(samples: list[Sample]) -> dict[str, list[Any]]:
    """The arguments that choose among a few behaviours, by name, each with its known values."""
    modes: dict[str, list[Any]] = {}
    for name, parameter in parameters(samples[0].program.call.op).items():
        if type_of(parameter) == "bool":
            modes[name] = [False, True]
        elif type_of(parameter) == "str" or name == "reduction":
            modes[name] = sorted({sample.program.call.value(name) for sample in samples}, key=repr)
    return modes


def in_every_mode(samples: list[Sample]) -> Iterator[OpProgram | None]:
    """A plan covers pairs of choices, so a condition on two could hide a third that breaks the rule."""
    modes, device = modes_of(samples), samples[0].device
    if not modes or device != "cpu" or is_backward(str(samples[0].program.call.op)):  # Saved tensors fit one mode.
        return
    for sample in itertools.islice((sample for sample in samples if sample.is_telling), _CALLS_IN_EVERY_MODE):
        for values in itertools.islice(itertools.product(*modes.values()), _MOST_MODES):
            call = sample.program.call.with_values(**dict(zip(modes, values, strict=True)))
            if call.signature != sample.program.call.signature:
                yield valid_program(Variant(call), device)
