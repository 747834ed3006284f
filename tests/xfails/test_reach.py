"""The index, recorded on real torch."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from shardbot.xfails.choice import Reach
from shardbot_validator.internals import Moved
from shardbot_validator.internals import xfails as internals
from shardbot_validator.protocol.xfails import GeneratedTest
from shardbot_validator.xfails import loading, reach


@pytest.fixture
def record(monkeypatch):
    def record(function, *samples):
        inputs = [SimpleNamespace(input=first, args=rest, kwargs={}) for first, *rest in samples]
        opinfo = SimpleNamespace(full_name="op", op=function, sample_inputs=lambda *_, **__: inputs)
        monkeypatch.setitem(loading.tests, "test", SimpleNamespace(parameters={"op": opinfo}))
        return reach.record(["test"])

    return record


def test_a_branch_that_a_decomposition_takes_only_for_a_late_large_sample_is_recorded(record):
    index = record(torch.isin, *((torch.ones(4), torch.ones(size)) for size in (1, 2, 3, 4, 5, 6, 100)))
    reached = Reach(index, {"aten.searchsorted.Tensor", "aten.where.self"}).of(GeneratedTest(family="f", name="op"))
    assert reached["prims.where.default"] == (
        "reaches prims.where.default through the decomposition of aten.isin.Tensor_Tensor"
    )


def test_a_backward_that_differs_only_by_a_flag_of_a_later_sample_is_recorded(record):
    def divide(x, mode):
        return torch.div(x, x, rounding_mode=mode)

    x = torch.ones(4, requires_grad=True)
    assert "aten.neg.default" not in record(divide, (x, "floor")).opinfos["op"].calls["backward"]
    assert "aten.neg.default" in record(divide, (x, "floor"), (x, None)).opinfos["op"].calls["backward"]


def test_an_error_of_our_own_is_not_taken_for_the_ops(record, monkeypatch):
    monkeypatch.setattr(reach, "_on_meta", lambda tensor: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        record(torch.cos, (torch.ones(2),))


def test_a_recorder_that_sees_nothing_is_refused(record, monkeypatch):
    monkeypatch.setattr(internals, "interceptor", lambda: contextlib.nullcontext)
    with pytest.raises(Moved, match="record eager calls"):
        record(torch.cos, (torch.ones(2),))


def test_a_private_name_that_moved_is_named(record, monkeypatch):
    monkeypatch.delattr("torch._decomp.decomposition_table")
    with pytest.raises(Moved, match=r"torch\._decomp\.decomposition_table is gone"):
        record(torch.cos, (torch.ones(2),))
