"""Runs kernels on the GPU for ranks that stay on the CPU, so that no collective ever carries a CUDA tensor.

gloo crashes on some of those. It is source, since a repro carries it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from shardbot_validator.cases.programs import FILE, namespace_for

KERNELS_ON_THE_GPU = '''
class KernelsOnTheGpu(TorchDispatchMode):
    """Copies each kernel's operands to the GPU, and its results back. Views, writes and collectives stay."""

    _should_skip_dynamo = classmethod(lambda cls: False)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A DTensor calls the op again, on its piece.
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        stays = op.is_view or op._schema.is_mutable or "c10d" in op.namespace
        if stays or not tensors or any(type(own) is not torch.Tensor or not own.is_cpu for own in tensors):
            return op(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, lambda own: own.cuda(), (args, kwargs or {}))
        return tree_map_only(torch.Tensor, lambda own: own.cpu(), op(*args, **kwargs))
'''


@functools.cache
def _mode() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    exec(compile(KERNELS_ON_THE_GPU, FILE, "exec"), defined := namespace_for(KERNELS_ON_THE_GPU))
    return defined["KernelsOnTheGpu"]  # type: ignore[no-any-return]


def kernels_on(device: str) -> contextlib.AbstractContextManager[Any]:
    """For this thread."""
    return _mode()() if device == "cuda" else contextlib.nullcontext()
