import json
import math

import pytest
import torch
from shardbot_validator.cases.calls import Call, overload
from shardbot_validator.cases.plan import cases_for
from shardbot_validator.cases.selection import Selector

from shardbot_validator.cases.reference import have_same_results, program_for, reference
from shardbot_validator.names import family
from shardbot_validator.scope import Scope

aten = torch.ops.aten
MATRIX = torch.arange(24.0).reshape(4, 6) - 11.5


def chosen_for(op, *recorded, **scope):
    return Selector(overload(op), Scope(**scope)).choose(list(recorded))


def sources(chosen):
    return {entry.program.call.source("abcdefgh") for entry in chosen}


def test_a_call_survives_json_with_its_dtypes_and_special_values():
    tensor = torch.tensor([[math.inf, 1.5]], dtype=torch.float64)
    call = Call(aten.sum.dim_IntList, {"self": tensor, "dim": [-1], "dtype": torch.int32})
    restored = Call.from_json(json.loads(json.dumps(call.to_json())))
    assert restored.key == call.key
    assert restored.source("a") == "aten.sum.dim_IntList(a, [-1], dtype=torch.int32)"
    assert torch.equal(restored.tensors[0], tensor)


def test_a_skipped_argument_makes_the_later_ones_keywords():
    assert (
        Call(aten.amax.default, {"keepdim": True, "self": MATRIX}).source("a") == "aten.amax.default(a, keepdim=True)"
    )


@pytest.mark.parametrize("op", ["aten.add.Tensor", "aten.add_.Scalar", "aten._foreach_add_.List", "prims.add.default"])
def test_variants_share_a_family(op):
    assert family(op) == "add"


def test_one_sample_is_varied_over_dims_flags_dtypes_and_shapes():
    chosen = chosen_for("aten.sum.dim_IntList", Call(aten.sum.dim_IntList, {"self": MATRIX, "dim": [0]}))
    wanted = ["(a, [-1])", "(a, [])", "(a, None)", "(a, [0], True)", "(a, [0], dtype=torch.int64)"]
    assert {f"aten.sum.dim_IntList{arguments}" for arguments in wanted} <= sources(chosen)
    tensors = [entry.program.call.tensors[0] for entry in chosen]
    assert {torch.int64, torch.bool} <= {tensor.dtype for tensor in tensors}
    assert {(4, 4)} <= {tuple(tensor.shape) for tensor in tensors}


@pytest.mark.parametrize(
    ("op", "source"),
    [
        ("aten.add_.Tensor", "aten.add_.Tensor(a, b)"),
        ("aten.add.out", "aten.add.out(a, b, out=c)"),
        ("aten._foreach_add.List", "aten._foreach_add.List([a, b], [c, d])"),
        ("aten._foreach_add_.ScalarList", "aten._foreach_add_.ScalarList([a, b], [2, 3])"),
    ],
)
def test_variants_are_derived_from_the_functional_call(op, source):
    assert source in sources(chosen_for(op, Call(aten.add.Tensor, {"self": MATRIX, "other": MATRIX + 1})))


@pytest.mark.parametrize(
    "op",
    [
        "aten.relu6.default",
        "aten._fused_adam_.default",
        "aten._upsample_bicubic2d_aa_backward.default",
        "aten._scaled_mm.default",
        "aten._index_put_impl_.default",
        "aten.bernoulli.float_out",
        "aten.float_power_.Scalar",
        "aten._foreach_mm.default",
    ],
)
def test_an_op_with_no_samples_gets_calls_from_its_schema_the_table_or_autograd(op):
    assert chosen_for(op)


