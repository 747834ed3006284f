"""Plans the cases of a library's op as those of any other, within what its samples show it to be meant for."""

import itertools
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from shardbot_validator.cases import planning
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.factors import Factor
from shardbot_validator.cases.ops.placing import op_cases
from shardbot_validator.cases.ops.programs import OpProgram, Variant
from shardbot_validator.cases.ops.selection import Chosen, Selector
from shardbot_validator.internals.ops import overload
from shardbot_validator.library.domain import Domain
from shardbot_validator.library.samples import samples_from_schema
from shardbot_validator.protocol.results import Json, Plan
from shardbot_validator.protocol.scope import Scope

_NOT_VARIED = ("shape", "dtype")
"""An op that checks nothing takes operands of any rank and dtype. Only an example says that it is meant to."""


class _OwnSelector(Selector):
    def __init__(self, op: Any, examples: list[list[Call]], scope: Scope) -> None:
        """Each example is a list of its forms."""
        self._examples = examples
        super().__init__(op, [call for forms in examples for call in forms], scope, "cpu")
        self._domain = Domain.of(forms[0] for forms in examples)

    def program(self, variant: Variant) -> OpProgram | None:
        program = None if variant.producer else super().program(variant)  # That would test DTensor's own rules.
        return program if program and program.call in self._domain else None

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


def plan_op(op: Any, examples: list[list[Call]], count: int, scope: Scope) -> Plan:
    if not examples and (forms := samples_from_schema(op)):
        examples = [forms]
    selector = _OwnSelector(op, examples, scope)
    cases = {}
    for case in op_cases(selector, scope) if selector.bases else ():
        if case.shares != "nan":
            cases[case.id] = case
        if len(cases) == count:
            break
    why = selector.why_empty if examples else "no call fits its schema by guessing, so call it in examples()"
    return Plan(
        cases=planning.store(str(op), cases.values()), is_whole=len(cases) < count, why_empty=None if cases else why
    )


def plan(op: str, examples: list[list[Json]], count: int, scope: Scope) -> Plan:
    return plan_op(overload(op), [list(map(Call.from_json, forms)) for forms in examples], count, scope)
