"""A speed-up: cases and ranks share the pure steps of sharding propagation, which are most of a case's cost.

Results are keyed on every argument and sit below DTensor's own caches, so a stale entry there still shows. Where a
step is gone, or is called in a way that cannot be keyed, the tree is only slower to check.
"""

import copy
import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from torch.distributed.tensor import Partial

from shardbot_validator.internals import private, threads
from shardbot_validator.internals.dtensor import propagator

_shared: dict[Hashable, Any] = {}


@functools.cache
def _spec_class() -> Any:
    return private("torch.distributed.tensor._dtensor_spec:DTensorSpec")


def _key(value: Any, of_spec: Callable[[Any], Hashable]) -> Any:
    """Raises TypeError for a value that cannot be told from others."""
    kind = type(value)
    if kind is _spec_class():
        return of_spec(value)
    if kind in (list, tuple):
        return kind, *[_key(item, of_spec) for item in value]
    if kind is dict:
        return _key(list(value.items()), of_spec)
    if hasattr(value, "args_schema"):
        return value.op, _key(value.args_schema, of_spec), _key(value.kwargs_schema, of_spec)
    if isinstance(value, Partial) and hasattr(value, "mask_buffer"):
        raise TypeError("a masked partial carries its rank's mask")
    if hasattr(value, "data_ptr"):
        raise TypeError("a tensor's values may change")
    return kind, repr(value) if kind is float else value


def _metadata(spec: Any) -> Hashable:
    return spec.tensor_meta  # type: ignore[no-any-return]


def _all_but_the_rank(spec: Any) -> Hashable:
    fields = [value for name, value in vars(spec).items() if name not in ("mesh", "_hash", "placements")]
    return spec.mesh.shape, spec.mesh.device_type, _key(spec.placements, _metadata), *fields


def _map_specs(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is _spec_class():
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_map_specs(change, item) for item in value])
    return value


def _specs(*values: Any) -> list[Any]:
    found: list[Any] = []
    _map_specs(found.append, values)
    return found


def _is_stateless(*placements: Any) -> bool:
    return not any(isinstance(placement, Partial) and hasattr(placement, "mask_buffer") for placement in placements)


def _keyed(
    original: Callable[..., Any], of_spec: Callable[[Any], Hashable], share: Callable[..., Any]
) -> Callable[..., Any]:
    """`share(key, compute, schema)` decides what to keep. Any arguments pass through, and all are part of the key."""

    @functools.wraps(original)
    def shared(owner: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            hash(key := (original, _key(args, of_spec), _key(kwargs, of_spec) if kwargs else None))
            schema = next(value for value in (*args, *kwargs.values()) if hasattr(value, "args_schema"))
        except (TypeError, AttributeError, StopIteration):
            return original(owner, *args, **kwargs)
        return share(key, lambda: original(owner, *args, **kwargs), schema)

    return shared


def _share_shapes(key: Hashable, infer: Callable[[], Any], schema: Any) -> Any:
    if key not in _shared:
        _shared[key] = infer()
    return list(found) if isinstance(found := _shared[key], list) else found


def _share_decomposition(key: Hashable, trace: Callable[[], Any], schema: Any) -> Any:
    if (result := _shared.get(key)) is None:
        try:
            result = trace()
        except RuntimeError as error:
            result = error
        if _is_stateless(*(result if isinstance(result, tuple) else [result])):
            _shared[key] = result
    if isinstance(result, RuntimeError):
        raise result.with_traceback(None)
    return result


def _on_mesh(sharding: Any, mesh: Any) -> Any:
    def moved(spec: Any) -> Any:
        clone = object.__new__(type(spec))
        vars(clone).update(vars(spec), mesh=mesh, _hash=None)
        return clone

    sharding = copy.copy(sharding)
    sharding.output_spec = _map_specs(moved, sharding.output_spec)
    if schema := sharding.redistribute_schema:
        keywords = {name: _map_specs(moved, value) for name, value in schema.kwargs_schema.items()}
        sharding.redistribute_schema = type(schema)(schema.op, _map_specs(moved, schema.args_schema), keywords)
    return sharding


def _share_between_ranks(key: Hashable, propagate: Callable[[], Any], schema: Any) -> Any:
    inputs = _specs(schema.args_schema, list(schema.kwargs_schema.values()))
    if not inputs or any(spec.mesh is not inputs[0].mesh for spec in inputs):
        return propagate()
    if key in _shared:
        return _on_mesh(_shared[key], inputs[0].mesh)
    asked_before = threads.times_asked_who_i_am()
    sharding = propagate()
    suggested = sharding.redistribute_schema.args_schema if sharding.redistribute_schema else ()
    made = _specs(sharding.output_spec, suggested)
    is_portable = all(spec.mesh == inputs[0].mesh and _is_stateless(*spec.placements) for spec in made)
    if is_portable and threads.times_asked_who_i_am() == asked_before:
        _shared[key] = _on_mesh(sharding, inputs[0].mesh)
    return sharding


def _sharing_prices(price: Callable[..., Any]) -> Callable[..., Any]:
    """Each candidate rule prices its inputs' redistribution, and an op's cases meet the same few again and again."""

    @functools.wraps(price)
    def shared(*specs: Any, **others: Any) -> Any:
        try:
            hash(key := (price, *map(_all_but_the_rank, specs)))
        except (TypeError, AttributeError):
            return price(*specs, **others)
        if others or any(spec.mesh is not specs[0].mesh for spec in specs):
            return price(*specs, **others)
        if key not in _shared:
            _shared[key] = price(*specs)
        return _shared[key]

    return shared


@functools.cache
def share_propagation(*, between_ranks: bool = True) -> None:
    """Patches this process for good, so call it in a forked child."""
    owner = propagator()
    for kind, name, of_spec, share in (
        (type(owner), "_propagate_tensor_meta_non_cached", _metadata, _share_shapes),
        (type(getattr(owner, "decomp_strategy", None)), "_propagate_through_decomp", _metadata, _share_decomposition),
        (type(owner), "propagate_op_sharding_non_cached", _all_but_the_rank, _share_between_ranks),
    ):
        if hasattr(kind, name) and (between_ranks or share is not _share_between_ranks):
            setattr(kind, name, _keyed(getattr(kind, name), of_spec, share))
    helpers: Any = sys.modules.get("torch.distributed.tensor._ops.utils")
    if hasattr(helpers, "redistribute_cost"):
        helpers.redistribute_cost = _sharing_prices(helpers.redistribute_cost)
    if hasattr(owner, "propagate_op_sharding") and hasattr(owner, "propagate_op_sharding_non_cached"):
        owner.propagate_op_sharding = type(owner.propagate_op_sharding)(owner.propagate_op_sharding_non_cached)


def forget_all_but(subject: str) -> None:
    """So that what a subject executes does not depend on the subjects before it."""
    if _shared.get("subject") != subject:
        _shared.clear()
        _shared["subject"] = subject
