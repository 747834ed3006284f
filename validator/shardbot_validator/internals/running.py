"""The private parts of torch that it takes to watch a user's process, and to reuse a fork of it."""

import contextlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.internals import attribute, private
from shardbot_validator.internals.dtensor import local_tensor, singletons, waited_for

_DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
_without_modes = private("torch.utils._python_dispatch:_disable_current_modes")
_Awaited = private("torch.distributed._functional_collectives:AsyncCollectiveTensor")
_C10D = "torch.distributed.distributed_c10d"
_never_freed: list[object] = []

next_node_number: Callable[[], int] = private("torch._C._autograd:_get_sequence_nr")
_running_node = private("torch._C:_current_autograd_node")
BACKWARD_STARTS_IN = "_engine_run_backward"
MODULES_ARE_CALLED_IN = "_call_impl"
WRAPPED_AS = ("module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""What DDP, `torch.compile`, activation checkpointing and FSDP1 call the module that they wrap."""


class Watching(_DispatchMode):  # type: ignore[misc,valid-type]
    """Within it, `handle(op, args, kwargs, is_on_dtensors)` runs in place of each op.

    A mode comes before DTensor's own dispatch, which is in C++, and follows autograd into its threads.
    """

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any], bool], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(op, args, kwargs or {}, bool(types) and any(issubclass(kind, DTensor) for kind in types))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For ops of our own. Selective checkpointing, for one, counts those that it sees."""
    with _without_modes(), torch.no_grad():
        yield


def infers_a_stages_shapes(frame: FrameType) -> bool:
    """A pipeline first runs each stage on memory that nothing has filled."""
    module = frame.f_globals.get("__name__", "")
    return module.startswith("torch.distributed.pipelining") and frame.f_code.co_name.endswith("_inference")


def schema_of(op: Any) -> Any:
    """None for an op that takes a function."""
    return getattr(op, "_schema", None)


def held_by_this_rank(tensor: Any) -> Any:
    return local_tensor(tensor) if isinstance(tensor, DTensor) else waited_for(tensor)


def storage_of(tensor: Any) -> Any:
    """Of what this rank holds, with no wait for a collective. None for a tensor that has none."""
    local = attribute(tensor, "_local_tensor") if isinstance(tensor, DTensor) else tensor
    local = attribute(local, "elem") if isinstance(local, _Awaited) else local
    is_dense = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return local.untyped_storage() if is_dense else None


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
