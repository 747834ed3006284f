"""A rule as a value. A report holds it as text, `S(0), R -> S(0)`, and this is the one place that reads that."""

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

Tensors = tuple[tuple[str, ...], ...]
"""For each tensor, its placement on each mesh dim."""

_PLACEMENT = r"[\w?]+(?:\([\w, -]*\))?|\.\.\.|\(\)"
_TENSOR = re.compile(rf"\[(?:{_PLACEMENT})(?:, (?:{_PLACEMENT}))+\]|{_PLACEMENT}")
_LONGEST_RULE = 2000


def tensor_text(tensor: tuple[str, ...]) -> str:
    return tensor[0] if len(tensor) == 1 else f"[{', '.join(tensor)}]"


def side_text(tensors: Tensors) -> str:
    return ", ".join(map(tensor_text, tensors))


def _tensors(side: str) -> Tensors:
    return tuple(tuple(re.findall(_PLACEMENT, tensor)) for tensor in _TENSOR.findall(side))


@dataclass(frozen=True, order=True)
class Rule:
    title: str
    """Such as `ColwiseParallel: `. It holds the whole of a text that is no rule."""
    inputs: Tensors = ()
    outputs: Tensors = ()

    @staticmethod
    @functools.lru_cache(maxsize=20_000)
    def parse(text: str) -> "Rule":
        left, _, right = text[:_LONGEST_RULE].partition("-> ")
        title, colon, left = left.rpartition(": ")
        rule = Rule(title + colon, _tensors(left), _tensors(right))
        return rule if str(rule) == text else Rule(text)

    @staticmethod
    def between(inputs: Iterable[str], outputs: str) -> "Rule":
        return Rule.parse(f"{', '.join(inputs)} -> {outputs}")

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        return f"{self.title}{side_text(self.inputs)} -> {side_text(self.outputs)}" if self.outputs else self.title

    @functools.cached_property
    def mesh_dims(self) -> int:
        return max(map(len, self.inputs + self.outputs), default=1)

    @functools.cached_property
    def is_replicated(self) -> bool:
        return bool(self.outputs) and all(p in ("R", "plain") for tensor in self.inputs + self.outputs for p in tensor)

    @property
    def has_placed_input(self) -> bool:
        return any(placement not in ("R", "plain") for tensor in self.inputs for placement in tensor)

    @property
    def left_side(self) -> "Rule":
        return replace(self, outputs=())

    @functools.cached_property
    def on_each_mesh_dim(self) -> list["Rule"]:
        def part(tensors: Tensors, dim: int) -> Tensors:
            return tuple((tensor[dim],) if dim < len(tensor) else tensor[:1] for tensor in tensors)

        return [Rule(self.title, part(self.inputs, dim), part(self.outputs, dim)) for dim in range(self.mesh_dims)]

    def is_implied_by(self, rules: Collection["Rule"]) -> bool:
        """Whether it is on several mesh dims, and is one of `rules` on one of them."""
        return self.mesh_dims > 1 and any(part in rules for part in self.on_each_mesh_dim)
