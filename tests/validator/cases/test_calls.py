import json
import math

import pytest
import torch

from shardbot_validator.cases import planning
from shardbot_validator.cases.covering import Covering
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.protocol.names import family
from shardbot_validator.protocol.placement import MAX, parse
from shardbot_validator.protocol.results import Cases
from tests.validator.written import planned, program

aten = torch.ops.aten
MATRIX = torch.arange(24.0).reshape(4, 6) - 11.5
SUM = Call(aten.sum.dim_IntList, {"self": MATRIX, "dim": [0]})


def calls(cases):
    return [case.program.call for case in cases]


def sources(cases):
    return {call.source("abcdefgh") for call in calls(cases)}


@pytest.fixture(scope="module")
def sums():
    return planned(SUM.op, SUM)


def test_a_call_survives_json_with_its_dtypes_special_values_and_column_order():
    tensor = torch.tensor([[math.inf, 1.5], [0, 2]], dtype=torch.float64).t()
    call = Call(aten.sum.dim_IntList, {"self": tensor, "dim": [-1], "dtype": torch.int32})
    restored = Call.from_json(json.loads(json.dumps(call.json)))
    assert restored.key == call.key
    assert restored.source("a") == "aten.sum.dim_IntList(a, [-1], dtype=torch.int32)"
    assert torch.equal(restored.tensors[0], tensor)
    assert restored.tensors[0].stride() == tensor.stride()


def test_a_plan_survives_json_so_both_trees_run_the_very_same_cases(sums):
    stored = json.loads(json.dumps(vars(planning.store("aten.sum.dim_IntList", sums))))
    loaded = planning.load(Cases(**stored))
    assert [(case.id, case.program.distributed.lines) for case in loaded] == [
        (case.id, case.program.distributed.lines) for case in sums
    ]


def test_a_skipped_argument_makes_the_later_ones_keywords():
    assert (
        Call(aten.amax.default, {"keepdim": True, "self": MATRIX}).source("a") == "aten.amax.default(a, keepdim=True)"
    )


@pytest.mark.parametrize("op", ["aten.add.Tensor", "aten.add_.Scalar", "aten._foreach_add_.List", "prims.add.default"])
def test_variants_share_a_family(op):
    assert family(op) == "add"


def test_one_sample_is_varied_over_dims_flags_dtypes_and_shapes(sums):
    wanted = ["(a, [-1])", "(a, [])", "(a, None)", "(a, [0], True)", "(a, [0], dtype=torch.int64)"]
    assert {f"aten.sum.dim_IntList{arguments}" for arguments in wanted} <= sources(sums)
    tensors = [call.tensors[0] for call in calls(sums)]
    assert {torch.int64, torch.bool, torch.float16} <= {tensor.dtype for tensor in tensors}
    assert (4, 4) in {tuple(tensor.shape) for tensor in tensors}


def test_choices_are_also_varied_together(sums):
    assert any(call.value("keepdim") and call.value("dim") != [0] for call in calls(sums))
    assert any(case.program.layouts and case.program.call.value("dim") is None for case in sums)
    mixed = [
        case for case in sums if case.mesh.ndim == 2 and {p.is_partial for p in case.placements[0]} == {True, False}
    ]
    assert {"aten.sum.dim_IntList(a, [])", "aten.sum.dim_IntList(a, [0], True)"} <= sources(mixed)
    assert any(call.value("dtype") and call.tensors[0].shape != MATRIX.shape for call in calls(sums))


def test_a_plan_has_every_kind_of_mesh_layout_and_history(sums):
    assert {(2,), (3,), (4,), (2, 2), (2, 2, 2)} == {case.mesh.shape for case in sums}
    assert {"whole", "flattened", "inner", "outer"} == {case.mesh.kind for case in sums}
    assert {"transposed", "sliced", "expanded"} <= {name for case in sums for name in case.program.layouts.values()}
    assert {None, "dtype", "strides", "mesh"} == {case.program.variant.warm_up for case in sums}
    with_nan = next(case for case in sums if case.shares == "nan" and case.placements == ((MAX,),))
    assert [bool(share.isnan().any()) for share in with_nan.pieces[0]] == [False, True]


