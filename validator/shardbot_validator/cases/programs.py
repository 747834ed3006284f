"""A case, and the few lines of Python that it runs. The simulation and the repro run the same lines."""

import functools
import math
import random
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shardbot_validator.cases.calls import Call, short_hash
from shardbot_validator.cases.placements import Placements, split
from shardbot_validator.cases.producers import PRODUCERS


def _name(index: int) -> str:
    return string.ascii_lowercase[index] if index < 26 else f"t{index}"


@functools.cache
def _function(parameters: str, lines: tuple[str, ...]) -> Callable[..., Any]:
    scope = {"torch": torch, "aten": torch.ops.aten, "inf": math.inf, "nan": math.nan}
    exec("\n    ".join([f"def function({parameters}):", *lines]), scope)
    return scope["function"]  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Program:
    call: Call
    mutated: tuple[int, ...] = ()
    """The tensors that the call writes to. They count as outputs."""
    before: Call | None = None
    """Called first, on the same tensors, to warm the sharding cache."""
    write_through: bool = False
    """Zero the view that the call returns, and look at its base."""
    producer: str | None = None
    """The op that makes the first tensor."""

    @cached_property
    def key(self) -> str:
        return short_hash(self.call.key, self.before and self.before.key, self.write_through, self.producer)

    @cached_property
    def operands(self) -> list[str]:
        return [_name(index) for index in range(len(self.call.tensors))]

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """The plain tensors, by name. A producer's second input comes last."""
        tensors = list(self.call.tensors)
        if self.producer:
            first, *extra = PRODUCERS[self.producer].inputs(tensors[0])
            tensors = [first, *tensors[1:], *extra]
        return {_name(index): tensor for index, tensor in enumerate(tensors)}

    @cached_property
    def preparation(self) -> list[str]:
        if not self.producer:
            return []
        extra = list(self.inputs)[len(self.operands) :]
        return [f"a = {PRODUCERS[self.producer].source.format('a', *extra)}"]

    @cached_property
    def body(self) -> list[str]:
        lines = [self.before.source(self.operands)] if self.before else []
        source = self.call.source(self.operands)
        returns = self.call.op._schema.returns
        mutated = [self.operands[index] for index in self.mutated]
        if self.write_through:
            return [*lines, f"{source}{'[-1]' if 'List' in str(returns[0].type) else ''}.zero_()", "return a"]
        if mutated and all(result.alias_info for result in returns):
            return [*lines, source, f"return {', '.join(mutated)}"]
        return [*lines, f"return {', '.join([source, *mutated])}"]

    def prepare(self, inputs: list[Any]) -> list[Any]:
        if not self.producer:
            return inputs
        lines = (*self.preparation, f"return [{', '.join(self.operands)}]")
        return _function(", ".join(self.inputs), lines)(*inputs)  # type: ignore[no-any-return]

    def run(self, operands: list[Any]) -> Any:
        return _function(", ".join(self.operands), tuple(self.body))(*operands)


@dataclass(frozen=True, eq=False)
class Case:
    program: Program
    mesh: tuple[int, ...]
    placements: tuple[Placements, ...]
    """One for each of the program's inputs."""
    gentle: bool = False
    seed: int = 0

    @cached_property
    def id(self) -> str:
        return short_hash(self.program.key, self.mesh, self.placements, self.gentle, self.seed)

    @cached_property
    def pieces(self) -> list[list[Any]]:
        """For each input, what each rank holds."""
        rng = random.Random(f"{self.seed} {self.placements}")
        inputs = zip(self.program.inputs.values(), self.placements, strict=True)
        return [split(tensor, placements, self.mesh, self.gentle, rng) for tensor, placements in inputs]

    @property
    def size(self) -> int:
        """Orders cases, simplest first. A placed tensor of one element or none makes a poor example."""
        program = self.program
        extras = bool(program.before) + bool(program.producer) + (len(self.mesh) - 1) + (math.prod(self.mesh) - 2)
        placed = zip(program.call.tensors, self.placements, strict=False)
        poor = sum(tensor.numel() < 2 and set(placements) != {"R"} for tensor, placements in placed)
        return 10_000 * extras + 1000 * poor + sum(tensor.numel() + tensor.ndim for tensor in program.call.tensors)

    def to_json(self) -> dict[str, Any]:
        program = self.program
        calls = {"call": program.call.to_json(), "before": program.before and program.before.to_json()}
        return {
            "program": calls | {name: getattr(program, name) for name in ("mutated", "write_through", "producer")},
            **{name: getattr(self, name) for name in ("mesh", "placements", "gentle", "seed")},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Case":
        written = stored["program"]
        program = Program(
            Call.from_json(written["call"]),
            tuple(written["mutated"]),
            written["before"] and Call.from_json(written["before"]),
            written["write_through"],
            written["producer"],
        )
        placements = tuple(map(tuple, stored["placements"]))
        return cls(program, tuple(stored["mesh"]), placements, stored["gentle"], stored["seed"])
