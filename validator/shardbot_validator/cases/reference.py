"""What the plain op does with a program: its outputs, and which of them have values worth comparing."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardbot_validator.cases.calls import Call, leaves
from shardbot_validator.cases.margins import WithMargins
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.values import magnitude

_MAX_OUTPUT_ELEMENTS = 50_000


@dataclass(frozen=True)
class Reference:
    outputs: list[Any]
    """None where the op defines no output."""
    has_values: list[bool]
    """False for a random or uninitialised output, of which only the shape and spec are checked."""


def _identical(left: Any, right: Any) -> bool:
    if not torch.is_tensor(left):
        return bool(left == right or left != left)
    if left.shape != right.shape:
        return False
    return torch.equal(left, right) or bool(((left == right) | (left != left) & (right != right)).all())


def _alike(left: Any, right: Any) -> bool:
    """Allows for another order of summation, which a deterministic kernel may use."""
    if not (torch.is_tensor(left) and left.is_floating_point() and left.shape == right.shape):
        return False
    return bool(torch.allclose(left.double(), right.double(), rtol=0.01, atol=0.01 * magnitude(left), equal_nan=True))


@contextlib.contextmanager
def _marking_uninitialised_memory() -> Iterator[None]:
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def _is_marked(output: Any) -> bool:
    if not torch.is_tensor(output) or output.dtype == torch.bool:
        return False
    is_integer = not (output.is_floating_point() or output.is_complex())
    return bool((output == torch.iinfo(output.dtype).max if is_integer else output != output).any())


def _has_values(output: Any, marked: Any) -> bool:
    """`marked` is the same output, with uninitialised memory marked and other values past each input's end."""
    if output is None or _identical(output, marked):
        return True
    if _is_marked(marked):
        return False
    if not _alike(output, marked):
        raise ValueError("its result depends on memory outside its arguments")
    return True


def _is_random(call: Call) -> bool:
    if "dropout_p" in call.parameters:
        return bool(call.value("dropout_p"))
    name = str(call.op)
    return torch.Tag.nondeterministic_seeded in call.op.tags or "empty" in name or "resize" in name


def program_for(call: Call, device: str) -> Program:
    """Finds what the call mutates by running it, since schemas do not always say. Raises if the call is invalid."""
    tensors = WithMargins(call.tensors, device).tensors
    call.run(tensors)
    mutated = [
        index
        for index, (name, original) in enumerate(call.named_tensors)
        if ((alias := call.parameters[name].alias_info) and alias.is_write)
        or not _identical(original, tensors[index].cpu())
    ]
    return Program(call, tuple(mutated))


@functools.lru_cache(maxsize=512)
def reference(program: Program, device: str) -> Reference:
    """Raises if the program is invalid."""

    def run(*, high: bool) -> list[Any]:
        inputs = WithMargins(program.inputs.values(), device, high=high)
        results = leaves(program.run(program.prepare(inputs.tensors)))
        if inputs.were_written():
            raise ValueError("it writes past the end of a tensor")
        return [result.detach().cpu() if torch.is_tensor(result) else result for result in results]

    outputs = run(high=False)
    if sum(output.numel() for output in outputs if torch.is_tensor(output)) > _MAX_OUTPUT_ELEMENTS:
        raise ValueError("the result is too large")
    if _is_random(program.call):
        return Reference(outputs, [False] * len(outputs))
    with _marking_uninitialised_memory():
        marked = run(high=True)
    for name in ("output_mask", "grad_input_mask"):
        for index, wanted in enumerate(program.call.given.get(name, ())):
            outputs[index] = outputs[index] if wanted else None
    return Reference(outputs, [_has_values(first, second) for first, second in zip(outputs, marked, strict=True)])


def _what_is_defined(program: Program, device: str) -> list[Any]:
    """The outputs, with zeros for the values that vary from run to run."""
    found = reference(program, device)
    return [
        output if has_values else torch.zeros_like(output) if torch.is_tensor(output) else None
        for output, has_values in zip(found.outputs, found.has_values, strict=True)
    ]


def have_same_results(first: Program, second: Program, device: str) -> bool:
    left, right = _what_is_defined(first, device), _what_is_defined(second, device)
    return len(left) == len(right) and all(
        type(one) is type(other) and _identical(one, other) for one, other in zip(left, right, strict=True)
    )
