import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from shardbot_validator.cases.pieces import REDUCTIONS
from shardbot_validator.cases.reference import expected_outputs
from shardbot_validator.checks import rank
from shardbot_validator.checks.comparison import differing, spec_problem
from shardbot_validator.checks.excuses import (
    depends_on_layout,
    is_beyond_reach,
    what_it_needs,
    where_the_plain_op_overflows,
)
from shardbot_validator.checks.judging import judge
from shardbot_validator.checks.rank import Held
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.checks.witnesses import evidence
from shardbot_validator.internals import Moved, dtensor, sharing
from shardbot_validator.internals.threads import Stopped, World
from shardbot_validator.protocol.placement import Mesh, parse
from shardbot_validator.protocol.report.findings import Collective
from tests.validator.written import case, program

aten = torch.ops.aten
SQUARE = torch.randperm(25, generator=torch.Generator().manual_seed(0)).reshape(5, 5) - 12.5
EVEN = SQUARE[:4, :4].contiguous()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def ranks(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    sharing.share_propagation()
    return Threads(request.param)


@pytest.mark.parametrize(
    ("placements", "mesh", "status", "rule"),
    [
        (["S(1)", "S(0)"], (2,), "correct", "S(1), S(0) -> P(sum)"),
        (["S(0)", "R"], (3,), "correct", "S(0), R -> S(0)"),
        (["P(max)", "R"], (2,), "communicates", None),
        (["S(0) R", "R S(1)"], (2, 2), "correct", "[S(0), R], [R, S(1)] -> [S(0), S(1)]"),
    ],
)
def test_a_right_rule_is_right_on_uneven_shards(ranks, placements, mesh, status, rule):
    outcome = judge(case(aten.mm.default, placements, mesh, self=SQUARE, mat2=SQUARE), ranks)
    assert outcome.status == status
    assert outcome.rule == (rule or outcome.rule)


def test_ranks_do_not_share_plans_for_nested_uneven_shards(ranks):
    assert judge(case(aten.cumsum.default, ["S(1) S(1)"], (2, 2), self=SQUARE, dim=1), ranks).status == "communicates"


def test_an_op_is_not_blamed_for_a_gather_that_is_wrong_on_a_flattened_mesh(ranks):
    nested = case(aten.cumsum.default, ["S(0) S(0)"], (2, 2), self=torch.arange(1.0, 7), dim=0)
    outcome = judge(replace(nested, mesh=Mesh((2, 2), "flattened")), ranks)
    if outcome.status == "communicates":
        pytest.skip("this torch gathers uneven shards rightly on a flattened mesh")
    assert outcome.excuse == "the fault is in redistribution on a flattened mesh, not in the op"


def test_each_rank_gets_its_own_local_shape_argument(ranks):
    assert judge(case(aten.view.default, ["S(0)"], self=SQUARE, size=[5, 5, 1]), ranks).status == "correct"


def test_rounding_to_half_precision_is_not_a_fault(ranks):
    outcome = judge(case(aten._to_copy.default, ["P(sum)"], self=SQUARE * 1.001, dtype=torch.bfloat16), ranks)
    assert outcome.status != "incorrect"


def test_a_nan_where_the_plain_op_overflows_is_no_fault(ranks):
    huge = torch.tensor([3e38, -3e38, 1e38])
    overflowing = case(aten.mul.Tensor, ["P(sum)", "R"], self=torch.tensor([2.0, 3.0, 1.0]), other=huge)
    assert judge(replace(overflowing, shares="hostile"), ranks).status == "correct"


def test_dividing_by_zero_is_not_taken_for_an_overflow():
    dividing = case(
        aten.div.Tensor, ["P(sum)", "R"], self=torch.tensor([1e30, 1.0, 1.0]), other=torch.tensor([1e-30, 0, 1])
    )
    [expected] = expected_outputs(dividing.program, "cpu")
    assert where_the_plain_op_overflows(dividing, 0, expected).tolist() == [True, False, False]


def test_a_rank_that_waits_for_one_that_raised_is_stopped():
    def job(rank):
        if rank == 1:
            raise ValueError("only here")
        dist.all_reduce(torch.ones(1))

    world = World(2, REDUCTIONS)
    results = world.run(job)
    assert world.stranded == {0}
    assert [type(result) for result in results] == [Stopped, ValueError]


def test_ranks_can_send_to_each_other():
    def job(rank):
        received = torch.zeros(1)
        request = dist.irecv(received, 1 - rank)
        dist.send(torch.tensor([rank + 1.0]), 1 - rank)
        request.wait()
        return received.item()

    assert World(2, REDUCTIONS).run(job) == [2, 1]


def test_rounding_passes_and_a_small_real_error_does_not():
    assert differing(EVEN, EVEN * (1 + 1e-6)) is None
    assert differing(EVEN, EVEN * 1.01).any()
    assert differing(torch.tensor([1]), torch.tensor([2])).all()


@pytest.mark.parametrize(
    ("local", "placement", "claimed", "problem"),
    [
        (EVEN[:2], "S(0)", EVEN, None),
        (EVEN, "S(0)", EVEN, "a local shape that contradicts the spec"),
        (EVEN[:2].double(), "S(0)", EVEN, "wrong dtype"),
        (EVEN[:2], "S(0)", EVEN[None], "wrong shape"),
        (EVEN, "S(2)", EVEN, "a shard dim out of range"),
    ],
)
def test_a_spec_must_agree_with_the_plain_result_and_the_local_tensor(local, placement, claimed, problem):
    held = Held(local, parse(placement), (claimed.shape, claimed.dtype) * 2)
    assert spec_problem(EVEN, [held, held], (2,)) == problem


@pytest.mark.parametrize(
    ("op", "given", "needs"),
    [
        (aten.sum.default, {"self": EVEN}, None),
        (aten.sum.default, {"self": torch.tensor([1, math.nan])}, "NaN or infinity"),
        (aten.div.Tensor, {"self": EVEN, "other": 0}, "NaN or infinity"),
        (aten.argmax.default, {"self": EVEN}, None),
        (aten.argmax.default, {"self": torch.tensor([1.0, 1.0])}, "ties"),
        (aten.count_nonzero.default, {"self": torch.tensor([0.0, 0.0, 1.0])}, None),
        (aten.sum.default, {"self": torch.tensor([300, 1]).half()}, "overflow"),
        (aten._to_copy.default, {"self": EVEN, "dtype": torch.int64}, None),
        (aten._to_copy.default, {"self": torch.tensor([1, 300]), "dtype": torch.uint8}, "overflow"),
    ],
)
def test_a_fault_that_needs_special_values_says_so(op, given, needs):
    wrong = case(op, ["S(0)"], **given)
    [expected] = expected_outputs(wrong.program, "cpu")
    assert what_it_needs(wrong, 0, expected, torch.ones_like(expected, dtype=torch.bool), [expected]) == needs


def test_a_gradient_of_integers_is_beyond_a_users_reach():
    floats, integers = (
        case(aten.threshold_backward.default, ["R", "R"], grad_output=t, self=t, threshold=0)
        for t in (EVEN, EVEN.long())
    )
    assert (is_beyond_reach(floats), is_beyond_reach(integers)) == (False, True)


def test_an_op_that_reads_memory_as_it_lies_depends_on_layout():
    assert depends_on_layout(program(aten.as_strided.default, self=EVEN, size=[3], stride=[1]), "cpu")
    assert not depends_on_layout(program(aten.sum.default, self=EVEN), "cpu")


def test_the_collectives_of_a_case_are_named_with_their_sizes(ranks):
    gathering, reducing = (
        case(aten.sort.default, [placement], self=EVEN[0], dim=0) for placement in ("S(0)", "P(sum)")
    )
    assert judge(gathering, ranks).ran.collectives == [Collective(kind="all-gather", elements=2)]
    assert judge(reducing, ranks).ran.collectives == [Collective(kind="all-reduce", elements=4)]


@pytest.mark.parametrize(("owner", "name"), [(rank, "_placed_inputs"), (dtensor, "spec_claims")])
def test_an_error_in_our_own_code_is_lost_work_and_not_a_refusal(ranks, monkeypatch, owner, name):
    def broken(*_):
        raise Moved("something is gone")

    monkeypatch.setattr(owner, name, broken)
    judgement = judge(case(aten.sin.default, ["S(0)"], self=EVEN), ranks)
    assert (judgement.status, judgement.compared) == ("no result", False)
    assert "shardbot's own code" in judgement.problem


def test_evidence_shows_where_two_large_tensors_differ():
    actual = torch.zeros(9, 9)
    actual[7, 8] = 2
    assert evidence(torch.zeros(9, 9), actual) == ("0.0 at [7, 8]", "2.0 at [7, 8]")
