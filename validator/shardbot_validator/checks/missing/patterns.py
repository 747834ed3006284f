"""The general rules of which one concrete rule may be an instance: over any dim, with broadcasting, or as it is."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from shardbot_validator.cases.ops.choices import Choice
from shardbot_validator.checks.missing.conditions import Clause, NamedDims, called, floating, listed
from shardbot_validator.checks.missing.samples import Sample, arguments_of
from shardbot_validator.protocol.placement import Placement, R, partial, shard

_PLACEMENTS: dict[str, Any] = {"_ShardingPlaceholder": shard, "Replicate": lambda: R, "Partial": partial}
_BROADCASTING = (
    "def size_at(meta, d):\n    own = d - ndim + len(meta.shape)\n    return meta.shape[own] if own >= 0 else 1",
    "def follow(meta, d):\n    own = d - ndim + len(meta.shape)\n"
    "    return Replicate() if size_at(meta, d) == 1 else _ShardingPlaceholder(own)",
)

Names = dict[str, Any]


@functools.cache
def _compiled(source: str, mode: str) -> CodeType:
    return compile(source, "<rule>", mode)


def evaluate(source: str, names: Names) -> Any:
    return eval(_compiled(source, "eval"), names)


def is_about_the_dim(source: str) -> bool:
    return bool(re.search(r"\b(d|ndim)\b", source))


@dataclass(frozen=True)
class Pattern:
    operands: tuple[str, ...]
    """It is about the calls that have just these tensors."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    guards: tuple[Clause, ...]
    """What the placements need in order to make sense. The rest of a condition is learned."""
    setup: tuple[str, ...] = ()
    """Empty if it has no `d`."""

    def settings(self, sample: Sample) -> Iterator[Names]:
        """What its expressions see, for each `d`."""
        if sample.operands == self.operands:
            exec(_compiled("\n".join(self.setup), "exec"), names := _PLACEMENTS | sample.values)
            yield from (names | {"d": d} for d in range(names["ndim"])) if self.setup else [names]

    def unmet(self, names: Names) -> Clause | None:
        return next((guard for guard in self.guards if not evaluate(guard.source, names)), None)

    def placements(self, names: Names) -> tuple[Choice, Choice]:
        inputs, outputs = evaluate(f"({', '.join(self.inputs)},), ({', '.join(self.outputs)},)", names)
        return inputs, outputs


def _stated(placement: Placement, dim: str | None) -> str:
    return f"_ShardingPlaceholder({dim})" if placement.is_shard else placement.source


def _agreeing(dims: dict[str, str]) -> list[Clause]:
    if len(dims) < 2:
        return []
    source = " == ".join(f"{operand}.shape[{dim}]" for operand, dim in dims.items())
    return [Clause(source, f"{listed(list(map(called, dims)))} agree in size on the sharded dim")]


def _output_dims(sample: Sample, shift: int) -> Iterator[str]:
    """Where `d` may go in an output: past the dims that the op drops or adds, or a fixed way."""
    if dims := NamedDims.of(sample):
        dropped = f"d - (d > {dims.single} % ndim)" if dims.single else "d - sum(i < d for i in named_dims)"
        yield from (f"d if {flag} else {dropped}" for flag in sample.values if flag.startswith("keepdim"))
    yield f"d {'+' if shift > 0 else '-'} {abs(shift)}" if shift else "d"
    if dims:
        yield dropped
        yield from [f"d + (d >= {dims.single} % (ndim + 1))"] if dims.single else ()


