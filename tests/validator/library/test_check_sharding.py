"""The public function for tests, called as a library's own test would."""

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from shardbot_validator.checks import judging
from shardbot_validator.library import backward
from shardbot_validator.testing import NotChecked, ShardingError, check_sharding
from tests.validator.library import training


@torch.library.custom_op("checked::shift", mutates_args=())
def shift(x: Tensor, *, by: float) -> Tensor:
    return x + by


shift.register_fake(lambda x, *, by: torch.empty_like(x))


def state():
    propagator = DTensor._op_dispatcher.sharding_propagator
    tables = (vars(propagator), vars(type(propagator)), vars(DeviceMesh), vars(dist.distributed_c10d))
    return [dict(table) for table in tables], dist.is_initialized(), torch.get_num_threads()


def test_a_right_rule_passes_and_the_process_is_left_as_it_was():
    @register_sharding(torch.ops.checked.shift.default)
    def by_rows(x, *, by):
        return [([own], [own]) for own in (Replicate(), Shard(0))]

    before = state()
    assert "S(0) -> S(0)" in check_sharding(shift, (torch.randn(512, 64),), {"by": 1.5}, cases=40)
    assert state() == before


def test_a_wrong_rule_fails_with_the_smallest_counterexample():
    @register_sharding(torch.ops.checked.shift.default)
    def as_if_linear(x, *, by):
        return [([own], [own]) for own in (Replicate(), Partial())]

    with pytest.raises(ShardingError, match=r"a = \[[^,]+(, [^,]+)?\] as P\(sum\)") as raised:
        check_sharding(torch.ops.checked.shift, (torch.randn(512, 64),), {"by": 1.5}, cases=40)
    assert raised.value.rule == "P(sum) -> P(sum)"
    assert all(text in raised.value.repro for text in ("def shift", "def as_if_linear"))
    assert "by_rows" not in raised.value.repro


def test_a_wrong_rule_in_the_backward_fails_even_in_a_fork_that_has_no_autograd(monkeypatch):
    monkeypatch.setattr(backward, "_has_an_engine", lambda: False)
    with pytest.raises(ShardingError, match=r"in the backward of training\.running_sum") as raised:
        check_sharding(training.running_sum, (torch.randn(8, 4, requires_grad=True),), cases=12)
    assert (raised.value.op, raised.value.rule) == ("training.bad_sum_backward.default", "S(0) -> S(0)")


def test_a_backward_that_raises_on_dtensors_is_no_pass():
    with pytest.raises(NotChecked, match=r"its backward raises on DTensors: .* got mixed"):
        check_sharding(training.masked, (torch.randn(8, 4, requires_grad=True),), cases=4)


def test_a_fault_that_has_an_excuse_is_only_a_warning(monkeypatch):
    monkeypatch.setattr(judging, "_excuse", lambda *_: "the plain kernel disagrees with itself")
    with pytest.warns(UserWarning, match=r"S\(0\) gives wrong values, but the plain kernel"):
        assert "R -> R" in check_sharding(training.bad_sum_backward, (torch.randn(8, 4),), cases=12)


def test_an_example_that_the_op_rejects_is_no_pass():
    with pytest.raises(NotChecked, match="cannot be multiplied"):
        check_sharding(torch.ops.aten.mm.default, (torch.ones(2, 3), torch.ones(2, 3)))


@pytest.mark.parametrize(
    ("op", "args", "said"),
    [
        (torch.sin, (torch.ones(2),), "expected an op"),
        (shift, (2,), "plain tensors"),
        (shift, (torch.ones(2), 1, 2), "fit"),
    ],
)
def test_wrong_usage_is_named(op, args, said):
    with pytest.raises(TypeError, match=said):
        check_sharding(op, args)
