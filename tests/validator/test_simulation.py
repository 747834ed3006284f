import math

import pytest
import torch
import torch.distributed as dist
from shardbot_validator.cases.calls import Call
from shardbot_validator.checks.fragility import what_it_needs
from shardbot_validator.checks.simulation import Simulator

from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.reference import program_for
from shardbot_validator.checks.comparison import Held, differing, spec_problem
from shardbot_validator.checks.oracle import missing_rules
from shardbot_validator.checks.ranks import Stopped, World

aten = torch.ops.aten
SQUARE = torch.randperm(25, generator=torch.Generator().manual_seed(0)).reshape(5, 5) - 12.5
EVEN = SQUARE[:4, :4].contiguous()


def case(op, placements, mesh=(2,), **given):
    return Case(program_for(Call(op, given), "cpu"), mesh, tuple(tuple(text.split()) for text in placements))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def simulator(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return Simulator(request.param)


@pytest.mark.parametrize(
    ("placements", "mesh", "status", "rule"),
    [
        (["S(1)", "S(0)"], (2,), "correct", "S(1), S(0) -> P(sum)"),
        (["S(0)", "R"], (3,), "correct", "S(0), R -> S(0)"),
        (["P(max)", "R"], (2,), "communicates", None),
        (["S(0) R", "R S(1)"], (2, 2), "correct", "[S(0), R], [R, S(1)] -> [S(0), S(1)]"),
    ],
)
def test_a_right_rule_is_right_on_uneven_shards(simulator, placements, mesh, status, rule):
    outcome = simulator.run(case(aten.mm.default, placements, mesh, self=SQUARE, mat2=SQUARE))
    assert outcome.status == status
    assert outcome.rule == (rule or outcome.rule)


def test_ranks_do_not_share_plans_for_nested_uneven_shards(simulator):
    assert simulator.run(case(aten.cumsum.default, ["S(1) S(1)"], (2, 2), self=SQUARE, dim=1)).status == "communicates"


def test_each_rank_gets_its_own_local_shape_argument(simulator):
    assert simulator.run(case(aten.view.default, ["S(0)"], self=SQUARE, size=[5, 5, 1])).status == "correct"


def test_rounding_to_half_precision_is_not_a_fault(simulator):
    outcome = simulator.run(case(aten._to_copy.default, ["P(sum)"], self=SQUARE * 1.001, dtype=torch.bfloat16))
    assert outcome.status != "incorrect"


def test_a_rank_that_waits_for_one_that_raised_is_stopped():
    def job(rank, mesh):
        if rank == 1:
            raise ValueError("only here")
        dist.all_reduce(torch.ones(1))

    world = World((2,), "cpu")
    results = world.run(job)
    assert world.stranded == {0}
    assert [type(result) for result in results] == [Stopped, ValueError]


def test_ranks_can_send_to_each_other():
    def job(rank, mesh):
        received = torch.zeros(1)
        request = dist.irecv(received, 1 - rank)
        dist.send(torch.tensor([rank + 1.0]), 1 - rank)
        request.wait()
        return received.item()

    assert World((2,), "cpu").run(job) == [2, 1]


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
    held = Held(local, (placement,), (claimed.shape, claimed.dtype) * 2)
    assert spec_problem(EVEN, [held, held], (2,)) == problem


@pytest.mark.parametrize(
    ("op", "given", "needs"),
    [
        (aten.sum.default, {"self": EVEN}, None),
        (aten.sum.default, {"self": torch.tensor([1, math.nan])}, "NaN or infinity"),
        (aten.div.Tensor, {"self": EVEN, "other": 0}, "NaN or infinity"),
        (aten.argmax.default, {"self": EVEN}, None),
        (aten.argmax.default, {"self": torch.tensor([1.0, 1.0])}, "ties"),
        (aten._to_copy.default, {"self": torch.tensor([1, 300]), "dtype": torch.uint8}, "overflow"),
    ],
)
def test_a_fault_that_needs_special_values_says_so(op, given, needs):
    wrong = case(op, ["S(0)"], **given)
    expected = wrong.program.run(wrong.program.call.tensors)
    assert what_it_needs(wrong, 0, expected, torch.ones_like(expected, dtype=torch.bool), [expected]) == needs


def oracle(op, calls, choices):
    programs = [program_for(Call(op, given), "cpu") for given in calls]
    return missing_rules(programs, {(choice,): programs for choice in choices}, 2, "cpu")


def test_the_oracle_finds_the_rules_that_hold_on_every_call():
    calls = [{"self": EVEN, "dim": dim} for dim in (0, 1)]
    assert oracle(aten.cumsum.default, calls, ["P(sum)", "P(max)", "S(0)"]) == {("P(sum)",): "P(sum)"}


def test_a_rule_that_holds_only_by_luck_is_not_missing():
    assert oracle(aten.sum.default, [{"self": torch.tensor([3.0])}], ["P(max)"]) == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_oracle_draws_no_rule_from_low_precision(dtype):
    assert oracle(aten.clone.default, [{"self": EVEN.to(dtype)}], ["S(0)"]) == {}
