"""Chooses the valid calls that an op is checked on: its recorded or derived samples, then variations of them."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardbot_validator.cases.backward import vary_forward
from shardbot_validator.cases.calls import Call, short_hash
from shardbot_validator.cases.deriving import derive, with_outs
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.recording import most_varied
from shardbot_validator.cases.reference import have_same_results, program_for, reference
from shardbot_validator.cases.variations import (
    ARGUMENT_VARIATIONS,
    TENSOR_VARIATIONS,
    Focus,
    Variant,
    as_matrices,
    vary_dims,
    vary_ties,
    vary_values,
)
from shardbot_validator.names import family
from shardbot_validator.scope import Scope
from shardbot_validator.server import leave_breadcrumb

_MAX_ELEMENTS = 6000
_MAX_TRIES = 40
_ALSO_REDUCTIONS = ("max", "min")


@dataclass(frozen=True)
class _Budget:
    samples: int
    bases: int
    """How many samples are varied."""
    per_variation: int
    crossed: int
    """Calls that vary two things at once."""


_FULL = _Budget(samples=12, bases=2, per_variation=7, crossed=8)
_MEDIUM = _Budget(samples=4, bases=1, per_variation=5, crossed=1)
_DECOMPOSED = _Budget(samples=4, bases=1, per_variation=2, crossed=0)
_LIGHT = _Budget(samples=2, bases=1, per_variation=2, crossed=0)


@dataclass(frozen=True)
class Chosen:
    program: Program
    focus: Focus = "both"
    before: Call | None = None

    @property
    def is_base(self) -> bool:
        return self.focus == "everything"


@functools.cache
def shares_a_rule(op: Any) -> bool:
    """These overloads share a functional overload's rule, so they get fewer cases."""
    name = str(op)
    if any(parameter.is_out for parameter in op._schema.arguments) or "_fused_" in name:
        return True
    functional = getattr(torch.ops.aten, family(name), None)
    overloads = [getattr(functional, variant) for variant in functional.overloads()] if functional else []
    is_pointwise = (
        any(torch.Tag.pointwise in found.tags for found in [op, *overloads]) and family(name) not in _ALSO_REDUCTIONS
    )
    return is_pointwise and (op._schema.is_mutable or "_foreach_" in name)


def _budget_for(op: Any, scope: Scope) -> _Budget:
    if shares_a_rule(op):
        return _LIGHT
    if scope.decomposed:
        return _DECOMPOSED
    return _MEDIUM if torch.Tag.pointwise in op.tags or op._schema.is_mutable or "_foreach_" in str(op) else _FULL


