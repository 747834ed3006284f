"""Names a script's modules and parameters by their paths, in the same way however the model is wrapped."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardbot_validator.internals.running import WRAPPED_AS


def kind_of(module: Any) -> str:
    """`fully_shard` gives a module a class of its own making."""
    return str(next(own for own in type(module).__mro__ if not own.__name__.startswith("FSDP")).__name__)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _wrapped_by(module: Any) -> Any:
    children = list(module.named_children())
    is_a_wrapper = len(children) == 1 and children[0][0] in WRAPPED_AS and not list(module.parameters(recurse=False))
    return children[0][1] if is_a_wrapper else None


def _walk(module: Any, path: str) -> Iterator[tuple[Any, str]]:
    if (inner := _wrapped_by(module)) is not None:
        yield from _walk(inner, path)
        return
    yield module, path
    for name, child in module.named_children():
        yield from _walk(child, _join(path, name))


def _outermost(module: Any) -> Any:
    """A script may call a model's parts and never the model, which does not tell them that it holds them."""
    modules = (found for found in gc.get_objects() if issubclass(type(found), nn.Module) and "_modules" in vars(found))
    holders = (own for found in modules if module in (own := list(found.modules())))
    return max(holders, key=len, default=[module])[0]


class Models:
    def __init__(self) -> None:
        self._models: list[Any] = []
        self._paths: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self._updated: dict[str, Any] = {}
        """The parameters that an optimizer holds."""
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}

    def meet(self, module: Any) -> None:
        """For a module that the script calls itself."""
        if module in self._paths:
            return
        if next(module.parameters(), None) is None:  # Such as a loss.
            model, prefix = module, kind_of(module)
        else:
            model = _outermost(module)
            prefix = f"model{len(self._models) + 1}" if self._models else ""
            self._models.append(model)
        for own, path in _walk(model, prefix):
            self._paths.setdefault(own, path)
        for wrapper in model.modules():
            self._paths.setdefault(wrapper, None)

    def path_of(self, module: Any) -> str | None:
        """None for a wrapper, and for a module that is in no model."""
        return self._paths.get(module)

    def owned(self) -> Iterator[tuple[str, Any, str]]:
        """Each parameter's name, its module, and its name in that module."""
        for model in self._models:
            for module, _ in _walk(model, ""):
                if (own := self._paths.get(module)) is not None:
                    names = (name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False))
                    yield from ((_join(own, name), module, name) for name in names)

    def parameters(self) -> dict[str, Any]:
        """FSDP swaps a module's parameters for gathered ones, and does not always swap them back."""
        current = {name: getattr(module, own) for name, module, own in self.owned()}
        self._names |= {id(parameter): (weakref.ref(parameter), name) for name, parameter in current.items()}
        return current | self._updated

    def name_of(self, tensor: Any) -> str | None:
        known, name = self._names.get(id(tensor), (None, None))
        return name if known and known() is tensor else None

    def updated_by_an_optimizer(self, parameter: Any) -> str:
        """Returns its name. One that is in no module gets a number."""
        if (name := self.name_of(parameter)) is None:
            name = f"parameter {1 + sum(' ' in known for known in self._updated)}"
            self._names[id(parameter)] = weakref.ref(parameter), name
        self._updated[name] = parameter
        return name
