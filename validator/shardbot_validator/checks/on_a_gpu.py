"""Which of an op's cases a GPU may run, and how much of each it can judge. They were planned on the CPU."""

import functools
from dataclasses import replace
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.programs import OpProgram
from shardbot_validator.cases.programs import Judged
from shardbot_validator.cases.reference import alike, expected_outputs
from shardbot_validator.internals.ops import error_on_fake_cuda_tensors


class NotForTheGpu(Exception):
    """The call is valid on the CPU alone. That says nothing about DTensor."""


def _has_offsets_out_of_order(call: Call) -> bool:
    """The ends of groups. CUDA asserts on the device that they rise within an operand, and then never works again."""
    if (offsets := call.given.get("offs")) is None:
        return False
    first, second = call.tensors[:2]
    grouped = second.shape[-1] if first.ndim == 3 else first.shape[1 if second.ndim == 2 else 0]
    ends = [0, *offsets.flatten().tolist(), grouped]
    return ends != sorted(ends)


def why_cuda_rejects(program: OpProgram) -> str | None:
    """As far as that can be told without a GPU."""
    tensors = [program.laid_out(name, tensor) for name, tensor in program.inputs.items()]
    if program.mutated:
        return "it writes to its operands, of which the GPU gets copies"
    for call in filter(None, (program.variant.before, program.call)):
        if _has_offsets_out_of_order(call):
            return "its offsets are out of order"
        if not program.preparation and (error := error_on_fake_cuda_tensors(call.run, tensors)):
            return error
    return None


def _outputs_on_the_gpu(program: OpProgram) -> list[Any]:
    try:
        return expected_outputs(program, "cuda")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Kernels reject a call with any kind of error.
        torch.cuda.synchronize()  # Raises if the GPU has failed, which must not pass for a rejection.
        raise NotForTheGpu(str(error)) from error


def _form(output: Any) -> object:
    return (output.shape, output.dtype) if torch.is_tensor(output) else type(output)


def _still_judged(judged: Judged, on_cpu: Any, on_gpu: Any) -> Judged:
    """DTensor infers forms for the CPU, where its mesh is. And CUDA leaves some outputs unset that the CPU sets."""
    if judged != "nothing" and _form(on_cpu) != _form(on_gpu):
        raise NotForTheGpu("its results have other shapes or dtypes there")
    return "shape" if judged == "values" and not alike(on_cpu, on_gpu) else judged


@functools.lru_cache(maxsize=64)
def for_the_gpu(program: OpProgram) -> OpProgram:
    """Raises NotForTheGpu, or the GPU's own failure."""
    if why := why_cuda_rejects(program):
        raise NotForTheGpu(why)
    on_gpu = _outputs_on_the_gpu(program)
    try:
        on_cpu = expected_outputs(program, "cpu")
    except NotImplementedError:  # It was planned on the GPU.
        return program
    if len(on_cpu) != len(on_gpu):
        raise NotForTheGpu("it has another number of results there")
    return replace(program, judged=tuple(map(_still_judged, program.judged, on_cpu, on_gpu)))
