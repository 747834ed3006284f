"""What torch knows about plain ops and keeps private: schemas, kernels, decompositions, OpInfo and dispatch modes."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardbot_validator.internals import private

OpOverload = private("torch._ops:OpOverload")
OpOverloadPacket = private("torch._ops:OpOverloadPacket")
tree_leaves: Callable[[Any], list[Any]] = private("torch.utils._pytree:tree_leaves")
_DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
_OPINFO = "torch.testing._internal.common_methods_invocations"
_ON_ANY_DEVICE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    return _tree_map_only(torch.Tensor, change, value)


_tree_map_only = private("torch.utils._pytree:tree_map_only")


def overload(name: str) -> Any:
    namespace, packet, variant = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant)


@functools.cache
def parameters(op: Any) -> dict[str, Any]:
    return {parameter.name: parameter for parameter in op._schema.arguments}


@functools.cache
def returns(op: Any) -> list[Any]:
    return list(op._schema.returns)


def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def has_kernel(op: Any, key: str) -> bool:
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))
    except RuntimeError:  # An overload that only TorchScript has.
        return False


def is_composite(op: Any) -> bool:
    return has_kernel(op, "CompositeImplicitAutograd")


def runs_on(op: Any, device: str) -> bool:
    if any(has_kernel(op, key) for key in (device.upper(), *_ON_ANY_DEVICE)):
        return True
    # A CPU build has no CUDA kernels to find, so the name must say which ops are CUDA's alone.
    is_for_cuda = any(word in str(op) for word in ("attention", "cudnn", "_fused_", "scaled_"))
    return device == "cpu" and not (has_kernel(op, "CUDA") or is_for_cuda)


def withdraw_kernels(defined: Iterable[Any]) -> None:
    """Those of each `Library` among `defined`. They refer to it, so it would never be collected."""
    for library in defined:
        if isinstance(library, torch.library.Library):
            library._destroy()


def error_on_fake_cuda_tensors(run: Callable[[list[Any]], Any], like: list[Any]) -> str | None:
    """Torch's shape functions know many of CUDA's demands. None too for an op that they cannot follow."""
    fake = private("torch._subclasses.fake_tensor")
    unknown = (fake.DataDependentOutputException, fake.DynamicOutputShapeException, fake.UnsupportedOperatorException)
    with fake.FakeTensorMode(allow_fallback_kernels=False):
        tensors = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in like]
        try:
            run(tensors)
        except Exception as error:  # They reject a call with any kind of error.
            return None if isinstance(error, unknown) else str(error).partition("\n")[0] or repr(error)
    return None


def _dotted(name: str) -> str:
    return name.replace("::", ".") + ("" if "." in name else ".default")


def all_overloads() -> list[str]:
    return sorted(
        _dotted(name) for name in torch._C._dispatch_get_all_op_names() if name.startswith(("aten:", "prims:"))
    )


def composite_overloads() -> list[str]:
    return sorted(map(_dotted, torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")))


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return private("torch._decomp:decomposition_table")  # type: ignore[no-any-return]


def opinfos() -> list[Any]:
    return private(f"{_OPINFO}:op_db")  # type: ignore[no-any-return]


def resize_opinfo_samples(sizes: dict[str, int]) -> None:
    for module in ("torch.testing._internal.opinfo.core", _OPINFO):
        vars(private(module)).update(sizes)


class Intercepting(_DispatchMode):  # type: ignore[misc,valid-type]
    """Within it, `handle(op, args, kwargs)` runs in place of each op on plain tensors."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first op would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        return self._handle(op, args, kwargs or {})


@contextlib.contextmanager
def marking_uninitialised_memory() -> Iterator[None]:
    """The public switch would import Inductor."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
