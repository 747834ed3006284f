"""Examples of real size become small calls that the op still accepts."""

import pytest
import torch
from torch import Tensor

from shardbot_validator.cases.blocks import condensed, in_blocks, spread_source
from shardbot_validator.cases.ops.calls import decode, encode
from shardbot_validator.library.planning import plan
from shardbot_validator.library.samples import call_of, samples_from, samples_from_schema
from shardbot_validator.protocol.examples import Examples
from shardbot_validator.protocol.scope import Scope


def define(function):
    return torch.library.custom_op(f"samples::{function.__name__}", mutates_args=())(function)._opoverload


@define
def blocks_of_128(x: Tensor) -> Tensor:
    return x.view(len(x), -1, 128).amax(-1)


@define
def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.float().view(len(scales), 128, scales.shape[1], 128) * scales[:, None, :, None]).view(codes.shape)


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
    shared, smallest, *others = samples_from(call_of(blocks_of_128, [torch.randn(128, 5 * 128)], {}))
    assert (shapes(shared), shapes(smallest)) == ([[4, 256]], [[4, 128]])
    assert [[4, 384]] in map(shapes, others)


@pytest.mark.parametrize("tiles", [(1, 1), (7, 5)])
def test_tiles_and_their_scales_become_two_each_way_and_differ(tiles):
    codes = torch.randn(tiles[0] * 128, tiles[1] * 128).to(torch.float8_e4m3fn)
    shared, *_ = samples_from(call_of(dequantize, [codes, torch.rand(tiles)], {}))
    assert shapes(shared) == [[256, 256], [2, 2]]
    assert len(shared.tensors[0].float().view(2, 128, 2, 128).sum((1, 3)).unique()) == 4


@pytest.mark.parametrize("shape", [(256, 128), (3, 13, 50), (1030,)])
def test_a_large_tensor_in_blocks_is_stored_and_written_in_few_values(shape):
    tensor = in_blocks(torch.randn(shape))
    few = condensed(tensor)
    assert few.numel() == len(tensor.unique()) < 500
    assert len(str(encode(tensor))) < 12_000
    assert torch.equal(decode(encode(tensor)), tensor)
    assert torch.equal(eval(spread_source("few", shape)), tensor)


def test_no_case_of_a_librarys_op_is_on_a_flattened_mesh():
    forms = samples_from(call_of(pick, [torch.randn(6, 4), torch.tensor([1, 0, 3, 2])], {}))
    cases = plan(str(pick), Examples(forms=[[form.json for form in forms]]), 200, Scope()).cases.cases
    assert {case["mesh"].kind for case in cases if case["mesh"].ndim == 2} == {"whole"}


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
