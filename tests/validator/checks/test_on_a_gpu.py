"""Cases whose kernels go to the GPU. Here a copy on the CPU plays it, and fake tensors know CUDA's demands."""

from dataclasses import replace

import pytest
import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.stand_ins import CUDNN, EFFICIENT, FLASH, standing_in
from shardbot_validator.checks.judging import judge
from shardbot_validator.checks.on_a_gpu import why_cuda_rejects
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.checks.witnesses import witness
from tests.command import run_repro
from tests.validator.written import case, planned, program

aten = torch.ops.aten
MATRIX = torch.arange(24.0).reshape(4, 6)


@pytest.fixture
def sent(monkeypatch):
    """The shapes of the tensors that went to the GPU."""
    shapes = []
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: shapes.append(tuple(tensor.shape)) or tensor.clone())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return shapes


def product():
    return case(aten.mm.default, ["S(0)", "R"], self=MATRIX, mat2=MATRIX.t().contiguous())


def raising(error):
    def function(*args):
        raise error

    return function


def test_the_kernel_gets_each_ranks_piece_and_the_twins_whole(sent):
    outcome = judge(product(), Threads("cuda"))
    assert (outcome.status, outcome.rule) == ("correct", "S(0), R -> S(0)")
    assert {(2, 6), (4, 6)} <= set(sent)


def test_a_call_that_cuda_rejects_is_dropped(sent, monkeypatch):
    rejected = product()
    monkeypatch.setattr(torch.Tensor, "cuda", raising(RuntimeError("only on the CPU")))
    assert judge(rejected, Threads("cuda")).error == "no kernel"


@pytest.mark.parametrize("error", [RuntimeError("device-side assert"), torch.OutOfMemoryError()], ids=repr)
def test_a_gpu_that_fails_is_our_failure_and_no_rejection(sent, monkeypatch, error):
    lost = product()
    monkeypatch.setattr(torch.Tensor, "cuda", raising(error))
    if not isinstance(error, torch.OutOfMemoryError):
        monkeypatch.setattr(torch.cuda, "synchronize", raising(error))
    assert judge(lost, Threads("cuda")).error == "ours"


def test_an_output_that_only_the_gpu_leaves_unset_is_judged_by_its_shape(sent, monkeypatch):
    unset = product()
    monkeypatch.setattr(torch.Tensor, "cuda", lambda own: torch.rand_like(own) if own.is_floating_point() else own)
    assert judge(unset, Threads("cuda")).status == "correct"


def test_an_op_that_gathers_its_input_has_a_repro_that_gloo_can_run_even_in_float8(sent):
    left = MATRIX.repeat(4, 3)[:, :16].to(torch.float8_e4m3fn)
    scales = {"scale_a": torch.tensor(1.0), "scale_b": torch.tensor(2.0), "out_dtype": torch.float32}
    crossed = case(aten._scaled_mm.default, ["S(0)", "S(1)", "R", "R"], self=left, mat2=left.t(), **scales)
    outcome = judge(crossed, Threads("cuda"))
    assert outcome.status == "communicates"
    repro = witness(crossed, replace(outcome, problem="wrong values", expected=MATRIX), "cuda").repro
    assert 'DEVICE = 2, "cpu"' in repro
    assert "with KernelsOnTheGpu():" in repro
    assert run_repro({"repro": repro.replace("own.cuda()", "own.clone()")})[0] == 0


def test_fake_tensors_know_what_cuda_asks_of_a_scaled_product():
    def why(size, *, by_columns):
        left = torch.ones(size, size).to(torch.float8_e4m3fn)
        scales = {"scale_a": torch.tensor(1.0), "scale_b": torch.tensor(1.0), "out_dtype": torch.float32}
        return why_cuda_rejects(
            program(aten._scaled_mm.default, self=left, mat2=left.t() if by_columns else left, **scales)
        )

    assert why(16, by_columns=True) is None
    assert "col_major" in why(16, by_columns=False)
    assert "divisible by 16" in why(4, by_columns=True)


@pytest.mark.parametrize(("ends", "is_sent"), [([8, 16], True), ([8, 8], True), ([16, 8], False), ([8, 24], False)])
def test_offsets_on_which_cuda_would_assert_never_reach_it(ends, is_sent):
    given = {"self": torch.ones(16, 16).bfloat16(), "mat2": torch.ones(2, 16, 16).bfloat16()}
    valid = program(aten._grouped_mm.default, **given, offs=torch.tensor([8, 16], dtype=torch.int32))
    call = Call(valid.call.op, given | {"offs": torch.tensor(ends, dtype=torch.int32)})
    why = why_cuda_rejects(replace(valid, variant=replace(valid.variant, call=call)))
    assert (why != "its offsets are out of order") == is_sent


@pytest.mark.parametrize("name", ["_scaled_mm", "_grouped_mm", FLASH, f"{EFFICIENT}_backward", f"{CUDNN}_backward"])
def test_the_first_cases_of_a_demanding_op_are_compared_on_the_gpu_or_dropped_and_never_lost(sent, name):
    op = getattr(aten, name).default
    with standing_in(str(op)):
        outcomes = [(own, judge(own, Threads("cuda"))) for own in planned(op, count=24)]
    assert [outcome.problem for _, outcome in outcomes if outcome.error == "ours"] == []
    assert all((outcome.error == "no kernel") == bool(why_cuda_rejects(own.program)) for own, outcome in outcomes)
    assert any(outcome.compared for _, outcome in outcomes)
