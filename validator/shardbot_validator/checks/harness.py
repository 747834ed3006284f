"""Warms a process that has imported its tree, so that no fork of it pays for a lazy import."""

import contextlib
import logging
import pkgutil

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from shardbot_validator.cases.ops.producers import PRODUCERS
from shardbot_validator.internals.dtensor import clear_caches, fake_process_group
from shardbot_validator.protocol import tasks
from shardbot_validator.server import marks

_PRELOADED = (
    tasks.Decide,
    tasks.Check,
    tasks.WriteUp,
    tasks.Confirm,
    tasks.FindMissing,
    tasks.DescribeRegistry,
    tasks.ProveBasics,
)
produced: dict[str, str] = {}
"""The placement that each producer leaves. Chained cases depend on it, whatever their op."""


def load() -> None:
    for task in _PRELOADED:
        pkgutil.resolve_name(f"shardbot_validator.{task.handler}")
    logging.disable(logging.ERROR)  # Fake tensors log a traceback for each call that they refuse.
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if not torch.cuda.is_available():
        # Fake tensors pretend that there is a device. Autograd counts devices once, and its threads forbid forking.
        with contextlib.suppress(RuntimeError):  # In a fork of a user's process, it has counted them already.
            torch.ones((), requires_grad=True).backward()
    fake_process_group()
    mesh = init_device_mesh("cpu", (2,))
    for name, producer in PRODUCERS.items():
        tensor = next(filter(producer.accepts, (torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bool))))
        places = zip(producer.inputs(tensor), (Shard(0), Replicate()), strict=False)
        with contextlib.suppress(Exception):  # A rule that raises is for its op's cases to report.
            inputs = [distribute_tensor(plain, mesh, [place], src_data_rank=None) for plain, place in places]
            result = eval(producer.source.format("x[0]", "x[1]"), {"aten": torch.ops.aten, "x": inputs})
            produced[name] = str(result.placements)
            result.full_tensor()
    torch.distributed.destroy_process_group()
    clear_caches()
    marks.take()
