"""The values to try for each argument of a call: from its type in the schema, and from the op's other samples."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.deriving import type_of
from shardbot_validator.cases.ops.table import WORDS
from shardbot_validator.protocol.names import is_backward

_DTYPES = (torch.float64, torch.int64, torch.float16, torch.int32, torch.uint8, torch.bool)
_NUMBERS = (-2, 0, 1, 0.5, 3, 16)
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)
_REDUCTIONS = (0, 1, 2)  # Kernels take other numbers too, which no public function passes.
_NEVER_VARIED = ("non_blocking", "sparse", "sparse_grad", "unsafe", "implicit", "dropout_p", "return_debug_mask")
_MOST_SEEN = 5


def is_dim(name: str) -> bool:
    return name.startswith(("dim", "axis")) or name.endswith(("_dim", "_dims"))


def _dims(call: Call, name: str) -> list[Any]:
    ndim, value = max(tensor.ndim for tensor in call.tensors), call.value(name)
    if type_of(call.parameters[name]) == "int":
        return [-1, 0, 1, -ndim, -2, ndim - 1, ndim, -ndim - 1]
    negated = [dim - ndim if dim >= 0 else dim + ndim for dim in value or ()]
    return [[-1], [], [0], negated, [1], [0, -1], [-2], list(range(ndim))[::-1]]


def _counts(call: Call, value: int | None) -> list[Any]:
    """Its neighbours, and a value of an integer operand, which the argument may single out."""
    integers = [tensor for tensor in call.tensors[1:] if tensor.dtype == torch.int64 and tensor.numel()]
    return [*(int(tensor.flatten()[-1]) for tensor in integers[:1]), *((value or 0) + step for step in (1, -1, 2))]


def _count_lists(call: Call, name: str, value: list[int]) -> list[Any]:
    options = [value[::-1], [*value[:-1], value[-1] + 1]]
    if name in ("size", "shape"):
        own = list(call.tensors[0].shape)  # A result of the input's own shape may inherit its placements.
        first, last = math.prod(own[:2]), math.prod(own[-2:])
        options = [own, own[::-1], [-1], [first, *own[2:]], [*own[:-2], last], [2, *own], [2, -1, *own[1:]], *options]
        options += [[*own[:-1], 2, -1], [*own[:1], 1, *own[1:]]]
    return options


def _by_type(call: Call, name: str) -> list[Any]:
    kind, value = type_of(call.parameters[name]), call.value(name)
    if is_dim(name) and kind in ("int", "List[int]"):
        return _dims(call, name)
    if "stride" in name or "storage" in name:
        return []
    match kind:
        case "int":
            return list(_REDUCTIONS) if name == "reduction" else _counts(call, value)
        case "List[int]" if value:
            return _count_lists(call, name, value)
        case "bool":
            return [not value]
        case "number" | "float":
            return list(_NUMBERS)
        case "Tensor" if isinstance(value, int | float):
            return list(_NUMBERS)
        case "List[number]" if value:
            return [[number] * len(value) for number in _NUMBERS[:3]]
        case "str":
            return list(WORDS.get(name, ()))
        case "ScalarType":
            # `out_dtype` picks the precision of a product. Only a fallback kernel takes integers there.
            return [dtype for dtype in _DTYPES if dtype.is_floating_point or name != "out_dtype"]
        case "MemoryFormat":
            return list(_FORMATS)
    return []


def saves_no_floats(backward: Call) -> bool:
    """Then it holds no result of its forward call that another flag would have changed."""
    return not any(tensor.is_floating_point() for tensor in backward.tensors[1:])


def _of_a_backward_call(call: Call, name: str) -> list[Any]:
    """Only what leaves the saved tensors fitting. The rest is varied in the forward call."""
    kind, value = type_of(call.parameters[name]), call.value(name)
    if is_dim(name) and isinstance(value, int):
        rank = len(call.given.get("input_sizes") or ()) or max(tensor.ndim for tensor in call.tensors)
        return [value - rank if value >= 0 else value + rank] if rank else []
    if kind == "List[bool]":
        return [[flag and index != off for index, flag in enumerate(value)] for off in range(len(value))]
    if kind == "bool" and saves_no_floats(call):
        return [not value]
    if name == "reduction" and value:
        return [reduction for reduction in _REDUCTIONS if reduction]
    return list(_NUMBERS) if kind in ("number", "float") else []


def _seen(name: str, like: Any, samples: Iterable[Call]) -> list[Any]:
    """`like` is the parameter: a relative's argument of that name counts only if it has the same type."""
    values = [
        sample.given[name]
        for sample in samples
        if name in sample.given and name not in dict(sample.named_tensors)
        if type_of(sample.parameters[name]) == type_of(like)
    ]
    distinct = list({repr(value): value for value in values}.values())
    # Numbers drawn at random say little. Those that recur, or are infinite, were chosen.
    chosen = [v for v in distinct if not isinstance(v, float) or not math.isfinite(v) or values.count(v) > 1]
    return sorted(chosen, key=lambda v: not (isinstance(v, float) and math.isinf(v)))[:_MOST_SEEN]


def domain(call: Call, name: str, samples: Iterable[Call]) -> list[Any]:
    """Other values for one argument that is no tensor. The plain op decides which are valid."""
    parameter = call.parameters[name]
    if name in _NEVER_VARIED or parameter.is_out or name in dict(call.named_tensors):
        return []
    if is_backward(str(call.op)):
        values = _of_a_backward_call(call, name)
    else:
        values = _by_type(call, name)
        if "stride" not in name and "storage" not in name and not is_dim(name):
            values[1:1] = _seen(name, parameter, samples)
        if "Optional" in str(parameter.type):
            values.insert(2, None)
    return list({repr(value): value for value in values if value != call.value(name)}.values())
