"""What importing a library does to torch: the ops that it defines, and the rules that it registers or replaces."""

import functools
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from shardbot_validator.internals import attribute, private
from shardbot_validator.internals.dtensor import rule_tables
from shardbot_validator.internals.ops import OpOverload, OpOverloadPacket, is_composite, overload

_TORCH = f"{Path(torch.__file__).parent}/"
_DEEPEST_WRAPPER = 5
_IN_ORDER = {
    "_custom_op_handlers": "a handler",
    "op_single_dim_strategy_funcs": "a single-dim strategy",
    "op_strategy_funcs": "a strategy",
}

imported: list[str] = []
"""The modules that a repro must import, since they define its op or register its rule."""


def is_in_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def defined_ops() -> set[str]:
    names = private("torch._C:_dispatch_get_all_op_names")()
    return {name.replace("::", ".") + ("" if "." in name else ".default") for name in names}


def overload_for(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The overload that a call of an overload, a packet or a `custom_op` means."""
    op = getattr(op, "_opoverload", op) if not isinstance(op, OpOverloadPacket) else op
    if isinstance(op, OpOverloadPacket):
        return getattr(op, private("torch._C:_jit_resolve_packet")(op._qualified_op_name, *args, **kwargs))
    if not isinstance(op, OpOverload):
        raise TypeError(f"expected an op of torch.ops or a custom_op, not {op!r}")
    return op


def rule_entries() -> dict[tuple[str, str], Any]:
    """By op and table."""
    tables = rule_tables().items()
    return {(str(op), name): own for name, table in tables for op, own in table.items() if isinstance(op, OpOverload)}


def what_comes_before(op: str, tables: set[str]) -> str | None:
    """What DTensor uses for `op` in place of its entries in `tables`."""
    if is_composite(overload(op)):
        return "the op is decomposed before DTensor sees it"
    known = rule_tables()
    first = next((name for name in _IN_ORDER if overload(op) in known.get(name, ())), None)
    return None if first is None or first in tables else f"the op also has {_IN_ORDER[first]}, which comes first"


def _functions_in(value: Any, depth: int = 0) -> Iterator[FunctionType]:
    inner: list[Any] = []
    match value:
        case FunctionType():
            yield value
            inner = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        case functools.partial():
            inner = [value.func, *value.args, *value.keywords.values()]
        case MethodType():
            inner = [value.__func__]
        case _ if callable(getattr(value, "func", None)):
            inner = [value.func]
    for item in inner if depth < _DEEPEST_WRAPPER else ():
        yield from _functions_in(item, depth + 1)


def users_function(entry: Any) -> tuple[str, CodeType] | None:
    """The module and code of the function that an entry of a table wraps, unless that is torch's own."""
    own = (function for function in _functions_in(entry) if not is_in_torch(function.__code__.co_filename))
    return next(((function.__module__, function.__code__) for function in own), None)


def call_node(node: Any, gradients: dict[int, Any]) -> Any:
    """Runs one autograd node without the engine. `gradients` are by the forward output's number."""
    count = len(attribute(node, "_input_metadata"))
    run = node.apply if isinstance(node, private("torch.autograd.function:BackwardCFunction")) else node
    return run(*map(gradients.get, range(count)))
