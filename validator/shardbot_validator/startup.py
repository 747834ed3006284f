"""Loads a tree into the server and warms it, so that no forked child pays for a lazy import.

Importing the tree and loading the harness are two tasks, because only the first can fail by the PR's fault.
"""

import contextlib
import ctypes
import importlib
import logging

from shardbot_validator import coverage

_PRELOADED = (
    "checks.checking",
    "checks.witnesses",
    "checks.confirmation",
    "checks.missing.search",
    "registry",
    "self_test",
)
produced: dict[str, str] = {}
"""The placement that each producer leaves. Chained cases depend on it, whatever their op."""
executed_on_import: list[str] = []


def import_tree(measure_coverage: bool) -> None:
    if measure_coverage:
        coverage.install()
    for module in ("", ".parallel", ".experimental"):
        importlib.import_module(coverage.PACKAGE + module)
    executed_on_import.extend(coverage.lines_of(coverage.take()))


def load_harness() -> None:
    import torch
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    from shardbot_validator.cases.ops.producers import PRODUCERS
    from shardbot_validator.internals.dtensor import clear_caches, fake_process_group

    for module in _PRELOADED:
        importlib.import_module(f"shardbot_validator.{module}")
    logging.disable(logging.WARNING)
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
    coverage.take()


def load_plain() -> None:
    """For a server that only plans."""
    import torch

    torch.set_num_threads(1)
    importlib.import_module("shardbot_validator.cases.planning")


def may_have_a_gpu() -> bool:
    """Asks nothing of CUDA, which is hidden from this server."""
    import torch

    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return torch.version.cuda is not None


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name(0) if torch.cuda.is_available() else None