class Selector:
    def __init__(self, op: Any, scope: Scope, crashing: Iterable[str] = ()) -> None:
        self._op = op
        self._scope = scope
        self._budget = _budget_for(op, scope)
        self._skipped = set(crashing)
        self._seen: set[str] = set()
        self.last_error = ""

    def _rng(self, *purpose: object) -> random.Random:
        return random.Random(short_hash(self._scope.seed, str(self._op), *purpose))

    def _valid(self, variants: Iterable[Variant], count: int | None, tries: int | None = _MAX_TRIES) -> list[Chosen]:
        chosen: list[Chosen] = []
        for variant in itertools.islice(variants, tries):
            if len(chosen) == count:
                break
            call = variant.call
            if call.key in self._seen:
                continue
            if self._scope.profile == "default":
                self._seen.add(call.key)
                if call.elements > _MAX_ELEMENTS:
                    continue
            if (program := self._program(call)) and program.call.tensors:
                chosen.append(Chosen(program, variant.focus, variant.before))
        return chosen

    def _program(self, call: Call) -> Program | None:
        """None if the plain op rejects the call, or has crashed on it."""
        if call.key in self._skipped:
            return None
        leave_breadcrumb(call.key)
        try:
            program = program_for(with_outs(call, self._scope.device), self._scope.device)
            reference(program, self._scope.device)
        except Exception as error:
            self.last_error = str(error).partition("\n")[0]
            return None
        return program

    def _with_best_warm_up(self, entry: Chosen, siblings: list[Variant]) -> Chosen:
        """A stale cache entry shows only after a call that shares its key and has another result."""
        if entry.before is None:
            return entry
        for other in (entry.before, *(sibling.call for sibling in siblings if sibling.before)):
            program = self._program(other) if entry.program.call.differs_in_one_value(other) else None
            if program and not have_same_results(program, entry.program, self._scope.device):
                return replace(entry, before=other)
        return entry

    def _in_dtype(self, call: Call) -> Call:
        if not self._scope.dtype:
            return call
        dtype = getattr(torch, self._scope.dtype)
        return call.with_tensors(t.to(dtype) if t.dtype == torch.float32 else t for t in call.tensors)

    def _samples(self, recorded: list[Call]) -> list[Chosen]:
        count = self._scope.max_samples or self._budget.samples
        own = [self._in_dtype(call) for call in recorded if call.op == self._op]
        if samples := self._valid(map(Variant, most_varied(own, 2 * count)), count):
            return samples
        relatives = most_varied([call for call in recorded if call.op != self._op], 24)
        derived = map(self._in_dtype, derive(self._op, relatives, self._scope.device, self._rng("derive")))
        valid = {c.program.call: c for c in self._valid(map(Variant, derived), 3 * count, tries=120)}
        return [valid[call] for call in most_varied(list(valid), count)]

    def _varied(self, bases: list[Call]) -> Iterator[Chosen]:
        changed: list[Chosen] = []
        for index, base in enumerate(bases):
            for variation in ARGUMENT_VARIATIONS + TENSOR_VARIATIONS:
                count = self._budget.per_variation // (1 + 2 * index)
                # Each argument may change the rule, and each kind of value may break it, whatever the overload.
                if index == 0 and variation in (vary_dims, vary_values):
                    count += 2
                variants = variation(base, self._rng(index, variation.__name__))
                siblings = list(itertools.islice(variants, _MAX_TRIES)) if variation in ARGUMENT_VARIATIONS else []
                valid = self._valid(siblings or variants, count)
                changed += [self._with_best_warm_up(entry, siblings) for entry in valid]
        yield from changed
        for index, base in enumerate(bases):
            variants = vary_forward(base, self._rng(index, "forward"), self._scope.device, self._program)
            yield from self._valid(variants, self._budget.per_variation // (1 + index))
        rng = self._rng("crossed")
        if any(result.name == "indices" for result in self._op._schema.returns) or "arg" in str(self._op):
            by_dim = [entry.program.call for entry in changed if entry.focus == "shards" and entry.before]
            yield from self._valid((variant for call in by_dim for variant in vary_ties(call, rng)), 4)
        crossed = [
            Variant(variant.call, variant.focus)
            for first in rng.sample(changed, min(len(changed), 2 * self._budget.crossed))
            for variation in ARGUMENT_VARIATIONS
            for variant in itertools.islice(variation(first.program.call, rng), 2)
        ]
        yield from self._valid(rng.sample(crossed, len(crossed)), self._budget.crossed)

    def choose(self, recorded: list[Call]) -> list[Chosen]:
        """`recorded` holds the calls of the op's whole family."""
        if self._scope.profile == "pytorch":
            return self._valid((Variant(call) for call in recorded if call.op == self._op), None, tries=None)
        samples = self._samples(recorded)
        bases = sorted(samples, key=_richness, reverse=True)[: self._budget.bases]
        others = [sample for sample in samples if sample not in bases]
        # Enumerating a rule costs more with each dim, so one base is a matrix wherever the op takes one.
        if bases and (matrices := self._valid([Variant(as_matrices(bases[0].program.call))], 1)):
            bases, others = [*matrices, *bases[:-1]], [bases[-1], *others]
        varied = self._varied([base.program.call for base in bases])
        return [*(Chosen(base.program, "everything") for base in bases), *others, *varied]


def _richness(sample: Chosen) -> tuple[object, ...]:
    """A good base has a few small tensors with two or three dims that can all be sharded."""
    call = sample.program.call
    shardable = [min(3, sum(size > 1 for size in tensor.shape)) for tensor in call.tensors[:3]]
    return min(max(shardable), 2), sum(min(count, 2) for count in shardable), call.elements <= 300, max(shardable)
