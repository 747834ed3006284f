"""Has DTensor decide each op that a program dispatches, and stops short of carrying the decision out."""

import contextlib
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.internals import attribute, private
from shardbot_validator.internals.dtensor import local_tensor, propagator, rule_kinds, singletons
from shardbot_validator.internals.ops import is_mutable, map_tensors, parameters, returns, tree_leaves

_DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
_INFERS_SHAPES = "_propagate_tensor_meta_non_cached"
_NOT_DECIDED = ("mesh", "_hash", "schema_info", "_comparison_key")


class OnlyARunCanTell(Exception):
    """The op has a handler of its own, or the program goes on from a value."""


def _is_spec(value: Any) -> bool:
    return hasattr(value, "placements") and hasattr(value, "tensor_meta")


def _in_full(value: Any) -> Any:
    """Every field, known to us or not: a repr leaves some out."""
    if isinstance(value, list | tuple):
        return [_in_full(item) for item in value]
    if isinstance(value, dict):
        return [(name, _in_full(item)) for name, item in value.items()]
    if _is_spec(value):
        return [value.mesh.shape, *(item for name, item in vars(value).items() if name not in _NOT_DECIDED)]
    if hasattr(value, "args_schema") or hasattr(value, "output_spec"):
        return [_in_full(item) for name, item in vars(value).items() if name not in _NOT_DECIDED]
    return value


def _placements(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [placements for item in value for placements in _placements(item)]
    return [value.placements] if _is_spec(value) else []


def _without_values(spec: Any) -> Any:
    if isinstance(spec, list | tuple):
        return type(spec)(map(_without_values, spec))
    if spec is None:
        return None
    return DTensor(torch.empty((), dtype=spec.tensor_meta.dtype).expand(spec.shape), spec, requires_grad=False)


class Deciding(_DispatchMode):  # type: ignore[misc,valid-type]
    """Within it, an op on DTensors returns one that has the decided spec, and no values."""

    def __init__(self, *, infers_shapes: bool) -> None:
        """It patches DTensor for good, so make it in a forked child."""
        super().__init__()
        self._with_values: list[Any] = []
        self._asked: Any = None
        self._infer = getattr(propagator(), _INFERS_SHAPES, None)
        if self._infer and not infers_shapes:
            setattr(propagator(), _INFERS_SHAPES, self._shapes)
        self._handled = {op for op, kind in rule_kinds().items() if kind == "handler"}
        self._unwrap = attribute(singletons()[0], "unwrap_to_op_info")
        self._propagate = attribute(propagator(), "propagate_op_sharding")
        self.forget()

    def forget(self) -> None:
        self.decisions: list[Any] = []
        self.kernels: list[tuple[list[Any], list[Any]]] = []
        """For each op, the placements that its kernel would run on, and those of its outputs."""
        self.moves = False
        self.refusal: Exception | None = None

    def hold_values(self, inputs: list[Any]) -> None:
        """These inputs have the whole tensor for their piece."""
        self._with_values = inputs

    def _plain_shapes(self, op: Any, given: Any, meta: type) -> Any:
        def whole(tensor: Any) -> Any:
            local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
            return local.clone() if is_mutable(op) else local

        args, kwargs = map_tensors(whole, given)
        shapes = map_tensors(lambda out: meta(out.shape, out.stride(), out.dtype), op(*args, **kwargs))
        return shapes if isinstance(shapes, list | tuple) else None

    def _shapes(self, schema: Any, *more: Any, **others: Any) -> Any:
        """From the plain kernel, where it has real values to run on."""
        assert self._infer
        asked, op, given = self._asked
        tensors = [own for own in tree_leaves(given) if isinstance(own, DTensor)]
        if schema is asked and all(any(own is known for known in self._with_values) for own in tensors):
            with contextlib.suppress(Exception):  # Our failure must not pass for DTensor's refusal.
                return self._plain_shapes(op, given, type(attribute(tensors[0], "_spec").tensor_meta))
        return self._infer(schema, *more, **others)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor not in types:
            return op(*args, **kwargs)
        if op in self._handled:
            raise OnlyARunCanTell
        schema = self._unwrap(op, args, kwargs).schema
        self._asked = schema, op, (args, kwargs)
        try:
            sharding = self._propagate(schema)
        except Exception as error:
            self.refusal = error
            raise
        self.decisions.append((op, schema.schema_info, _in_full(sharding)))
        moved = sharding.redistribute_schema if sharding.needs_redistribute else schema
        self.kernels.append((_placements(moved.args_schema), _placements(sharding.output_spec)))
        self.moves |= _placements(moved.args_schema) != _placements(schema.args_schema)
        given = dict(zip(parameters(op), args, strict=False)) | kwargs
        written = [given[name] for name, own in parameters(op).items() if own.alias_info and own.alias_info.is_write]
        if not returns(op):
            return None
        if written and all(result.alias_info for result in returns(op)):
            return tuple(written) if written[1:] else written[0]
        if sharding.output_spec is None:
            raise OnlyARunCanTell
        return _without_values(sharding.output_spec)
