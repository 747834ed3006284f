"""Loads torch into the server and warms it, so that no forked child pays for a lazy import."""

import contextlib
import functools
import gc
import importlib
import logging

from shardbot_validator import coverage

_PRELOADED = ("checks.survey", "checks.witnesses", "checks.confirmation", "registry")
_cache_clearers: list[object] = []


def start(measure_coverage: bool) -> dict[str, str]:
    """Raises if the tree does not import. Returns the placement that each producer leaves."""
    if measure_coverage:
        coverage.install()
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from shardbot_validator.cases.producers import PRODUCERS

    for module in _PRELOADED:
        importlib.import_module(f"shardbot_validator.{module}")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh = init_device_mesh("cpu", (2,))
    produced = {}
    for name, producer in PRODUCERS.items():
        with contextlib.suppress(Exception):  # A rule that raises is for its op's cases to report.
            tensor = next(filter(producer.accepts, (torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bool))))
            places = zip(producer.inputs(tensor), (Shard(0), Replicate()), strict=False)
            inputs = [distribute_tensor(plain, mesh, [place], src_data_rank=None) for plain, place in places]
            result = eval(producer.source.format("x[0]", "x[1]"), {"aten": torch.ops.aten, "x": inputs})
            produced[name] = str(result.placements)
            result.full_tensor()
    dist.destroy_process_group()
    wrapper = type(functools.cache(start))
    caches = [found for found in gc.get_objects() if type(found) is wrapper]
    _cache_clearers.extend(
        cache for cache in caches if (getattr(cache, "__module__", "") or "").startswith(coverage.PACKAGE)
    )
    clear_caches()
    return produced


def clear_caches() -> None:
    """Make DTensor forget all earlier calls."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _clear_sharding_prop_cache()
    for cache in _cache_clearers:
        cache.cache_clear()  # type: ignore[attr-defined]
