"""Plans the cases of a library's op as those of any other, within what its samples show it to be meant for."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from shardbot_validator.cases import planning
from shardbot_validator.cases.blocks import in_blocks
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.factors import Factor
from shardbot_validator.cases.ops.placing import op_cases
from shardbot_validator.cases.ops.programs import OpProgram, Variant, is_too_large
from shardbot_validator.cases.ops.selection import Chosen, Selector
from shardbot_validator.internals.ops import overload
from shardbot_validator.library.domain import Domain
from shardbot_validator.library.samples import samples_from_schema
from shardbot_validator.protocol.examples import Examples
from shardbot_validator.protocol.placement import Mesh
from shardbot_validator.protocol.results import Cases, Plan
from shardbot_validator.protocol.scope import Scope

_NOT_VARIED = ("shape", "dtype")
"""An op that checks nothing takes operands of any rank and dtype. Only an example says that it is meant to."""
_MOST_VARIED_ELEMENTS = 16_000_000
"""In all the variations of a plan, which only those of large tiles reach."""


class _OwnSelector(Selector):
    def __init__(self, op: Any, examples: list[list[Call]], scope: Scope) -> None:
        """Each example is a list of its forms."""
        self._examples, self._elements_left = examples, _MOST_VARIED_ELEMENTS
        super().__init__(op, [call for forms in examples for call in forms], scope, "cpu")
        self._domain = Domain.of(forms[0] for forms in examples)

    def program(self, variant: Variant) -> OpProgram | None:
        program = None if variant.producer else super().program(variant)  # That would test DTensor's own rules.
        return program if program and program.call in self._domain else None

    def _new(self, call: Call, rarity: int = 0) -> OpProgram | None:
        if self._elements_left < 0:
            return None
        program = super()._new(call.with_tensors(map(in_blocks, call.tensors)) if is_too_large(call) else call, rarity)
        self._elements_left -= call.elements if program else 0
        return program

    def _chosen(self, calls: Iterable[Call]) -> list[Chosen]:
        return [Chosen(program) for call in calls if (program := self._new(self._in_dtype(call)))]

    @cached_property
    def bases(self) -> list[Chosen]:
        return self._chosen(forms[0] for forms in self._examples)

    @cached_property
    def samples(self) -> list[Chosen]:
        others = filter(None, itertools.chain(*itertools.zip_longest(*(forms[1:] for forms in self._examples))))
        return [*self.bases, *self._chosen(others)][: self._scope.max_samples]

    @cached_property
    def _factors(self) -> dict[Chosen, list[Factor]]:
        every = super()._factors.items()
        return {base: [f for f in own if f.name.split()[-1] not in _NOT_VARIED] for base, own in every}


def plan(name: str, given: Examples, count: int, scope: Scope) -> Plan:
    if given.too_large and not given.forms:
        return Plan(cases=Cases(subject=name), why_empty=given.too_large)
    op, examples = overload(name), [list(map(Call.from_json, forms)) for forms in given.forms]
    if not examples and (forms := samples_from_schema(op)):
        examples = [forms]
    selector = _OwnSelector(op, examples, scope)
    cases = {}
    for case in op_cases(selector, scope) if selector.bases else ():
        if case.shares != "nan":
            # No rule can see that a mesh was flattened, so what goes wrong only there is not the library's doing.
            own = replace(case, mesh=Mesh(case.mesh.shape)) if case.mesh.kind == "flattened" else case
            cases[own.id] = own
        if len(cases) == count:
            break
    why = selector.why_empty if examples else "no call fits its schema by guessing, so call it in examples()"
    return Plan(
        cases=planning.store(name, cases.values()), is_whole=len(cases) < count, why_empty=None if cases else why
    )
