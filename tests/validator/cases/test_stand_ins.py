"""The plain kernels that stand in for CUDA's, and the calls that are planned with them."""

import functools

import pytest
import torch
from torch.nn import functional

from shardbot_validator.cases.ops.programs import RANDOM_STATE
from shardbot_validator.cases.ops.selection import Selector
from shardbot_validator.cases.reference import expected_outputs
from shardbot_validator.cases.stand_ins import CUDNN, EFFICIENT, FLASH, STOOD_IN_FOR, standing_in
from shardbot_validator.checks.comparison import differing
from shardbot_validator.checks.on_a_gpu import NotForTheGpu, for_the_gpu
from shardbot_validator.internals import ops
from shardbot_validator.internals.dtensor import rule_kinds
from shardbot_validator.protocol.scope import Scope

FORWARD = [f"aten.{name}.default" for name in (FLASH, EFFICIENT, CUDNN)]
BACKWARD = [f"aten.{name}_backward.default" for name in (FLASH, EFFICIENT, CUDNN)]


@functools.cache
def samples(op):
    with standing_in(op):
        return [chosen.program for chosen in Selector(ops.overload(op), [], Scope(), "cpu").samples]


def operands(program):
    return program.call.with_tensors(program.variant.tensors).given


def torchs_own(given):
    """Its output, and the queries, keys, values and bias that it came from."""
    query, key = given["query"], given["key"]
    bias = given.get("attn_bias")
    bias = torch.zeros(query.shape[2], key.shape[2]) if bias is None else bias
    leaves = [tensor.double().requires_grad_() for tensor in (query, key, given["value"], bias)]
    hidden = torch.full((query.shape[2], key.shape[2]), -torch.inf).triu(1) if given.get("is_causal") else 0
    options = {"scale": given.get("scale"), "enable_gqa": True}
    return functional.scaled_dot_product_attention(*leaves[:3], leaves[3] + hidden, **options), leaves


def test_every_rule_has_a_kernel_on_the_cpu_or_one_that_stands_in():
    assert [op for op in rule_kinds() if not (ops.runs_on(op, "cpu") or str(op) in STOOD_IN_FOR)] == []


@pytest.mark.parametrize("op", FORWARD + BACKWARD)
def test_a_plain_attention_kernel_agrees_with_torchs_own_attention(op):
    judged = [program for program in samples(op) if program.judged[0] == "values"]
    assert len(judged) > 12
    for program in judged:
        given = operands(program)
        out, leaves = torchs_own(given)
        grad = given.get("grad_out", given.get("grad_out_"))
        wanted = [out] if grad is None else torch.autograd.grad(out, leaves, grad.double())
        with standing_in(op):
            outputs = expected_outputs(program, "cpu")
        for want, output in zip(wanted, outputs, strict=False):
            assert output is None or differing(want.detach().to(output.dtype), output) is None, program.call.signature


@pytest.mark.parametrize("op", STOOD_IN_FOR)
def test_a_plain_kernel_gives_the_shapes_and_dtypes_that_torch_expects_of_cudas(op):
    assert samples(op)
    for program in samples(op):
        with standing_in(op):
            outputs = expected_outputs(program, "cpu")
            on_meta = program.call.run(tensor.to("meta") for tensor in program.call.tensors)
        for output, meta in zip(outputs, on_meta, strict=True):
            assert not torch.is_tensor(output) or (output.shape, output.dtype) == (meta.shape, meta.dtype)


def test_the_plain_rms_norm_agrees_with_torchs_own_and_is_gone_afterwards():
    x, weight, grad = (torch.randn(shape).requires_grad_() for shape in ((2, 4, 6), (4, 6), (2, 4, 6)))
    with standing_in("aten._fused_rms_norm_backward.default"):
        fused = torch.ops.aten._fused_rms_norm(x, [4, 6], weight, 0.5)[0]
        of_fused = torch.autograd.grad(fused, [x, weight], grad)
    own = functional.rms_norm(x, [4, 6], weight, 0.5)
    assert "Fused" in fused.grad_fn.name()
    assert "Fused" not in own.grad_fn.name()
    torch.testing.assert_close([fused, *of_fused], [own, *torch.autograd.grad(own, [x, weight], grad)])


@pytest.mark.parametrize("op", FORWARD + BACKWARD)
def test_attention_is_planned_with_each_kind_of_mask_scale_and_size(op):
    calls = [operands(program) for program in samples(op)]
    assert {(bool(call.get("is_causal")), call.get("scale")) for call in calls} >= {(True, None), (False, 0.5)}
    assert {call.get("dropout_p") for call in calls} == {0.0, 0.5}
    assert any(len({*call["query"].shape[2:], call["key"].shape[2]}) == 3 for call in calls)
    if EFFICIENT not in op:
        assert {1, 2} <= {call["key"].shape[1] for call in calls if call["query"].shape[1] > call["key"].shape[1]}
    biases = [call.get("attn_bias") for call in calls]
    shared = {
        tuple(1 in (bias.shape[dim], bias.stride(dim) + 1) for dim in (0, 1)) for bias in biases if bias is not None
    }
    assert any(bias is None for bias in biases)
    assert len(shared) == (0 if FLASH in op else 4)


@pytest.mark.parametrize("op", BACKWARD)
def test_a_backward_call_leaves_out_what_its_forward_call_did_not_give(op):
    assert {program.call.given.get("cum_seq_q") for program in samples(op)} == {None}


@pytest.mark.parametrize("op", FORWARD)
def test_the_random_state_that_cuda_may_leave_unset_is_not_judged_by_value(op):
    names = [result.name for result in ops.returns(ops.overload(op))]
    judged = dict(zip(names, samples(op)[0].judged, strict=True))
    assert [how for name, how in judged.items() if name in RANDOM_STATE] == ["shape", "shape"]
    assert judged["output"] == "values"


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("op", STOOD_IN_FOR)
def test_a_plain_kernel_agrees_with_cudas(op):
    compared = 0
    for program in (program for program in samples(op) if program.judged[0] == "values"):
        with standing_in(op):
            try:
                for_the_gpu(program)
            except NotForTheGpu:
                continue
            plain, real = (expected_outputs(program, device) for device in ("cpu", "cuda"))
        for own, other in list(zip(plain, real, strict=True))[: 4 if "backward" in op else 1]:
            assert own is None or differing(own, other) is None, program.call.signature
        compared += 1
    assert compared
