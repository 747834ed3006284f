"""The `torch.autograd.Function`s of a library, from which an op that has no backward of its own may get one."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

from shardbot_validator.internals.dtensor import fake_process_group, placements_of
from shardbot_validator.internals.ops import map_tensors, tree_leaves
from shardbot_validator.library.backward import error_of_backward, with_grad
from shardbot_validator.protocol.examples import RaisingBackward
from shardbot_validator.protocol.placement import label
from shardbot_validator.protocol.rules import Rule


@dataclass(frozen=True)
class Wrapper:
    """One call of such a function."""

    function: Any
    args: Any
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Any]:
        return list(filter(torch.is_tensor, tree_leaves([self.args, self.kwargs])))

    def copy(self) -> "Wrapper":
        def copied(tensor: Any) -> Any:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)

        return Wrapper(self.function, *map_tensors(copied, (self.args, self.kwargs)))

    def run(self, place: Callable[[Any], Any] = lambda tensor: tensor) -> Any:
        def fresh(tensor: Any) -> Any:
            placed = place(tensor.detach().clone())
            return with_grad(placed) if tensor.requires_grad else placed

        with torch.enable_grad():
            args, kwargs = map_tensors(fresh, (self.args, self.kwargs))
            return self.function.apply(*args, **kwargs)

    def raising_on_replicas(self) -> RaisingBackward | None:
        """Its arguments may be any objects, so no case can hold them. Replicas need no second rank."""
        fake_process_group()
        try:
            mesh = init_device_mesh("cpu", (2,))
            try:
                result = self.run(lambda tensor: DTensor.from_local(tensor, mesh, [Replicate()]))
            except Exception:  # It is meant for local tensors.
                return None
            error = error_of_backward(result)
        finally:
            dist.destroy_process_group()
        inputs = ["R"] * len(self.tensors)
        outputs = ", ".join(label(placements_of(leaf)) for leaf in tree_leaves(result) if isinstance(leaf, DTensor))
        rule = f"{self.function.__name__}: {Rule.between(inputs, outputs or '()')}"
        return RaisingBackward(rule=rule, error=error) if error else None


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@contextlib.contextmanager
def following_wrappers() -> Iterator[list[Wrapper]]:
    """The list holds those whose forward is running, the outermost first."""
    running: list[Wrapper] = []

    def followed(function: Any, forward: Any) -> Any:
        @functools.wraps(forward)
        def follow(*args: Any, **kwargs: Any) -> Any:
            given = tuple(arg for arg in args if not isinstance(arg, torch.autograd.function.FunctionCtx))
            running.append(Wrapper(function, given, kwargs))
            try:
                return forward(*args, **kwargs)
            finally:
                running.pop()

        return follow

    forwards = {function: function.forward for function in _subclasses(torch.autograd.Function)}
    own = {function: forward for function, forward in forwards.items() if not _is_torchs(forward)}
    for function, forward in own.items():
        function.forward = staticmethod(followed(function, forward))
    try:
        yield running
    finally:
        for function, forward in own.items():
            function.forward = staticmethod(forward)


def _is_torchs(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").partition(".")[0] == "torch"
