import ast
from dataclasses import replace

import pytest
import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.programs import Variant, build_program
from shardbot_validator.checks import comparison
from shardbot_validator.checks.backward import lacking_rules
from shardbot_validator.checks.judging import judge
from shardbot_validator.checks.observed_decision import observe_decision
from shardbot_validator.checks.public_calls import with_public_calls
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.checks.regression_test import write_test
from shardbot_validator.checks.shrinking import shrink
from shardbot_validator.checks.witnesses import witness
from shardbot_validator.internals import dtensor, observing, sharing
from shardbot_validator.internals.ops import decompositions
from shardbot_validator.protocol.report.findings import Decision, Move
from shardbot_validator.protocol.results import Symptom
from tests.validator.written import case, program

aten = torch.ops.aten
MATRIX = torch.arange(1.0, 17).reshape(4, 4)
IMAGES = torch.arange(96.0).reshape(2, 3, 4, 4)
RANKS = Threads("cpu")


def test_the_decision_names_the_input_that_moved_and_the_rule_that_ran():
    assert observe_decision(case(aten.add.Tensor, ["S(0)", "R"], self=MATRIX, other=MATRIX), RANKS) == Decision(
        moves=[Move(name="b", before="R", after="S(0)")], ran="S(0), S(0) -> S(0)"
    )
    assert observe_decision(case(aten.sum.default, ["S(1)"], self=MATRIX), RANKS) == Decision(
        moves=[], ran="S(1) -> P(sum)"
    )


def test_a_tree_whose_private_name_has_moved_shows_no_decision(monkeypatch):
    monkeypatch.setattr(observing, "_REDISTRIBUTE", "torch.distributed.tensor._redistribute:moved_away")
    assert observe_decision(case(aten.sum.default, ["S(1)"], self=MATRIX), RANKS) is None


def test_a_lost_write_is_filed_under_the_views_placement_and_blamed_on_the_copy():
    call = Call(aten.slice.Tensor, {"self": MATRIX, "dim": 0, "start": 1, "end": 3})
    plain = case(call.op, ["S(0)"], **call.given)
    written = replace(plain, program=build_program(Variant(call, write_through=True), "cpu")[0])
    found = witness(written, judge(written, RANKS), "cpu", RANKS)
    assert (found.rule, found.example.decision.is_a_view_of_a_copy) == ("S(0) -> R", True)


def test_a_piece_that_contradicts_its_spec_is_shown_as_two_shapes():
    right = case(aten.neg.default, ["S(0)"], self=MATRIX)
    judgement = judge(right, RANKS)
    first, second = (held for [held] in judgement.ran.held)
    held = [first, replace(second, local=MATRIX)]
    wrong = replace(judgement, status="incorrect", problem=comparison.WRONG_PIECE, held=held, expected=MATRIX)
    example = witness(right, wrong, "cpu").example
    assert (example.expected, example.actual) == ("local shape [2, 4]", "local shape [4, 4] on rank 1")


def test_a_backward_op_shrinks_in_its_batch_and_channels():
    large = case(aten._adaptive_avg_pool2d_backward.default, ["R", "R"], grad_output=IMAGES, self=IMAGES)
    small, _ = shrink(large, judge(large, RANKS), RANKS, 20)
    assert [list(tensor.shape) for tensor in small.program.inputs.values()] == [[1, 1, 4, 4]] * 2


@pytest.mark.parametrize(
    ("op", "given", "line"),
    [
        (aten.topk.default, {"k": 2}, "return torch.topk(a, 2)"),
        (aten.sum.dim_IntList, {"dim": [1], "keepdim": True}, "return torch.sum(a, [1], True)"),
        (aten.view.default, {"size": [16]}, "return a.view([16])"),
        (aten.mul_.Tensor, {"other": MATRIX}, "a.mul_(b)"),
        (aten.linalg_vector_norm.default, {"ord": 1}, "return torch.linalg.vector_norm(a, 1)"),
        (aten.gelu.default, {}, "return torch.nn.functional.gelu(a)"),
        (aten._softmax.default, {"dim": 0, "half_to_float": False}, "return torch.softmax(a, 0)"),
        # The public function dispatches the same op, and returns one of its two results.
        (
            aten.adaptive_max_pool2d.default,
            {"self": IMAGES, "output_size": [2, 2]},
            "return aten.adaptive_max_pool2d.default(a, [2, 2])",
        ),
    ],
)
def test_a_public_call_stands_for_an_op_only_if_it_does_the_very_same(op, given, line):
    own = program(op, **{"self": MATRIX} | given)
    assert with_public_calls(own)(own.body)[0] == line


def test_a_regression_test_calls_the_public_function_on_both_tensors():
    symptom = Symptom(problem=comparison.WRONG_VALUES, output=1, is_one_of_several=True)
    test = write_test(case(aten.topk.default, ["S(0)"], self=MATRIX, k=2), symptom, "cpu", is_a_dtensor=True)
    assert test.body.splitlines()[-4:] == [
        "actual = torch.topk(dist_a, 2)",
        "expected = torch.topk(a, 2)",
        "actual, expected = actual[1], expected[1]",
        "self.assertEqual(actual.full_tensor(), expected)",
    ]
    assert ast.parse(test.body) and "from torch.distributed.tensor import Shard" in test.imports


def test_the_op_at_which_a_backward_pass_stops_is_named(monkeypatch):
    stored = [case(aten.tanh.default, ["S(0)"], self=MATRIX).stored()]
    assert lacking_rules(stored, False) == [None]
    backward = aten.tanh_backward.default
    sharing.forget_all_but("")  # An earlier test may have turned the sharing on.
    for table in [*dtensor.rule_tables().values(), decompositions()]:
        monkeypatch.delitem(table, backward, raising=False)
    assert lacking_rules(stored, False) == [str(backward)]
