"""The context manager, on ranks that something else launched."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import register_sharding

from shardbot_validator.checks.apart import in_a_fork, start_afresh
from shardbot_validator.checks.processes import RankProcesses
from shardbot_validator.testing import NotChecked, ShardingError, trace


def job(_):
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    x = distribute_tensor(torch.randn(40, 30), mesh, [Shard(0)])
    with trace(max_elements=2000) as seen:
        for _ in range(3):
            (x * 2).sum(0)
        torch.cat([x, x], 1)
    with pytest.raises(NotChecked, match="no op ran on a DTensor"), trace():
        torch.ones(2).sum()
    model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
    with pytest.raises(NotChecked, match=r"computes on plain tensors.*shardbot parity"), trace():
        model(torch.randn(2, 4)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs.pop(torch.ops.aten.cumsum.default, None)

    @register_sharding(torch.ops.aten.cumsum.default)
    def shards_any_dim(x, dim):
        return [([Shard(0)], [Shard(0), None])]

    with pytest.raises(ShardingError) as raised, trace():
        x.cumsum(0)
    dist.barrier()
    return seen, raised.value.op, raised.value.rule, str(raised.value)


def test_every_rank_learns_the_first_wrong_op():
    def launch():
        start_afresh()
        with RankProcesses(2, job, lambda answer: False) as ranks:
            return ranks.ask(None, compiles=True)

    (seen, op, rule, message), other = in_a_fork(launch, 600)
    assert other == (seen, op, rule, message)
    assert seen.compared == {"aten.mul.Tensor": 3, "aten.sum.dim_IntList": 3}
    assert seen.not_compared == {"a tensor has more than 2,000 elements": {"aten.cat.default": 1}}
    assert (op, rule) == ("aten.cumsum.default", "S(0) -> S(0)")
    assert all(text in message for text in ("test_in_a_job.py:", "a = [", "def shards_any_dim", "MISMATCH"))
