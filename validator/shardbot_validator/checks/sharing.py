"""Lets cases and ranks share the pure steps of sharding propagation, which are most of a case's cost.

Results are keyed on every argument and sit below DTensor's own caches, so a stale entry there still shows.
A tree that renames one of these steps is only slower to check.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor, Partial, _decompositions
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from shardbot_validator.checks import ranks


def _map_specs(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, DTensorSpec):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_map_specs(change, item) for item in value)
    return value


def _arguments(schema: Any, of_spec: Callable[[Any], Any]) -> str:
    return repr((schema.op, _map_specs(of_spec, [schema.args_schema, list(schema.kwargs_schema.items())])))


def _specs(*values: Any) -> list[Any]:
    found: list[Any] = []
    _map_specs(found.append, values)
    return found


def _holds_state(placements: Any) -> bool:
    """A masked partial carries its rank's mask."""
    return any(isinstance(placement, Partial) and hasattr(placement, "mask_buffer") for placement in placements)


def _share_shapes(infer: Any) -> Any:
    inferred: dict[str, Any] = {}

    def infer_once(propagator: Any, schema: Any) -> Any:
        key = _arguments(schema, lambda spec: spec.tensor_meta)
        if key not in inferred:
            inferred[key] = infer(propagator, schema)
        return copy.copy(inferred[key]) if isinstance(inferred[key], list) else inferred[key]

    return infer_once


def _share_decompositions(trace: Any) -> Any:
    traced: dict[tuple[str, str], Any] = {}

    def trace_once(strategy: Any, schema: Any, placements: Any, *rest: Any) -> Any:
        key = _arguments(schema, lambda spec: spec.tensor_meta), repr(placements)
        result = traced.get(key)
        if result is None:
            try:
                result = trace(strategy, schema, placements, *rest)
            except RuntimeError as error:
                result = error
            if not _holds_state([*placements, *(result if isinstance(result, tuple) else [result])]):
                traced[key] = result
        if isinstance(result, RuntimeError):
            raise result.with_traceback(None)
        return result

    return trace_once


def _on_mesh(sharding: Any, mesh: Any) -> Any:
    def moved(spec: Any) -> Any:
        spec = copy.copy(spec)
        spec.mesh = mesh
        return spec

    sharding = copy.copy(sharding)
    sharding.output_spec = _map_specs(moved, sharding.output_spec)
    if schema := sharding.redistribute_schema:
        keywords = {name: _map_specs(moved, value) for name, value in schema.kwargs_schema.items()}
        sharding.redistribute_schema = type(schema)(schema.op, _map_specs(moved, schema.args_schema), keywords)
    return sharding


def _share_between_ranks(propagate: Any) -> Any:
    decided: dict[str, Any] = {}

    def propagate_once(propagator: Any, schema: Any) -> Any:
        inputs = _specs(schema.args_schema, list(schema.kwargs_schema.values()))
        if not inputs or any(spec.mesh is not inputs[0].mesh or _holds_state(spec.placements) for spec in inputs):
            return propagate(propagator, schema)
        key = _arguments(schema, lambda spec: (spec.mesh.shape, spec.placements, spec.shard_order, spec.tensor_meta))
        if key in decided:
            return _on_mesh(decided[key], inputs[0].mesh)
        asked_before = ranks.times_asked_who_i_am()
        sharding = propagate(propagator, schema)
        suggested = sharding.redistribute_schema.args_schema if sharding.redistribute_schema else ()
        is_stateless = not any(_holds_state(spec.placements) for spec in _specs(sharding.output_spec, suggested))
        if is_stateless and ranks.times_asked_who_i_am() == asked_before:
            decided[key] = sharding
        return sharding

    return propagate_once


@functools.cache
def share_propagation() -> None:
    """Patches this process for good, so call it in a forked child."""
    for owner, name, wrap in (
        (ShardingPropagator, "_propagate_tensor_meta_non_cached", _share_shapes),
        (getattr(_decompositions, "DecompShardingStrategy", None), "_propagate_through_decomp", _share_decompositions),
    ):
        if hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))
    if hasattr(ShardingPropagator, "propagate_op_sharding_non_cached"):
        shared = _share_between_ranks(ShardingPropagator.propagate_op_sharding_non_cached)
        ShardingPropagator.propagate_op_sharding_non_cached = shared
        propagator = DTensor._op_dispatcher.sharding_propagator
        cache = propagator.propagate_op_sharding
        propagator.propagate_op_sharding = type(cache)(propagator.propagate_op_sharding_non_cached)
