"""One call of an aten op on plain CPU tensors, as a value that can be varied, stored and written as Python."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def overload(name: str) -> Any:
    namespace, packet, variant = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [map_tensors(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def short_hash(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=6).hexdigest()


def encode(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        real = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        return {"values": real.flatten().tolist(), "shape": list(value.shape), "dtype": encode(value.dtype)}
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
            return getattr(torch, name)
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"values": values, "shape": shape, "dtype": stored}:
            dtype = decode(stored)
            if dtype.is_complex:
                values = list(map(complex, values[::2], values[1::2]))
            return torch.tensor(values, dtype=dtype).reshape(shape)
    return value


def literal(value: Any) -> str:
    """Python source for a value, given `inf` and `nan` in scope."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, complex) and not (math.isfinite(value.real) and math.isfinite(value.imag)):
        return f"complex({value.real}, {value.imag})"
    return repr(value)


class _Name(str):
    __repr__ = str.__str__


@dataclass(frozen=True, eq=False)
class Call:
    op: Any
    given: dict[str, Any]
    """Arguments by their schema names. Those left out take their defaults."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Call":
        return cls(overload(stored["op"]), {name: decode(value) for name, value in stored["given"].items()})

    def to_json(self) -> dict[str, Any]:
        return {"op": str(self.op), "given": {name: encode(value) for name, value in self._ordered}}

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return {parameter.name: parameter for parameter in self.op._schema.arguments}

    @cached_property
    def _ordered(self) -> list[tuple[str, Any]]:
        return [(name, self.given[name]) for name in self.parameters if name in self.given]

    @cached_property
    def named_tensors(self) -> list[tuple[str, Any]]:
        return [(name, leaf) for name, value in self._ordered for leaf in leaves(value) if torch.is_tensor(leaf)]

    @cached_property
    def tensors(self) -> list[Any]:
        return [tensor for _, tensor in self.named_tensors]

    @cached_property
    def key(self) -> str:
        return short_hash(self.to_json())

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
        return Call(self.op, {name: map_tensors(lambda _: next(supply), value) for name, value in self._ordered})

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
