"""DTensor's private state. Tables and caches are found by what they hold, so renaming one changes nothing here."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import tensor as dtensor

from shardbot_validator.internals import Moved, attribute, private
from shardbot_validator.internals.ops import OpOverload
from shardbot_validator.protocol.placement import Placement, Placements, R, partial, shard, strided
from shardbot_validator.server.marks import PACKAGE

_STRIDED = "torch.distributed.tensor.placement_types:_StridedShard"
_KINDS = {
    "op_to_rules": "rule",
    "op_strategy_funcs": "op_strategy",
    "op_single_dim_strategy_funcs": "single_dim_strategy",
    "_custom_op_handlers": "handler",
}


def propagator() -> Any:
    return attribute(attribute(dtensor.DTensor, "_op_dispatcher"), "sharding_propagator")


def singletons() -> list[Any]:
    """The objects whose tables say what DTensor does with each op."""
    return [attribute(dtensor.DTensor, "_op_dispatcher"), propagator()]


def _holds_rules(name: str, table: object) -> bool:
    if not isinstance(table, dict) or not any(isinstance(op, OpOverload) for op in table):
        return False
    if name in _KINDS:
        return True
    # A table under a new name holds functions, for ops that have a rule nowhere else.
    functions = (getattr(entry, "func", entry) for entry in table.values())
    known = {op for owner in singletons() for known_name in _KINDS for op in getattr(owner, known_name, ())}
    return all(callable(f) and not isinstance(f, OpOverload) for f in functions) and bool(table.keys() - known)


def rule_tables() -> dict[str, dict[Any, Any]]:
    owned = ((name, table) for owner in singletons() for name, table in vars(owner).items())
    return {name: table for name, table in owned if _holds_rules(name, table)}


def rule_kinds() -> dict[Any, str]:
    """Each op that has a rule or a handler, with the kind of table that holds it."""
    tables = sorted(rule_tables().items(), key=lambda item: _KINDS.get(item[0]) == "handler")
    return {op: _KINDS.get(name, name) for name, table in tables for op in table if isinstance(op, OpOverload)}


@functools.cache
def _strided_shard() -> Any:
    return private(_STRIDED)


@functools.cache
def to_torch(placement: Placement) -> Any:
    if placement.kind == "SS":
        return _strided_shard()(placement.dim, split_factor=placement.split_factor)
    if placement.is_partial:
        return dtensor.Partial(placement.reduction)
    return dtensor.Shard(placement.dim) if placement.is_shard else dtensor.Replicate()


def from_torch(placement: Any) -> Placement:
    if hasattr(placement, "split_factor"):
        return strided(placement.dim, int(placement.split_factor))
    if isinstance(placement, dtensor.Shard):
        return shard(placement.dim)
    if not isinstance(placement, dtensor.Partial):
        return R
    if type(placement) is dtensor.Partial:
        return partial(placement.reduce_op)
    return partial(type(placement).__name__.strip("_").removesuffix("Partial").lower())


def placements_of(tensor: Any) -> Placements:
    return tuple(map(from_torch, tensor.placements))


def local_tensor(tensor: Any) -> Any:
    """Not through `to_local`, which is itself under test."""
    return waited_for(attribute(tensor, "_local_tensor"))


def waited_for(tensor: Any) -> Any:
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def spec_claims(tensor: Any) -> tuple[Any, Any]:
    """The shape and dtype in a DTensor's spec."""
    meta = attribute(attribute(tensor, "_spec"), "tensor_meta")
    return attribute(meta, "shape"), attribute(meta, "dtype")


def has_default_shard_order(tensor: Any) -> bool:
    order = attribute(attribute(tensor, "_spec"), "shard_order")
    return all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in order or ())


@functools.cache
def _sharding_cache_clearers() -> list[Callable[[], None]]:
    in_python = [name for name, value in vars(propagator()).items() if hasattr(value, "cache_clear")]
    if not in_python:
        raise Moved("the sharding propagator's cache is gone")
    clearers = [lambda name=name: getattr(propagator(), name).cache_clear() for name in in_python]
    return [*clearers, private("torch._C:_clear_DTensor_sharding_propagator_cache")]


def clear_sharding_cache() -> None:
    """Of this thread."""
    for clear in _sharding_cache_clearers():
        clear()


@functools.cache
def _other_caches() -> list[Any]:
    wrapper = type(functools.cache(print))
    caches = [found for found in gc.get_objects() if type(found) is wrapper]
    memoized = [cache for cache in caches if (getattr(cache, "__module__", "") or "").startswith(PACKAGE)]
    modules = [module for name, module in sys.modules.items() if name.startswith(PACKAGE)]
    tables = [
        v for module in modules for name, v in vars(module).items() if name.endswith("_cache") and type(v) is dict
    ]
    return [*(cache.cache_clear for cache in memoized), *(table.clear for table in tables)]


def clear_caches() -> None:
    """Makes DTensor forget all earlier calls."""
    clear_sharding_cache()
    for clear in _other_caches():
        clear()


def fake_process_group() -> None:
    store = private("torch.testing._internal.distributed.fake_pg:FakeStore")()
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=store)


def constant_under_dynamo(function: Callable[..., None]) -> Callable[..., None]:
    """Dynamo calls such a function while it traces, and leaves it out of the graph."""
    return torch.compiler.assume_constant_result(function)  # type: ignore[no-any-return]


@contextlib.contextmanager
def restoring_tables() -> Iterator[None]:
    """A case that raises inside `loss_parallel` would leave its handlers in place for the next."""
    tables = [(table, dict(table)) for table in vars(singletons()[0]).values() if isinstance(table, dict)]
    try:
        yield
    finally:
        for table, entries in tables:
            table.clear()
            table.update(entries)