def test_a_shorter_plan_is_the_start_of_a_longer_one_and_depends_on_the_seed_alone(sums):
    assert [case.id for case in planned(SUM.op, SUM, count=50)] == [case.id for case in sums[:50]]
    assert [case.id for case in planned(SUM.op, SUM, count=50, seed=1)] != [case.id for case in sums[:50]]


def test_a_string_argument_takes_the_values_that_other_samples_have():
    index = torch.tensor([[1, 0, 1, 0, 1, 0]])
    given = {"self": MATRIX, "dim": 0, "index": index, "src": MATRIX[:1].clone()}
    large = Call(aten.scatter_reduce.two, given | {"reduce": "sum"})
    tiny = Call(
        large.op, {"self": torch.ones(1), "dim": 0, "index": index[0, 1:2], "src": torch.ones(1), "reduce": "prod"}
    )
    assert any(
        call.value("reduce") == "prod" and call.tensors[0].ndim == 2
        for call in calls(planned(large.op, large, tiny, count=200))
    )


def test_each_of_two_samples_is_varied_on_its_own_tensors():
    vector = Call(SUM.op, {"self": MATRIX[0].clone(), "dim": [0]})
    kept = [call for call in calls(planned(SUM.op, SUM, vector, count=120)) if call.given.get("keepdim")]
    assert {(4, 6), (6,)} <= {tuple(call.tensors[0].shape) for call in kept if call.given["dim"] == [0]}


def test_a_string_argument_with_no_sample_takes_the_words_that_the_op_accepts():
    given = {"self": MATRIX, "dim": 0, "index": torch.tensor([[1, 0, 1, 0, 1, 0]]), "src": MATRIX[:1].clone()}
    cases = planned("aten.scatter.reduce", Call(aten.scatter.src, given), count=96)
    assert {call.value("reduce") for call in calls(cases)} == {"add", "multiply"}


def test_an_op_that_gives_positions_meets_ties_that_lie_across_both_mesh_dims():
    cases = planned(aten.argmax.default, Call(aten.argmax.default, {"self": MATRIX, "dim": 0}), count=200)
    nested = [case for case in cases if case.placements == (parse("S(0) S(0)"),)]
    columns = [call.tensors[0][:, 0] for call in calls(nested) if call.tensors[0].ndim == 2]
    assert [False, True, True, False] in [(column == column.max()).tolist() for column in columns]


def test_a_list_of_indices_also_skips_dims_and_the_written_values_follow():
    sample = Call(
        aten.index_put.default, {"self": MATRIX, "indices": [torch.tensor([2, 0])], "values": MATRIX[:2].clone()}
    )
    assert "aten.index_put.default(a, [None, b], c)" in sources(planned(sample.op, sample, count=100))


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
    assert source in sources(planned(op, Call(aten.add.Tensor, {"self": MATRIX, "other": MATRIX + 1}), count=24))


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
    assert len(planned(op, count=4)) == 4


def test_a_backward_call_gets_other_sizes_and_tiling_windows_through_its_forward_call():
    tensors = {"grad_output": torch.ones(2, 4, 6), "input": torch.ones(2, 3, 6), "weight": torch.ones(4, 3, 3)}
    window = {"stride": [1], "padding": [1], "dilation": [1], "transposed": False, "output_padding": [0], "groups": 1}
    sample = Call(aten.convolution_backward.default, tensors | window | {"bias_sizes": [4], "output_mask": [True] * 3})
    given = [call.given for call in calls(planned(sample.op, sample, count=300))]
    windows = [(call["stride"], call["padding"], call["grad_output"].shape[-1]) for call in given]
    assert ([3], [0], 2) in windows
    assert ([3], [0], 3) in windows
    assert {5, 6} <= {size for call in given for size in call["input"].shape}


