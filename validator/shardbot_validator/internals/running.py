"""The private parts of torch that it takes to watch a user's process, and to reuse a fork of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.internals import attribute, private
from shardbot_validator.internals.dtensor import local_tensor, singletons

_DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
_C10D = "torch.distributed.distributed_c10d"
_never_freed: list[object] = []

next_node_number: Callable[[], int] = private("torch._C._autograd:_get_sequence_nr")
_running_node = private("torch._C:_current_autograd_node")
BACKWARD_STARTS_IN = "_engine_run_backward"


class Watching(_DispatchMode):  # type: ignore[misc,valid-type]
    """Within it, `handle(op, args, kwargs)` runs in place of each op on DTensors.

    A mode comes before DTensor's own dispatch, which is in C++, and follows autograd into its threads.
    """

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any], on_any_op: Callable[[], None]) -> None:
        super().__init__()
        self._handle, self._on_any_op = handle, on_any_op

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._on_any_op()
        for kind in types:
            if issubclass(kind, DTensor):
                return self._handle(op, args, kwargs or {})
        return op(*args, **kwargs or {})


def running_node_number() -> int | None:
    """Of the autograd node that is being differentiated."""
    node = _running_node()
    return None if node is None else int(attribute(node, "_sequence_nr")())


def spec_hash(tensor: Any) -> int:
    """Of the mesh, placements, shape, strides and dtype. It is cached, and holds within one process only."""
    return hash(tensor._spec)


def copy_of_local(tensor: Any) -> Any:
    """On the CPU. A pending sum of embeddings is one only once the rows of other ranks are zeroed."""
    local = local_tensor(tensor).detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    for placement in tensor.placements:
        if getattr(mask := getattr(placement, "mask_buffer", None), "data", None) is not None:
            local[attribute(mask, "data").cpu()] = 0
    return local


def norm_order(tensor: Any) -> float | None:
    """The p of a pending p-norm."""
    return next((float(own.norm_type) for own in tensor.placements if hasattr(own, "norm_type")), None)


def is_fused_with_others(op: Any) -> bool:
    """`loss_parallel` and `context_parallel` swap in handlers whose results are right only together."""
    handler = attribute(singletons()[0], "_custom_op_handlers").get(op)
    return any(part in (getattr(handler, "__module__", None) or "") for part in (".parallel.loss", ".experimental."))


def forget_process_groups() -> None:
    """In a fork, which has its parent's groups without their threads: destroying one would wait for ever."""
    world = private(f"{_C10D}:_world")
    properties = [name for name, value in vars(type(world)).items() if isinstance(value, property)]
    tables = [table for name in properties if name != "pg_config_info" and type(table := getattr(world, name)) is dict]
    _never_freed.extend([world.default_pg, *map(dict, tables)])
    for table in tables:
        table.clear()
    world.default_pg, world.group_count = None, 0
    private("torch._C._distributed_c10d:_unregister_all_process_groups")()


def leave_all_modes() -> None:
    """In a fork, whose parent may be in any of them."""
    for kind in ("dispatch", "function"):
        while private(f"torch._C:_len_torch_{kind}_stack")():
            private("torch.utils._python_dispatch:_pop_mode" if kind == "dispatch" else "torch.overrides:_pop_mode")()
    torch.set_default_dtype(torch.float32)
    torch.set_autocast_enabled("cpu", False)
