"""Examples of real size become small calls that the op still accepts."""

import torch
from torch import Tensor

from shardbot_validator.library.samples import call_of, samples_from, samples_from_schema


def define(function):
    return torch.library.custom_op(f"samples::{function.__name__}", mutates_args=())(function)._opoverload


@define
def blocks_of_128(x: Tensor) -> Tensor:
    return x.view(len(x), -1, 128).amax(-1)


@define
def heads(packed: Tensor, count: int, width: int) -> Tensor:
    return packed.view(len(packed), 3, count, width).sum(1)


@define
def segments(x: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    assert offsets[0] == 0 and offsets[-1] == len(x)
    return x * weights.repeat_interleave(offsets.diff())[:, None]


@define
def pick(x: Tensor, rows: Tensor) -> Tensor:
    return x[rows]


@define
def project(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight.t())


def shapes(call):
    return [list(tensor.shape) for tensor in call.tensors]


def test_a_block_size_that_is_built_in_still_divides():
    smallest, *others = samples_from(call_of(blocks_of_128, [torch.randn(128, 1024)], {}))
    assert shapes(smallest) == [[4, 128]]
    assert [[4, 384]] in map(shapes, others)


def test_sizes_shrink_with_the_arguments_that_they_depend_on():
    smallest, *_ = samples_from(call_of(heads, [torch.randn(509, 3 * 12 * 64), 12, 64], {}))
    assert shapes(smallest) == [[4, 3 * smallest.given["count"] * smallest.given["width"]]]
    assert smallest.elements <= 100


def test_offsets_still_span_their_tensor():
    example = [torch.randn(1000, 64), torch.arange(0, 1001, 20), torch.randn(50)]
    smallest, *_ = samples_from(call_of(segments, example, {}))
    assert smallest.elements <= 50


def test_indices_stay_in_range_and_ones_become_telling():
    smallest, *_ = samples_from(call_of(pick, [torch.ones(50257, 8), torch.randint(50257, (300,))], {}))
    table, rows = smallest.tensors
    assert smallest.elements <= 50
    assert len(table.unique()) == table.numel()
    assert 1 < len(rows.unique()) <= len(table)


def test_a_schema_alone_gives_operands_that_fit_each_other():
    (rows, width), (outputs, same_width), bias = shapes(samples_from_schema(project)[0])
    assert (same_width, bias) == (width, [outputs])
    assert rows > 1
