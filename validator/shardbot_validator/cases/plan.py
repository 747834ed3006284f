"""Chooses meshes and input placements for each call.

DTensor turns a replicated input into a shard or a partial for free, so placing one input and replicating the rest
reaches most rules. Those, the aligned choices and a few random ones cost a sum over the inputs, not a product.
"""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardbot_validator.cases.calls import short_hash
from shardbot_validator.cases.placements import partials_for, shard_dim
from shardbot_validator.cases.producers import PRODUCERS
from shardbot_validator.cases.programs import Case, Program
from shardbot_validator.cases.selection import Chosen, shares_a_rule
from shardbot_validator.scope import Scope

Choice = tuple[str, ...]
"""One placement for each tensor, on one mesh dim."""

_MAX_TRACES = 320
_MAX_PRODUCT = {"default": 64, "pytorch": 512}


def options_for(tensor: Any, ranks: int | None = None) -> list[str]:
    """With `ranks`, only the shards that are even over that many."""
    dims = [dim for dim, size in enumerate(tensor.shape) if not ranks or (size > 1 and size % ranks == 0)]
    return ["R", *(f"S({dim})" for dim in dims), *partials_for(tensor)]


def _aligned(tensors: list[Any], options: list[list[str]]) -> Iterator[Choice]:
    def where_possible(wanted: list[str]) -> Choice:
        return tuple(text if text in own else "R" for text, own in zip(wanted, options, strict=True))

    for dim in range(max(tensor.ndim for tensor in tensors)):
        yield where_possible([f"S({dim})"] * len(tensors))
        yield where_possible([f"S({tensor.ndim - 1 - dim})" for tensor in tensors])
    for partial in ("P(sum)", "P(avg)", "P(max)", "P(min)"):
        has_floats = any(tensor.is_floating_point() for tensor in tensors)
        yield where_possible([partial if t.is_floating_point() or not has_floats else "R" for t in tensors])


def _covering(tensors: list[Any], options: list[list[str]], rng: random.Random) -> list[Choice]:
    """The likeliest to meet a rule come first."""
    aligned = list(_aligned(tensors, options))
    singles = [
        tuple(text if at == index else "R" for at in range(len(tensors)))
        for index, own in enumerate(options)
        for text in own[1:]
    ]
    # An in-place or `out=` tensor must follow the others, while a further input may stay replicated.
    but_one = [(*c[:at], "R", *c[at + 1 :]) for c in aligned for at in range(len(tensors)) if 2 < len(tensors) < 5]
    mixed = [tuple(map(rng.choice, options)) for _ in range(4)]
    rest = [*singles, *rng.sample(but_one, min(len(but_one), 6)), *mixed]
    mixed_in = itertools.zip_longest(rng.sample(aligned, len(aligned)), rng.sample(rest, len(rest)))
    return [choice for choice in dict.fromkeys(itertools.chain(*mixed_in)) if choice and set(choice) != {"R"}]


def _exhaustive(tensors: list[Any], options: list[list[str]], scope: Scope, rng: random.Random) -> list[Choice]:
    if math.prod(map(len, options)) <= _MAX_PRODUCT[scope.profile]:
        return list(itertools.product(*options))
    return [("R",) * len(tensors), *_covering(tensors, options, rng)[:48]]


def _has(choice: Choice, sort: str) -> bool:
    return any(text.startswith(sort) for text in choice)


def _two_dimensional(tensors: list[Any], choices: list[Choice], rng: random.Random) -> Iterator[tuple[Choice, Choice]]:
    """Mixed, nested and strided placements in turn."""
    shards = [choice for choice in choices if not _has(choice, "P")] or choices
    partials = [choice for choice in choices if not _has(choice, "S")] or choices
    sums = [choice for choice in partials if "P(sum)" in choice] or partials
    for turn in itertools.count():
        first, second, partial = rng.choice(shards), rng.choice(shards), rng.choice(partials if turn else sums)
        dims = [shard_dim(text) for text in first]
        strided = tuple("R" if dim is None else f"SS({dim},2)" for dim in dims)
        fits = all(dim is None or t.shape[dim] % 4 == 0 for t, dim in zip(tensors, dims, strict=True))
        replicated = ("R",) * len(tensors)
        pairs = [
            (first, second),
            (first, partial),
            (rng.choice(partials), second),
            (first, first),
            (replicated, second),
        ]
        pairs += [(strided, first) if fits else (second, replicated)]
        yield from rng.sample(pairs, len(pairs))


