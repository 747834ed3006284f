"""What a program's plain twin gives, and which of its outputs have values worth comparing."""

import functools
from typing import Any

import torch

from shardbot_validator.cases.gpu import kernels_on
from shardbot_validator.cases.margins import WithMargins
from shardbot_validator.cases.programs import Judged, Program
from shardbot_validator.cases.values import identical, magnitude
from shardbot_validator.internals.ops import marking_uninitialised_memory, tree_leaves


def run_plain(program: Program, tensors: list[Any], rank: int = 0, device: str = "cpu") -> list[Any]:
    """It may write to `tensors`."""
    inputs = [program.laid_out(name, tensor) for name, tensor in zip(program.inputs, tensors, strict=True)]
    with kernels_on(device):
        result = program.plain(inputs, {"rank": rank})
    results = [result] if torch.is_tensor(result) else tree_leaves(result)
    return [output.detach().cpu() if torch.is_tensor(output) else output for output in results]


@functools.lru_cache(maxsize=512)
def _expected(program: Program, device: str, rank: int) -> list[Any]:
    return run_plain(program, [tensor.clone() for tensor in program.inputs.values()], rank, device)


def expected_outputs(program: Program, device: str, rank: int = 0) -> list[Any]:
    """Raises if the program is invalid."""
    return _expected(program, device, rank if program.plain.setting else 0)


def alike(left: Any, right: Any) -> bool:
    """Allows for another order of summation, which a deterministic kernel may use."""
    if not (torch.is_tensor(left) and left.is_floating_point() and left.shape == right.shape):
        return identical(left, right)
    return bool(torch.allclose(left.double(), right.double(), rtol=0.01, atol=0.01 * magnitude(left), equal_nan=True))


def _is_marked(output: Any) -> bool:
    if not torch.is_tensor(output) or output.dtype == torch.bool:
        return False
    is_integer = not (output.is_floating_point() or output.is_complex())
    return bool((output == torch.iinfo(output.dtype).max if is_integer else output != output).any())


def _judged(output: Any, marked: Any) -> Judged:
    """`marked` is the same output, with uninitialised memory marked and other values past each input's end."""
    if output is None:
        return "nothing"
    if identical(output, marked):
        return "values"
    if _is_marked(marked):
        return "shape"
    if not alike(output, marked):
        raise ValueError("its result depends on memory outside its arguments")
    return "values"


def what_is_defined(program: Program, device: str, *, is_random: bool, most: int) -> tuple[list[Any], list[Judged]]:
    """The outputs, and how much of each to judge. Raises if the program is invalid, even where torch does not."""

    def run(*, high: bool) -> list[Any]:
        inputs = WithMargins(program.inputs.values(), high=high)
        outputs = run_plain(program, inputs.tensors, device=device)
        if inputs.were_written():
            raise ValueError("it writes past the end of a tensor")
        return outputs

    outputs = run(high=False)
    if sum(output.numel() for output in outputs if torch.is_tensor(output)) > most:
        raise ValueError(f"its result has over {most:,} elements, which is shardbot's limit")
    if is_random:
        return outputs, ["nothing" if output is None else "shape" for output in outputs]
    with marking_uninitialised_memory():
        marked = run(high=True)
    return outputs, [_judged(first, second) for first, second in zip(outputs, marked, strict=True)]
