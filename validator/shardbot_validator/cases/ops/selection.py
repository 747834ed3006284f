"""The valid calls of an op: its samples, each choice on its own, and then every pair of choices.

All are made on demand, so the start of a plan costs only what it uses. The plain op decides what is valid.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from shardbot_validator.cases.covering import Covering, in_turn
from shardbot_validator.cases.layouts import fits
from shardbot_validator.cases.ops.attention import attention_variants, is_attention
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.deriving import derive
from shardbot_validator.cases.ops.factors import Factor, Focus, factors_of
from shardbot_validator.cases.ops.operands import as_matrices
from shardbot_validator.cases.ops.programs import OpProgram, Variant, build_program
from shardbot_validator.cases.ops.recording import most_varied
from shardbot_validator.cases.programs import short_hash
from shardbot_validator.cases.values import identical
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.server.crashes import may_try

_SAMPLES = 12
_BASES = 2
"""How many samples are varied."""
_OPTIONS_PER_FACTOR = 14
_DERIVATIONS_TRIED = 120
_FAILURES_IN_A_ROW = 24

Picks = list[tuple[Factor, str]]


@dataclass(frozen=True, eq=False)
class Chosen:
    program: OpProgram
    choices: tuple[str, ...] = ()
    """How it differs from a sample."""
    focus: Focus = "both"
    sibling_of: "Chosen | None" = None
    """The call that it differs from in one argument."""
    in_another_mode: bool = False


class Selector:
    def __init__(self, op: Any, recorded: list[Call], scope: Scope, device: str) -> None:
        """`recorded` holds the calls of the op's whole family."""
        self.op, self.device = op, device
        self._recorded, self._scope = recorded, scope
        self._built: dict[str, OpProgram | None] = {}
        self._results: dict[OpProgram, list[Any]] = {}
        self._invalid: set[tuple[Chosen, str, str]] = set()
        self._last_error = ""

    def rng(self, *purpose: object) -> random.Random:
        return random.Random(short_hash(self._scope.seed, str(self.op), *purpose))

    @property
    def why_empty(self) -> str:
        return f"the plain op rejects every call tried: {self._last_error}"[:200] if self._last_error else "no samples"

    def program(self, variant: Variant) -> OpProgram | None:
        """None if the plain op rejects the call, or has crashed on it."""
        if not may_try(variant.call.key):
            return None
        try:
            program, self._results[program] = build_program(variant, self.device)
        except Exception as error:  # Kernels reject a call with any kind of error.
            self._last_error = str(error).partition("\n")[0]
            return None
        return program

    def _new(self, call: Call, rarity: int = 0) -> OpProgram | None:
        """None also for a call that was chosen before."""
        if call.key in self._built:
            return None
        self._built[call.key] = self.program(Variant(call, rarity=rarity))
        return self._built[call.key]

    def have_other_results(self, first: OpProgram, second: OpProgram) -> bool:
        left, right = self._results[first], self._results[second]
        same = (
            getattr(a, "dtype", 0) == getattr(b, "dtype", 0) and identical(a, b)
            for a, b in zip(left, right, strict=False)
        )
        return len(left) != len(right) or not all(same)

    def gives_positions(self, program: OpProgram) -> bool:
        has_indices = any(getattr(result, "dtype", None) == torch.int64 for result in self._results[program])
        return has_indices and program.call.tensors[0].is_floating_point()

    def _in_dtype(self, call: Call) -> Call:
        dtype = getattr(torch, self._scope.dtype or "float32")
        return call.with_tensors(t.to(dtype) if t.dtype == torch.float32 else t for t in call.tensors)

    def as_recorded(self) -> Iterator[OpProgram]:
        return filter(None, (self.program(Variant(call)) for call in self._recorded if call.op == self.op))

    @cached_property
    def samples(self) -> list[Chosen]:
        """The best to vary come first."""
        if is_attention(self.op):
            variants = itertools.islice(attention_variants(self.op, self.rng("attention")), self._scope.max_samples)
            typed = (replace(variant, call=self._in_dtype(variant.call)) for variant in variants)
            return list(map(Chosen, filter(None, map(self.program, typed))))
        count = 1 if self._scope.at_a_glance else self._scope.max_samples or _SAMPLES
        own = most_varied([call for call in self._recorded if call.op == self.op], 2 * count)
        programs = list(itertools.islice(filter(None, (self._new(self._in_dtype(call)) for call in own)), count))
        if not programs:
            relatives = most_varied([call for call in self._recorded if call.op != self.op], 24)
            derived = itertools.islice(derive(self.op, relatives, self.device, self.rng("derive")), _DERIVATIONS_TRIED)
            is_prim = self.op.namespace == "prims"  # Its caller promotes integers for it.
            candidates = (
                c for c in derived if not is_prim or relatives or any(t.is_floating_point() for t in c.tensors)
            )
            valid = filter(None, (self._new(self._in_dtype(call), rarity=1) for call in candidates))
            by_call = {program.call: program for program in itertools.islice(valid, 2 * count)}
            programs = [by_call[call] for call in most_varied(list(by_call), count)]
        programs.sort(key=_richness, reverse=True)
        # Enumerating a rule costs more with each dim, so one base is a matrix wherever the op takes one.
        if (
            programs
            and self.can_vary
            and not is_backward(str(self.op))
            and all(t.numel() for t in programs[0].call.tensors)
        ):
            programs[:0] = filter(None, [self._new(as_matrices(programs[0].call), programs[0].variant.rarity)])
        return list(map(Chosen, programs))

    @property
    def can_vary(self) -> bool:
        """On a GPU, one invalid index would end the process's use of the device."""
        return self.device == "cpu"

    @cached_property
    def bases(self) -> list[Chosen]:
        return self.samples[:_BASES]

    @cached_property
    def _factors(self) -> dict[Chosen, list[Factor]]:
        bases = enumerate(self.bases if self.can_vary else ())
        return {base: factors_of(base.program.call, self._recorded, self.rng("factors", at)) for at, base in bases}

    def _takes_a_slice(self, program: OpProgram) -> bool:
        return not fits("sliced", program.call.tensors[0]) or bool(
            self.program(replace(program.variant, layout=(0, "sliced")))
        )

    def _is_accepted_by_chance(self, program: OpProgram, base: OpProgram) -> bool:
        """A kernel may check its operands only on its path for strided inputs."""
        return not (self.op.is_view or self._takes_a_slice(program)) and self._takes_a_slice(base)

    def _has_more_dims_than_a_user_can_give(self, call: Call) -> bool:
        """A private op whose samples all agree on that leaves the check to its public function."""
        seen = [own.tensors[0].ndim for own in self._recorded if own.op == self.op]
        is_fixed = self.op.__name__.startswith("_") and len(seen) > 1 and len(set(seen)) == 1
        return is_fixed and call.tensors[0].ndim > seen[0]

    def _varied(self, base: Chosen, picks: Picks) -> Chosen | None:
        call, choices = base.program.call, tuple(f"{factor.name}: {option}" for factor, option in picks)
        if not may_try(short_hash(call.key, choices)):
            return None
        try:
            for factor, option in picks:
                call = factor.options[option](call, self.rng(choices))
        except Exception:  # The change does not apply to this call.
            return None
        if self._has_more_dims_than_a_user_can_give(call):
            return None
        program = self._new(call, base.program.variant.rarity + sum(factor.rarity for factor, _ in picks))
        may_misfit = any(factor.may_misfit for factor, _ in picks)
        if program and may_misfit and self._is_accepted_by_chance(program, base.program):
            return None
        focuses = {factor.focus for factor, _ in picks}
        is_sibling = len(picks) == 1 and picks[0][0].is_argument
        focus = focuses.pop() if len(focuses) == 1 else "both"
        in_another_mode = any(factor.is_mode for factor, _ in picks)
        return Chosen(program, choices, focus, base if is_sibling else None, in_another_mode) if program else None

    def _each_option(self, base: Chosen, factor: Factor) -> Iterator[Chosen]:
        for option in factor.options:
            if chosen := self._varied(base, [(factor, option)]):
                yield chosen
            else:
                self._invalid.add((base, factor.name, option))

    def singles(self) -> Iterator[Chosen]:
        """Calls that differ from a base in one choice. The first base gets most of the turns."""
        by_base = [
            in_turn(
                itertools.islice(self._each_option(base, factor), _OPTIONS_PER_FACTOR // (1 + at)) for factor in factors
            )
            for at, (base, factors) in enumerate(self._factors.items())
        ]
        return in_turn([*by_base[:1], *by_base[:1], *by_base])

    def _draw(self, base: Chosen, rng: random.Random) -> Picks:
        factors = self._factors[base]
        drawn = sorted(rng.sample(range(len(factors)), min(len(factors), rng.choice([2, 2, 3, 4]))))
        usable = [[o for o in factors[at].options if (base, factors[at].name, o) not in self._invalid] for at in drawn]
        return [(factors[at], rng.choice(options)) for at, options in zip(drawn, usable, strict=True) if options]

    def _ordinary_pairs(self) -> Iterator[Chosen]:
        """A factor's first option is its most ordinary."""
        firsts = {base: [(own, next(iter(own.options))) for own in factors] for base, factors in self._factors.items()}
        pairs = [(base, list(two)) for base, picks in firsts.items() for two in itertools.combinations(picks, 2)]
        self.rng("ordinary pairs").shuffle(pairs)
        return filter(None, itertools.starmap(self._varied, pairs))

    def pairs(self) -> Iterator[Chosen]:
        """Calls that differ in several choices."""
        return in_turn([self._drawn_pairs(), self._ordinary_pairs()])

    def _drawn_pairs(self) -> Iterator[Chosen]:
        """Each adds the most pairs that none so far has."""

        def names(picks: Picks) -> list[tuple[str, str]]:
            return [(factor.name, option) for factor, option in picks]

        covering, rng, failures = Covering(), self.rng("pairs"), 0
        for base in itertools.cycle(self._factors):
            picks = max((self._draw(base, rng) for _ in range(6)), key=lambda picks: covering.gain(names(picks)))
            chosen = self._varied(base, picks) if covering.gain(names(picks)) else None
            failures = 0 if chosen else failures + 1
            if chosen:
                covering.add(names(picks))
                yield replace(chosen, sibling_of=None)
            elif failures == _FAILURES_IN_A_ROW:
                return


def _richness(program: OpProgram) -> tuple[object, ...]:
    """A good base has a few small tensors with two or three dims that can all be sharded."""
    call = program.call
    shardable = [min(3, sum(size > 1 for size in tensor.shape)) for tensor in call.tensors[:3]]
    return min(max(shardable), 2), sum(min(count, 2) for count in shardable), call.elements <= 300, max(shardable)