class _Planner:
    def __init__(self, chosen: Chosen, scope: Scope) -> None:
        self._chosen = chosen
        self._scope = scope
        self._program = chosen.program
        self._tensors = chosen.program.call.tensors
        self._rng = random.Random(short_hash(scope.seed, chosen.program.key))
        self._ranks = scope.world_size or 2

    def _case(self, *choices: Choice, mesh: tuple[int, ...] = (), program: Program | None = None) -> Case:
        gentle = any(_has(choice, "P") for choice in choices) and self._rng.random() < 0.25
        placements = tuple(zip(*choices, strict=True))
        return Case(program or self._program, mesh or (self._ranks,), placements, gentle, self._scope.seed)

    def peer_cases(self) -> list[Case]:
        options = [options_for(tensor, self._ranks) for tensor in self._tensors]
        return [self._case(choice) for choice in _exhaustive(self._tensors, options, self._scope, self._rng)]

    def cases(self) -> Iterator[Case]:
        chosen, options = self._chosen, [options_for(tensor) for tensor in self._tensors]
        choices = _covering(self._tensors, options, self._rng)
        shards = [choice for choice in choices if not _has(choice, "P")]
        partials = [choice for choice in choices if _has(choice, "P")]
        light = shares_a_rule(self._program.call.op) or self._scope.decomposed
        if chosen.is_base:
            yield from map(
                self._case,
                [("R",) * len(options), *choices[:20]]
                if light
                else _exhaustive(self._tensors, options, self._scope, self._rng),
            )
        else:
            most = 3 if light else 5
            yield from map(self._case, shards[: 1 if chosen.focus == "partials" else most])
            yield from map(self._case, partials[: 1 if chosen.focus == "shards" else most])
        if not choices:
            return
        if self._scope.world_size is None:
            yield from self._other_meshes(choices, shards or choices, light)
        yield from self._stateful(shards, partials)
        if self._ranks == 2:
            yield from self._chained()

    def _other_meshes(self, choices: list[Choice], shards: list[Choice], light: bool) -> Iterator[Case]:
        rng = self._rng
        if self._chosen.is_base:
            three, four, square = (1, 1, 2) if light else (3, 2, 6)
        else:
            three, four, square = (rng.random() < share / (1 + light) for share in (0.5, 0.1, 0.2))
            square &= sum(tensor.ndim for tensor in self._tensors) <= 6  # Its cost is the square of a 1-D mesh's.
        picks = [*shards, *choices] if self._chosen.is_base or rng.random() < 0.8 else choices
        yield from (self._case(choice, mesh=(3,)) for choice in picks[:three])
        yield from (self._case(rng.choice(picks), mesh=(4,)) for _ in range(four))
        for pair in itertools.islice(_two_dimensional(self._tensors, choices, rng), square):
            yield self._case(*pair, mesh=(2, 2))

    def _stateful(self, shards: list[Choice], partials: list[Choice]) -> Iterator[Case]:
        program, before = self._program, self._chosen.before
        if before and list(map(id, before.tensors)) == list(map(id, program.call.tensors)):
            warm = replace(program, before=before)
            yield from (self._case(choice, program=warm) for choice in [*shards[:2], *partials[:1]])
            # A stale decision shows only if the first call allowed more than the second, so try both orders.
            reverse = replace(program, call=before, before=program.call)
            yield from (self._case(choice, program=reverse) for choice in shards[:2])
        if program.call.op.is_view and self._chosen.focus != "partials":
            written = replace(program, write_through=True)
            yield from (
                self._case(choice, program=written) for choice in [*shards[:3], *partials[: self._chosen.is_base]]
            )

    def _chained(self) -> Iterator[Case]:
        for name, producer in PRODUCERS.items():
            if producer.accepts(self._tensors[0]) and (
                self._chosen.is_base or name in ("any", "all") or self._rng.random() < 0.08
            ):
                program = replace(self._program, producer=name)
                yield self._case(("S(0)", *["R"] * (len(program.inputs) - 1)), program=program)


def cases_for(chosen: Chosen, scope: Scope) -> list[Case]:
    planner = _Planner(chosen, scope)
    return planner.peer_cases() if scope.profile == "pytorch" else list({c.id: c for c in planner.cases()}.values())


class TraceBudget:
    """Bounds what DTensor spends on deriving a rule: it traces the decomposition for every product of placements."""

    def __init__(self) -> None:
        self._traced: set[tuple[str, frozenset[str]]] = set()
        self._left = _MAX_TRACES

    def affordable(self, cases: Iterable[Case]) -> Iterator[Case]:
        for case in cases:
            call = case.program.call
            sorts = frozenset(
                text[: text.index("(")] if text[0] == "S" else text
                for p in case.placements
                for text in p
                if text != "R"
            )
            traces = math.prod(1 + sum(t.ndim if sort[0] == "S" else 1 for sort in sorts) for t in call.tensors)
            if (call.signature, sorts) not in self._traced:
                if traces > min(self._left, _MAX_TRACES // 4) or (len(sorts) > 1 and traces > _MAX_TRACES // 20):
                    continue
                self._traced.add((call.signature, sorts))
                self._left -= traces
            yield case