def test_a_fused_optimizers_lists_always_agree_in_shape():
    for call in calls(planned("aten._fused_adam.default", count=96)):
        assert (
            len({tuple(t.shape for t in call.given[name]) for name in ("self", "grads", "exp_avgs", "exp_avg_sqs")})
            == 1
        )


def test_a_prim_of_floats_is_not_given_integers():
    assert {call.tensors[0].is_floating_point() for call in calls(planned("prims.bessel_j0.default", count=200))} == {
        True
    }


def test_a_buffer_that_the_schema_does_not_mark_as_mutated_is_still_an_output():
    buffers = {"running_mean": torch.zeros(6), "running_var": torch.ones(6)}
    given = {"input": MATRIX, "weight": None, "bias": None, **buffers, "training": True, "momentum": 0.5, "eps": 0.1}
    assert program(aten.native_batch_norm.default, **given).mutated == (1, 2)


@pytest.mark.parametrize(("training", "error"), [(False, "depends on memory outside"), (True, "writes past the end")])
def test_a_call_that_overruns_a_tensor_is_invalid_although_the_op_raises_nothing(training, error):
    too_short = {"running_mean": torch.zeros(1), "running_var": torch.ones(1)}
    given = {"input": MATRIX, "weight": None, "bias": None, **too_short, "momentum": 0.5, "eps": 0.1}
    with pytest.raises(ValueError, match=error):
        program(aten.native_batch_norm.default, **given, training=training)


def test_a_shape_that_the_kernel_rejects_on_a_strided_input_is_not_planned():
    given = {name: torch.ones(2) for name in ("weight", "bias", "running_mean", "running_var")}
    given |= {"input": MATRIX.reshape(3, 2, 4), "momentum": 0.5, "eps": 0.1}
    sample = Call(aten._batch_norm_with_update.default, given)
    assert program(sample.op, **sample.given | {"bias": torch.ones(2, 1)})
    biases = [call.given["bias"] for call in calls(planned(sample.op, sample, count=400))]
    assert {bias.ndim for bias in biases if bias is not None} == {1}


def test_a_pointwise_op_meets_special_values_in_each_operand_beside_a_sum_and_what_any_leaves():
    cases = planned(aten.div.Tensor, Call(aten.div.Tensor, {"self": MATRIX, "other": MATRIX / 2}), count=288)
    by_zero = {case.placements for case in cases if not case.program.call.tensors[1].all()}
    assert {(parse("P(sum)"), parse("R")), (parse("R"), parse("P(sum)"))} <= by_zero
    assert {"any", "all"} <= {case.program.variant.producer for case in cases}


def test_each_mode_of_an_op_soon_meets_each_partial_with_its_flags_either_way():
    given = {"self": MATRIX, "dim": 0, "index": torch.zeros_like(MATRIX).long(), "src": -MATRIX, "reduce": "sum"}
    cases = planned(aten.scatter_reduce.two, Call(aten.scatter_reduce.two, given | {"include_self": False}), count=288)
    with_self = [case for case in cases if case.program.call.value("include_self")]
    met = {(case.program.call.given["reduce"], case.placements[0]) for case in with_self}
    modes, partials = ("prod", "amax", "amin", "mean"), ("P(sum)", "P(avg)", "P(max)", "P(min)")
    assert {(mode, parse(partial)) for mode in modes for partial in partials} <= met


def test_a_program_has_the_strides_that_it_will_have_when_loaded():
    made = program(aten.abs.default, self=MATRIX[:1, :1])
    assert made.strides == type(made).from_json(made.json).strides == [(1, 1)]


def test_a_view_past_the_end_of_its_tensor_is_invalid():
    view = {"size": [2, 2], "stride": [1, 2], "storage_offset": 1}
    with pytest.raises(RuntimeError, match="out of bounds"):
        program(aten.as_strided_scatter.default, self=torch.ones(1), src=torch.ones(2, 2), **view)