def test_a_backward_call_gets_other_sizes_and_tiling_windows_through_its_forward_call():
    tensors = {"grad_output": torch.ones(2, 4, 6), "input": torch.ones(2, 3, 6), "weight": torch.ones(4, 3, 3)}
    window = {"stride": [1], "padding": [1], "dilation": [1], "transposed": False, "output_padding": [0], "groups": 1}
    given = tensors | window | {"bias_sizes": [4], "output_mask": [True] * 3}
    chosen = chosen_for("aten.convolution_backward.default", Call(aten.convolution_backward.default, given))
    calls = [entry.program.call.given for entry in chosen]
    assert ([3], [0], 2) in [(call["stride"], call["padding"], call["grad_output"].shape[-1]) for call in calls]
    assert {5, 6} <= {size for call in calls for size in call["input"].shape}


def test_a_fused_optimizers_lists_always_agree_in_shape():
    for entry in chosen_for("aten._fused_adam.default"):
        given = entry.program.call.given
        assert len({tuple(t.shape for t in given[name]) for name in ("self", "grads", "exp_avgs", "exp_avg_sqs")}) == 1


def test_a_prim_of_floats_is_not_given_integers():
    chosen = chosen_for("prims.bessel_j0.default")
    assert {entry.program.call.tensors[0].is_floating_point() for entry in chosen} == {True}


def test_a_buffer_that_the_schema_does_not_mark_as_mutated_is_still_an_output():
    buffers = {"running_mean": torch.zeros(6), "running_var": torch.ones(6)}
    given = {"input": MATRIX, "weight": None, "bias": None, **buffers, "training": True, "momentum": 0.5, "eps": 0.1}
    assert program_for(Call(aten.native_batch_norm.default, given), "cpu").mutated == (1, 2)


@pytest.mark.parametrize(("training", "error"), [(False, "depends on memory outside"), (True, "writes past the end")])
def test_a_call_that_overruns_a_tensor_is_invalid_although_the_op_raises_nothing(training, error):
    too_short = {"running_mean": torch.zeros(1), "running_var": torch.ones(1)}
    given = {"input": MATRIX, "weight": None, "bias": None, **too_short, "momentum": 0.5, "eps": 0.1}
    program = program_for(Call(aten.native_batch_norm.default, given | {"training": training}), "cpu")
    with pytest.raises(ValueError, match=error):
        reference(program, "cpu")


@pytest.mark.parametrize("op", [aten.rand_like.default, aten.empty_like.default])
def test_random_and_uninitialised_values_are_not_compared(op):
    assert reference(program_for(Call(op, {"self": MATRIX}), "cpu"), "cpu").has_values == [False]


def test_values_that_vary_from_run_to_run_do_not_steer_the_choice_of_cases():
    first, second, wider = (
        program_for(Call(aten.rand_like.default, {"self": tensor}), "cpu") for tensor in (MATRIX, MATRIX, MATRIX.t())
    )
    assert have_same_results(first, second, "cpu")
    assert not have_same_results(first, wider, "cpu")


def test_the_number_of_cases_does_not_grow_as_the_product_of_placements():
    def cases(inputs):
        base = chosen_for("aten.stack.default", Call(aten.stack.default, {"tensors": [MATRIX] * inputs}))[0]
        return len(cases_for(base, Scope()))

    assert cases(8) <= 2 * cases(3)


def test_cases_depend_on_the_seed_alone():
    def ids(seed):
        chosen = chosen_for("aten.cumsum.default", Call(aten.cumsum.default, {"self": MATRIX, "dim": 0}), seed=seed)
        return [case.id for entry in chosen for case in cases_for(entry, Scope(seed=seed))]

    assert ids(1) == ids(1) != ids(2)


def test_the_cache_is_warmed_by_a_call_that_shares_its_key_and_not_its_result():
    # DTensor's key has each list's length, so the sample's own two dims could never leave a stale entry for one.
    chosen = chosen_for("aten.flip.default", Call(aten.flip.default, {"self": MATRIX, "dims": [0, 1]}))
    pairs = [(entry.before.given["dims"], entry.program.call.given["dims"]) for entry in chosen if entry.before]
    single = [(first[0] % 2, second[0] % 2) for first, second in pairs if len(first) == len(second) == 1]
    assert set(single) == {(0, 1), (1, 0)}
