"""What a rule's condition may say, and the widest such condition that leaves out every known counterexample.

The vocabulary comes from the op's schema and never from its name. It is small, so that luck finds no way to fit it.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardbot_validator.cases.ops.arguments import is_dim
from shardbot_validator.cases.ops.deriving import type_of
from shardbot_validator.checks.missing.samples import Sample, arguments_of

_MOST_CLAUSES = 3
_WORTH_OF_A_LONGER_CONDITION = 0.9
_MOST_NAMED_VALUES = 5


class Clause(NamedTuple):
    source: str
    words: str = ""
    is_untried: bool = False
    """No call is outside it, so nothing is known of those that would be."""


BEFORE_THE_LAST = (
    Clause("d < ndim - 1", "the sharded dim is not the last"),
    *(Clause(f"d < ndim - {count}", f"the sharded dim is before the last {count}") for count in (2, 3, 4)),
)
EVEN_SHARDS = Clause("is_even", "the shards are even")
"""A single-dim strategy does not see the mesh, so it cannot state this one."""


def called(operand: str) -> str:
    return operand.replace("_meta", "")


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def floating(operand: str) -> Clause:
    return Clause(f"{operand}.dtype.is_floating_point", f"{called(operand)} is floating-point")


class NamedDims(NamedTuple):
    """The dims that an op's arguments name."""

    words: str
    single: str | None
    """The variable, where it is one that always holds one dim."""
    setup: str
    """Defines `named_dims`."""

    @classmethod
    def of(cls, sample: Sample) -> "NamedDims | None":
        parameters, names, parts = sample.program.call.parameters, [], []
        for own in arguments_of(sample.program.call.op):
            kind, is_optional = type_of(parameters[own.name]), "Optional" in str(parameters[own.name].type)
            if is_dim(own.name) and kind in ("int", "List[int]"):
                one = f"range(ndim) if {own.variable} is None else [{own.variable}]" if is_optional else own.variable
                names.append(own.variable)
                parts.append(one if kind == "int" else f"{own.variable} or range(ndim)")
        if not names:
            return None
        items = [part if part in names else f"*({part})" for part in parts]
        dims = f"({parts[0]})" if len(parts) == 1 and parts != names else f"[{', '.join(items)}]"
        single = names[0] if parts == names[:1] else None
        return cls(listed(names, "or"), single, f"named_dims = {{i % max(ndim, 1) for i in {dims}}}")


def about_the_dim(sample: Sample) -> Iterator[Clause]:
    """Clauses on `d`, the sharded dim."""
    if dims := NamedDims.of(sample):
        if dims.single:
            sources = [f"d {relation} {dims.single} % ndim" for relation in ("!=", "==", "<", ">")]
        else:
            sources = ["d not in named_dims", "d in named_dims", "d < min(named_dims)", "d > max(named_dims)"]
        for source, relation in zip(sources, ("is not", "is", "is before", "is after"), strict=True):
            yield Clause(source, f"the sharded dim {relation} {dims.words}")
    yield from BEFORE_THE_LAST
    yield Clause("d == ndim - 1", "the sharded dim is the last")
    yield Clause("d == 0", "the sharded dim is the first")
    yield Clause("d > 0", "the sharded dim is not the first")


def _among(variable: str, value: Any, known: list[Any]) -> Iterator[Clause]:
    """Never "is not": a value that no call has shown stays outside."""
    others = [other for other in known if other != value] if len(known) <= _MOST_NAMED_VALUES else []
    for count in range(max(len(others), 1)):
        for chosen in itertools.combinations(others, count):
            texts = ["None" if own is None else json.dumps(own) for own in sorted([value, *chosen], key=repr)]
            source = f"{variable} in ({', '.join(texts)})" if chosen else f"{variable} == {texts[0]}"
            yield Clause(source.replace("== None", "is None"), f"{variable} is {listed(texts, 'or')}")


def about_the_call(sample: Sample, modes: dict[str, list[Any]]) -> Iterator[Clause]:
    """Clauses on the arguments. Some are false of `sample`, which gives the values worth naming."""
    parameters = sample.program.call.parameters
    for own in arguments_of(sample.program.call.op):
        name, kind, value = own.variable, type_of(parameters[own.name]), sample.values[own.variable]
        if kind == "bool":
            yield Clause(name, f"{name} is set") if value else Clause(f"not {name}", f"{name} is not set")
        elif own.name in modes:
            yield from _among(name, value, modes[own.name])
        elif own.kind == "other" and "Optional" in str(parameters[own.name].type):
            yield Clause(f"{name} is None", f"there is no {name}=")
            yield Clause(f"{name} is not None", f"{name}= is given")
        if kind in ("number", "float") or (kind == "Tensor" and isinstance(value, int | float)):
            yield from (Clause(f"{name} == {number}", f"{called(name)} is {number}") for number in (0, 1))
            yield Clause(f"{name} > 0", f"{called(name)} is positive")
    operands = list(zip(sample.operands, sample.tensors, strict=True))[:4]
    yield from (floating(operand) for operand, _ in operands)
    for (first, _), (second, _) in itertools.combinations(operands, 2):
        both = f"{called(first)} and {called(second)}"
        yield Clause(f"{first}.dtype == {second}.dtype", f"{both} have one dtype")
        yield Clause(f"len({first}.shape) == len({second}.shape)", f"{both} have as many dims")
    for operand, tensor in operands:
        yield Clause(f"len({operand}.shape) > 1", f"{called(operand)} has several dims")
        yield Clause(f"len({operand}.shape) == {tensor.ndim}", f"{called(operand)} is {tensor.ndim}-D")


def widest(clauses: dict[Clause, int], wanted: int, failed: int) -> tuple[Clause, ...] | None:
    """Each number is a set of trials, as bits. Of equally good conditions, that with the earliest clauses."""
    best: tuple[float, tuple[Clause, ...] | None] = 0, None

    def narrow(chosen: tuple[Clause, ...], kept: int, left: int) -> None:
        nonlocal best
        worth = kept.bit_count() * _WORTH_OF_A_LONGER_CONDITION ** len(chosen)
        if worth <= best[0]:
            return
        if not left:
            best = worth, chosen
        elif len(chosen) < _MOST_CLAUSES:
            one_failure = left & -left
            for clause, holds in clauses.items():
                if not holds & one_failure:
                    narrow((*chosen, clause), kept & holds, left & holds)

    narrow((), wanted & ~failed, failed)
    return best[1] and tuple(clause for clause in clauses if clause in best[1])
