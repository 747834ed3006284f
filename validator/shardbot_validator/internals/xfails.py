"""The private parts of torch that the xfail stage uses. Each is looked up on use, so that one that moved is named."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from shardbot_validator.internals import private

_DISPATCHER = "torch.distributed.tensor:DTensor._op_dispatcher"
_PROPAGATOR = "torch.distributed.tensor._sharding_prop:ShardingPropagator"
_PROPAGATE = "_propagate_tensor_meta_non_cached"
_STRATEGY_TABLES = (
    "sharding_propagator.op_strategy_funcs",
    "sharding_propagator.op_single_dim_strategy_funcs",
    "_custom_op_handlers",
)


def op_db() -> list[Any]:
    """The live list, which test files import."""
    opinfos: list[Any] = private("torch.testing._internal.common_methods_invocations:op_db")
    return opinfos


def is_opinfo(value: object) -> bool:
    return isinstance(value, private("torch.testing._internal.opinfo.core:OpInfo"))


def is_elementwise(opinfo: object) -> bool:
    return isinstance(opinfo, private("torch.testing._internal.opinfo.core:UnaryUfuncInfo"))


def bound_parameters(test: Callable[..., Any]) -> Mapping[str, Any]:
    """What `@ops` bound. A test's name cannot be parsed back into its op and variant."""
    bound = inspect.signature(test, follow_wrapped=False).parameters.get("param_kwargs")
    return bound.default if bound else {}


def ops_with_strategy() -> set[str]:
    """The ops that DTensor does not decompose."""
    return {str(op) for table in _STRATEGY_TABLES for op in private(f"{_DISPATCHER}.{table}")}


def decomposition_finder() -> Callable[[Any], Callable[..., Any] | None]:
    """Gives the function that DTensor would trace for an op without a strategy."""
    table = private("torch._decomp:decomposition_table")
    can_decompose = private("torch._ops:OpOverload._can_decompose")
    return lambda op: table.get(op) or (op.decompose if can_decompose(op) else None)


def pytree() -> Any:
    return private("torch.utils._pytree:")


@functools.cache
def interceptor() -> Callable[[Callable[[Any, Any, Any], Any]], AbstractContextManager[object]]:
    """Makes contexts in which `dispatch(op, args, kwargs)` runs in place of each op."""

    class Interceptor(private("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
        def __init__(self, dispatch: Callable[[Any, Any, Any], Any]) -> None:
            super().__init__()
            self._dispatch = dispatch

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._dispatch(func, args, kwargs or {})

    return Interceptor


def as_compiled(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """`function` as Dynamo runs it, and as AOTAutograd then does."""
    python_dispatcher = private("torch._dispatch.python:enable_python_dispatcher")
    functionalize = private("torch._subclasses.functional_tensor:dispatch_functionalize")

    def call(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with python_dispatcher():
            return inner(*args, **kwargs)

    return [functools.partial(call, inner) for inner in (function, functionalize(function))]


def stop_timing_guards() -> None:
    """After each compilation Dynamo times its guards, for a log. That is a fifth of a small compiled test."""
    private("torch._dynamo.guards:profile_guard_manager")
    private("torch._dynamo.guards:").profile_guard_manager = lambda *args, **kwargs: 0.0


def watch_propagation(seen: Callable[[str, bool, bool], None]) -> None:
    """From now on, calls `seen(op, compiling, in_backward)` for each op whose sharding is propagated."""
    propagate = private(f"{_PROPAGATOR}.{_PROPAGATE}")
    schema_type = private("torch.distributed.tensor._op_schema:OpSchema")
    tracing_context = private("torch._guards:TracingContext.try_get")
    backward_id = private("torch._C:_current_graph_task_id")

    def watched(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, schema_type):
                seen(str(value.op), tracing_context() is not None, backward_id() >= 0)
        return propagate(*args, **kwargs)

    setattr(private(_PROPAGATOR), _PROPAGATE, watched)
