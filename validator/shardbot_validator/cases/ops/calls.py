"""One call of an aten op on plain CPU tensors, as a value that can be varied, stored and written as Python."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shardbot_validator.cases.blocks import condensed, spread
from shardbot_validator.cases.layouts import laid_out, layout_of
from shardbot_validator.cases.programs import short_hash
from shardbot_validator.internals import ops

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {name: value for name, value in vars(torch).items() if isinstance(value, _TORCH_CONSTANTS)}


def encode(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.is_contiguous() and (few := condensed(value)) is not None:
            return {"blocks": encode(few), "shape": list(value.shape)}
        real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        stored = {"values": real.flatten().tolist(), "shape": list(value.shape), "dtype": encode(value.dtype)}
        return stored if value.is_contiguous() else stored | {"layout": layout_of(value)}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"cannot store a {type(value).__name__} argument")


def decode(value: Any) -> Any:
    match value:
        case list():
            return [decode(item) for item in value]
        case {"torch": name}:
            return _CONSTANTS[name]
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"blocks": few, "shape": shape}:
            return spread(decode(few), shape)
        case {"values": values, "shape": shape, "dtype": stored}:
            dtype = decode(stored)
            if dtype.is_complex:
                values = list(map(complex, values[::2], values[1::2]))
            return laid_out(torch.tensor(values, dtype=dtype).reshape(shape), value.get("layout", "contiguous"))
    return value


def literal(value: Any) -> str:
    """Python source for a value, given `inf` and `nan` in scope."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, complex) and not (math.isfinite(value.real) and math.isfinite(value.imag)):
        return f"complex({value.real}, {value.imag})"
    return repr(value)


def _as_list(argument: Any) -> Iterable[Any]:
    """A schema's arguments nest one level at most."""
    return argument if isinstance(argument, list | tuple) else [argument]


class _Name(str):
    __repr__ = str.__str__


@dataclass(frozen=True, eq=False)
class Call:
    op: Any
    given: dict[str, Any]
    """Arguments by their schema names. Those left out take their defaults."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Call":
        return cls(ops.overload(stored["op"]), {name: decode(value) for name, value in stored["given"].items()})

    @cached_property
    def json(self) -> dict[str, Any]:
        return {"op": str(self.op), "given": {name: encode(value) for name, value in self._ordered}}

    @property
    def parameters(self) -> dict[str, Any]:
        return ops.parameters(self.op)

    @cached_property
    def _ordered(self) -> list[tuple[str, Any]]:
        return [(name, self.given[name]) for name in self.parameters if name in self.given]

    @cached_property
    def named_tensors(self) -> list[tuple[str, Any]]:
        return [(name, leaf) for name, value in self._ordered for leaf in _as_list(value) if torch.is_tensor(leaf)]

    @cached_property
    def tensors(self) -> list[Any]:
        return [tensor for _, tensor in self.named_tensors]

    @cached_property
    def key(self) -> str:
        return short_hash(self.json)

    @cached_property
    def signature(self) -> str:
        """The call without its tensors' values."""
        return self.source(f"{tensor.dtype}{list(tensor.shape)}" for tensor in self.tensors)

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)

    def value(self, name: str) -> Any:
        return self.given[name] if name in self.given else self.parameters[name].default_value

    def differs_in_one_value(self, other: "Call") -> bool:
        """Not in a list's length, nor in whether an argument is its default: any cache key tells those apart."""

        def form(call: Call, name: str) -> object:
            value = call.value(name)
            return len(value) if isinstance(value, list) else None, value == call.parameters[name].default_value

        plain = [name for name in self.parameters if name not in dict(self.named_tensors + other.named_tensors)]
        changed = [name for name in plain if self.value(name) != other.value(name)]
        return len(changed) == 1 and form(self, changed[0]) == form(other, changed[0])

    def with_values(self, /, **changed: Any) -> "Call":
        return Call(self.op, self.given | changed)

    def with_tensors(self, tensors: Iterable[Any]) -> "Call":
        supply = iter(tensors)

        def swapped(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [next(supply) if torch.is_tensor(item) else item for item in value]
            return next(supply) if torch.is_tensor(value) else value

        return Call(self.op, {name: swapped(value) for name, value in self._ordered})

    def arguments(self, tensors: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments, with `tensors` in place of the call's own."""
        given = self.with_tensors(tensors).given
        positional = []
        for name, parameter in self.parameters.items():
            if parameter.kwarg_only or name not in given:
                break
            positional.append(given.pop(name))
        return positional, given

    def run(self, tensors: Iterable[Any]) -> Any:
        positional, keywords = self.arguments(tensors)
        return self.op(*positional, **keywords)

    def source(self, names: Iterable[str]) -> str:
        positional, keywords = self.arguments(map(_Name, names))
        written = [*map(literal, positional), *(f"{name}={literal(value)}" for name, value in keywords.items())]
        prefix = "" if self.op.namespace == "aten" else "torch.ops."
        return f"{prefix}{self.op}({', '.join(written)})"