@pytest.mark.parametrize("op", [aten.rand_like.default, aten.empty_like.default])
def test_random_and_uninitialised_values_are_not_compared_and_do_not_steer_the_plan(op):
    assert program(op, self=MATRIX).judged == ("shape",)
    first, second = ([case.id for case in planned(op, Call(op, {"self": MATRIX}), count=150)] for _ in range(2))
    assert first == second


def test_the_cache_is_warmed_by_a_call_that_shares_its_key_and_not_its_result():
    # DTensor's key has each list's length, so the sample's own two dims could never leave a stale entry for one.
    cases = planned(aten.flip.default, Call(aten.flip.default, {"self": MATRIX, "dims": [0, 1]}))
    variants = [case.program.variant for case in cases if case.program.variant.before]
    pairs = [(variant.before.given["dims"], variant.call.given["dims"]) for variant in variants]
    assert {(first[0] % 2, second[0] % 2) for first, second in pairs if len(first) == len(second) == 1} == {
        (0, 1),
        (1, 0),
    }


def test_another_sample_warms_the_cache_when_it_already_has_the_value_that_a_variation_would_try():
    op, generator = aten.flip.default, torch.Generator().manual_seed(0)
    samples = [{"self": torch.randn(5, 10, 5, generator=generator), "dims": d} for d in ([0, 1, 2], [0], [-1])]
    warmed = [case for case in planned(op, *(Call(op, given) for given in samples)) if case.program.variant.before]

    def flips_its_shard(case, call):
        return any(case.placements[0] == parse(f"S({dim % 3})") for dim in call.given["dims"])

    assert any(
        flips_its_shard(case, case.program.call) and not flips_its_shard(case, case.program.variant.before)
        for case in warmed
    )


def test_eleven_of_twenty_seven_rows_cover_every_pair():
    rows = [tuple(enumerate((a, b, c))) for a in range(3) for b in range(3) for c in range(3)]
    covering = Covering()
    for _ in range(11):
        covering.take_best(rows, lambda row: row)
    assert not any(covering.gain(row) for row in rows)


def test_a_reshape_meets_the_strided_shards_that_merging_leaves_and_uneven_dims_on_two_mesh_dims():
    op = aten.view.default
    cases = planned(op, Call(op, {"self": torch.randn(5, 5), "size": [25]}))
    met = {(tuple(case.program.call.value("size")), case.placements[0]) for case in cases}
    assert {((6, 4), parse("SS(0,2)")), ((2, 3, 8), parse("S(0) SS(0,3)")), ((6,), parse("S(1) R"))} <= met
    assert {((3, 2, 8), parse("SS(0,3)")), ((3, 2, 8), parse("R SS(0,3)"))} <= met


def test_an_op_with_many_operands_meets_each_argument_on_two_mesh_dims():
    rows, statistic, affine = torch.randn(2, 2, 3), torch.rand(2, 2, 1), torch.randn(3)
    given = {"grad_out": rows, "input": rows * 2, "normalized_shape": [3], "mean": statistic, "rstd": statistic + 1}
    given |= {"weight": affine, "bias": affine + 1, "output_mask": [True] * 3}
    sample = Call(aten.native_layer_norm_backward.default, given)
    cases = planned(sample.op, sample)
    assert [True, False, True] in [case.program.call.given["output_mask"] for case in cases if case.mesh.ndim == 2]


def test_a_strided_shard_lies_on_each_side_of_a_dim_argument():
    rows = torch.randn(3, 5)
    sample = Call(aten.stack.default, {"tensors": [rows, rows + 1], "dim": 0})
    met = {(case.program.call.value("dim") % 3, case.placements[0]) for case in planned(sample.op, sample)}
    assert {(1, parse("SS(0,2)")), (1, parse("SS(1,2)")), (2, parse("SS(0,2)"))} <= met