class _Generaliser:
    def __init__(self, sample: Sample, inputs: Choice, outputs: Choice, fixed_ndims: dict[str, int]) -> None:
        self._sample, self._outputs = sample, outputs
        self._placed = dict(zip(sample.operands, inputs, strict=True))
        self._shapes = {name: tensor.shape for name, tensor in zip(sample.operands, sample.tensors, strict=True)}
        self._sharded = [name for name, placement in self._placed.items() if placement.is_shard]
        self._guards = [
            floating(name)._replace(words="the partial inputs are floating-point")
            for name, placement in self._placed.items()
            if placement.is_partial
        ]
        # No call has shown what more dims would mean in an operand that stays whole. They may be batch dims.
        self._guards += [
            Clause(
                f"len({name}.shape) == {fixed_ndims[name]}", f"{called(name)} is {fixed_ndims[name]}-D", is_untried=True
            )
            for name, placement in self._placed.items()
            if self._sharded and placement == R and name in fixed_ndims
        ]

    def _inputs(self, dims: dict[str, str]) -> tuple[str, ...]:
        return tuple(_stated(placement, dims.get(name)) for name, placement in self._placed.items())

    def _for_any_dim(
        self, setup: list[str], inputs: tuple[str, ...], guards: list[Clause], d: int
    ) -> Iterator[Pattern]:
        setup += [dims.setup] if (dims := NamedDims.of(self._sample)) else []
        ways = [list(_output_dims(self._sample, output.dim - d)) for output in self._outputs]
        for chosen in zip(*ways, strict=True):
            outputs = tuple(map(_stated, self._outputs, chosen))
            yield Pattern(self._sample.operands, inputs, outputs, (*self._guards, *guards), tuple(setup))

    def aligned(self) -> Iterator[Pattern]:
        """The sharded operands' dims line up from the front, or from the back."""
        anchor = max(self._sharded, key=lambda name: len(self._shapes[name]))
        d, dims, guards = self._placed[anchor].dim, {}, []
        for name in self._sharded:
            if name == anchor or len(self._shapes[name]) == len(self._shapes[anchor]):
                guards += [Clause(f"len({name}.shape) == ndim")] if name != anchor else []
                dims[name] = "d"
            else:
                dims[name] = "d" if self._placed[name].dim == d else f"d - ndim + len({name}.shape)"
                guards.append(Clause(f"0 <= {dims[name]} < len({name}.shape)"))
        return self._for_any_dim([f"ndim = len({anchor}.shape)"], self._inputs(dims), guards + _agreeing(dims), d)

    def broadcasting(self) -> Iterator[Pattern]:
        """As `aligned` from the back, but an operand that is broadcast along the dim stays whole."""
        back = len(self._shapes[self._sharded[0]]) - self._placed[self._sharded[0]].dim
        members = [
            name
            for name, shape in self._shapes.items()
            if name in self._sharded or (self._placed[name] == R and (len(shape) < back or shape[-back] == 1))
        ]
        if len(members) > 1:
            together = f"for meta in ({', '.join(members)})"
            setup = [f"ndim = max(len(meta.shape) {together})", *_BROADCASTING]
            inputs = tuple(f"follow({name}, d)" if name in members else at.source for name, at in self._placed.items())
            guard = Clause(f"len({{size_at(meta, d) {together}}} - {{1}}) == 1")
            yield from self._for_any_dim(setup, inputs, [guard], max(len(self._shapes[m]) for m in members) - back)

    def as_it_is(self) -> Pattern:
        dims = {name: str(self._placed[name].dim) for name in self._sharded}
        guards = [*self._guards, *(Clause(f"len({name}.shape) > {dim}") for name, dim in dims.items())]
        outputs = tuple(_stated(output, str(output.dim)) for output in self._outputs)
        return Pattern(self._sample.operands, self._inputs(dims), outputs, (*guards, *_agreeing(dims)))


def patterns_of(sample: Sample, inputs: Choice, outputs: Choice, fixed_ndims: dict[str, int] | None) -> list[Pattern]:
    """Those to prefer come first. With `fixed_ndims` None, only the rule as it is."""
    ways = _Generaliser(sample, inputs, outputs, fixed_ndims or {})
    has_shards = any(placement.is_shard for placement in inputs)
    general = itertools.chain(ways.aligned(), ways.broadcasting()) if has_shards and fixed_ndims is not None else ()
    return [
        pattern
        for pattern in dict.fromkeys([*general, ways.as_it_is()])
        if any(not pattern.unmet(at) and pattern.placements(at) == (inputs, outputs) for at in pattern.settings(sample))
    ]


def having_its_operands(sample: Sample, samples: list[Sample]) -> Iterator[Clause]:
    """Tells the calls with `sample`'s tensors from those that leave one out, pass a number, or list more."""
    parameters = sample.program.call.parameters
    for own in arguments_of(sample.program.call.op):
        name, value = own.variable, sample.values[own.variable]
        if own.kind == "tensors":
            yield Clause(f"len({name}) == {len(value)}")
            if "Optional" in str(parameters[own.name].type):
                yield from (Clause(f"{name}[{at}] is {'not ' * (t is not None)}None") for at, t in enumerate(value))
        elif own.kind == "tensor" and "Optional" in str(parameters[own.name].type):
            yield Clause(f"{name} is {'not ' * (value is not None)}None")
        elif own.kind == "tensor" and any(name not in other.operands for other in samples):
            yield Clause(f'{"not " * (name not in sample.operands)}hasattr({name}, "shape")')
