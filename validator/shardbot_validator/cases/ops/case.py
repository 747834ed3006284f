"""An op's case: how it is stored, the simpler cases that it shrinks to, and the near ones that it mutates to."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from shardbot_validator.cases.ops.arguments import is_dim
from shardbot_validator.cases.ops.attention import needs_its_own_values
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.choices import options_for
from shardbot_validator.cases.ops.factors import factors_of
from shardbot_validator.cases.ops.operands import with_size
from shardbot_validator.cases.ops.programs import OpProgram, Variant, valid_program
from shardbot_validator.cases.programs import Case, short_hash
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.placement import PLAIN, Mesh, Placements, R, as_text, can_mix, parse
from shardbot_validator.protocol.report.findings import Position
from shardbot_validator.protocol.results import Cases

_READ_AT_A_GLANCE = 12


def _counted(tensor: Any) -> Any:
    """Small whole numbers in the same order, with the same signs and ties."""
    if tensor.dtype != torch.float32:
        return tensor
    sizes, position = tensor.abs().unique(return_inverse=True)
    return ((position + int(0 not in sizes)) * tensor.sign()).where(tensor.isfinite(), tensor)


def _finite(tensor: Any) -> Any:
    return tensor.nan_to_num(1, 2, -2) if tensor.is_floating_point() and tensor.element_size() > 1 else tensor


def _without_last_dim(kept: int) -> Callable[[Call], Call]:
    """Only a last dim can go without changing which dims the rule names."""

    def change(call: Call) -> Call:
        ndim = max(tensor.ndim for tensor in call.tensors)

        def respelled(dim: Any) -> Any:
            return (
                list(map(respelled, dim))
                if isinstance(dim, list)
                else dim + (dim < -1)
                if isinstance(dim, int)
                else dim
            )

        dims = {name: respelled(value) for name, value in call.given.items() if is_dim(name)}
        tensors = (t.select(-1, kept).contiguous() if t.ndim == ndim else t for t in call.tensors)
        return call.with_values(**dims).with_tensors(tensors)

    return change


def _resized(old: int, new: int, *, from_the_end: bool) -> Callable[[Call], Call]:
    def rolled(tensor: Any) -> Any:
        dims = [dim for dim, size in enumerate(tensor.shape) if size == old]
        return tensor.roll([new] * len(dims), dims) if from_the_end and dims and tensor.element_size() > 1 else tensor

    return lambda call: with_size(call.with_tensors(map(rolled, call.tensors)), old, new, random.Random(0))


def _narrowed(dim: int, size: int, *, from_the_end: bool) -> Callable[[Call], Call]:
    """One dim alone, in the largest tensor and in those that agree with it there."""

    def change(call: Call) -> Call:
        largest = max(call.tensors, key=torch.numel)
        old = largest.shape[dim]
        return call.with_tensors(
            t.narrow(dim, old - size if from_the_end else 0, size).contiguous()
            if t.ndim >= largest.ndim - 1 and t.shape[dim : dim + 1] == (old,)
            else t
            for t in call.tensors
        )

    return change


def _with_each(change: Callable[[Any], Any]) -> Callable[[Call], Call]:
    return lambda call: call.with_tensors(map(change, call.tensors))


@dataclass(frozen=True, eq=False, kw_only=True)
class OpCase(Case):
    program: OpProgram

    @cached_property
    def _setting(self) -> dict[str, Any]:
        placements = list(map(as_text, self.placements))
        return {"mesh": self.mesh, "placements": placements, "shares": self.shares, "seed": self.seed}

    @cached_property
    def id(self) -> str:
        return short_hash(self.program.key, self._setting)

    def stored(self) -> Cases:
        case = {"id": self.id, "program": self.program.key, **self._setting}
        return Cases(subject=self.subject, cases=[case], programs={self.program.key: self.program.json})

    @property
    def shows_a_rule(self) -> bool:
        variant = self.program.variant
        return not (variant.before or variant.warm_up or variant.write_through)

    @property
    def rarity(self) -> int:
        op = self.program.call.op
        is_internal = op.namespace == "prims" or (op.__name__.startswith("_") and not is_backward(str(op)))
        has_out = any(parameter.is_out for parameter in self.program.call.parameters.values())
        return super().rarity + self.program.variant.rarity + (not self.shows_a_rule) + is_internal + has_out

    @property
    def position(self) -> Position | None:
        call = self.program.call
        tensors = zip(call.tensors, self.placements, strict=False)
        first = next(((t.ndim, p.dim) for t, placements in tensors for p in placements if p.is_shard), None)
        dims = next((call.value(name) for name in ("dim", "dims", "dimension") if name in call.parameters), None)
        if first is None or dims in (None, []) or self.mesh.ndim > 1:
            return None
        ndim, sharded = first
        dims = [dim % max(ndim, 1) for dim in (dims if isinstance(dims, list) else [dims])]
        return "at dim" if sharded in dims else "before dim" if sharded < min(dims) else "after dim"

    def _with(self, variant: Variant, device: str, **changed: Any) -> "OpCase | None":
        program = valid_program(variant, device)
        if program is None or len(program.inputs) != len(self.placements):
            return None
        case = replace(self, program=program, **changed)
        placed = zip(program.inputs.values(), case.placements, strict=True)
        fits = all(p in (PLAIN, *options_for(t)) or (p.kind == "SS" and p.dim < t.ndim) for t, at in placed for p in at)
        return case if fits else None

    def _narrower_calls(self) -> Iterator[Callable[[Call], Call]]:
        """Of a backward op only the batch and the channels, since its saved tensors may index the other dims."""
        call = self.program.call
        if call.elements <= _READ_AT_A_GLANCE:
            return
        shape = max(call.tensors, key=torch.numel).shape
        sharded = {p.dim for placements in self.placements for p in placements if p.is_shard}
        for dim in range(min(2, len(shape) - 2) if is_backward(self.subject) else len(shape)):
            for size in (size for size in ((2,) if dim in sharded else (1, 2)) if size < shape[dim]):
                yield from (_narrowed(dim, size, from_the_end=end) for end in (False, True))

    def _simpler_calls(self) -> Iterator[Callable[[Call], Call]]:
        call = self.program.call
        if not all(torch.equal(_finite(t), t) for t in call.tensors if t.is_floating_point() and t.element_size() > 1):
            yield _with_each(_finite)
        if not is_backward(self.subject):
            if any(tensor.dtype != torch.float32 for tensor in call.tensors[:1]):
                yield _with_each(lambda t: t.float() if t.dtype == call.tensors[0].dtype else t)
            if max(tensor.ndim for tensor in call.tensors) > 1:
                yield from map(_without_last_dim, (0, -1))
            sizes = sorted({size for tensor in call.tensors for size in tensor.shape}, reverse=True)
            is_strided = any(p.kind == "SS" for placements in self.placements for p in placements)
            smaller = [(old, new) for new in ((4,) if is_strided else (2, 3, 4)) for old in sizes if new < old]
            for old, new in smaller:
                yield _resized(old, new, from_the_end=False)
                yield from [_resized(old, new, from_the_end=True)] if new == 2 else ()
            for name, parameter in call.parameters.items():
                if name in call.given and parameter.has_default_value() and name not in dict(call.named_tensors):
                    yield lambda call, name=name: Call(call.op, {k: v for k, v in call.given.items() if k != name})  # type: ignore[misc]
        yield from self._narrower_calls()
        floats = [] if needs_its_own_values(call.op) else [t for t in call.tensors if t.dtype == torch.float32]
        if any(not torch.equal(_finite(_counted(t)), _finite(t)) for t in floats):
            yield _with_each(_counted)

    def simpler(self, device: str) -> Iterator[Callable[[], Case | None]]:
        variant = self.program.variant

        def changed(change: Callable[[Call], Call]) -> Case | None:
            try:
                calls = {"call": change(variant.call), "before": variant.before and change(variant.before)}
            except (IndexError, RuntimeError):  # An empty tensor has no first row.
                return None
            return self._with(replace(variant, **calls), device)  # type: ignore[arg-type]

        if variant.before or variant.warm_up or variant.layout:
            yield lambda: self._with(replace(variant, before=None, warm_up=None, layout=None), device)
        simplest = Mesh((2,) * self.mesh.ndim)
        if self.mesh != simplest and variant.warm_up != "mesh":
            yield lambda: replace(self, mesh=simplest)
        if self.shares == "nan":
            yield lambda: replace(self, shares="hostile")
        for change in self._simpler_calls():
            yield lambda change=change: changed(change)  # type: ignore[misc]

    def _placed_otherwise(self, rng: random.Random) -> tuple[Placements, ...]:
        index, mesh_dim = rng.randrange(len(self.placements)), rng.randrange(self.mesh.ndim)
        own = [R if placement == PLAIN else placement for placement in self.placements[index]]
        own[mesh_dim] = rng.choice(options_for(list(self.program.inputs.values())[index]))
        return (
            (*self.placements[:index], tuple(own), *self.placements[index + 1 :]) if can_mix(own) else self.placements
        )

    def neighbour(self, rng: random.Random) -> Case | None:
        call = self.program.call
        if self.program.variant.producer or rng.random() < 0.3:
            return replace(self, placements=self._placed_otherwise(rng))
        factors = factors_of(call, [], rng)
        try:
            for factor in rng.sample(factors, min(len(factors), rng.choice([1, 2]))):
                call = rng.choice(list(factor.options.values()))(call, rng)
        except Exception:  # The change does not apply to this call.
            return None
        return self._with(Variant(call, rarity=self.program.variant.rarity + 1), "cpu")


def load_op_cases(cases: Cases) -> Iterator[OpCase]:
    programs = {name: OpProgram.from_json(stored) for name, stored in cases.programs.items()}
    for stored in cases.cases:
        shape, kind = stored["mesh"]
        yield OpCase(
            subject=cases.subject,
            program=programs[stored["program"]],
            mesh=Mesh(tuple(map(int, shape)), kind),
            placements=tuple(map(parse, stored["placements"])),
            shares=stored["shares"],
            seed=stored["seed"],
        )
