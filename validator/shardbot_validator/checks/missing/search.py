"""From a rule that holds on one call to the widest general rule that holds on every call of the plan.

The condition starts empty. Each counterexample narrows it, and the search ends once all that it admits has held.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardbot_validator.cases.ops.case import OpCase, load_op_cases
from shardbot_validator.cases.ops.choices import Choice, has_partial
from shardbot_validator.cases.pieces import Shares
from shardbot_validator.cases.stand_ins import standing_in
from shardbot_validator.checks.missing import conditions
from shardbot_validator.checks.missing.conditions import BEFORE_THE_LAST, EVEN_SHARDS, Clause
from shardbot_validator.checks.missing.patterns import (
    Names,
    Pattern,
    evaluate,
    having_its_operands,
    is_about_the_dim,
    patterns_of,
)
from shardbot_validator.checks.missing.samples import Sample, arguments_of, in_every_mode, modes_of, samples_of
from shardbot_validator.checks.missing.trials import Trial, as_rule
from shardbot_validator.internals.ops import overload
from shardbot_validator.protocol.placement import AVG, MAX, MIN, SUM, R, shard
from shardbot_validator.protocol.results import Cases
from shardbot_validator.protocol.scope import Scope
from shardbot_validator.protocol.strategies import FoundRules, GeneralRule

_FEWEST_WITNESSES, _FEWEST_SHAPES = 4, 2
"""For a rule with a condition. Some condition fits any few calls on which a wrong rule was lucky."""
_TRIED_HARDER = 6
_ATTEMPTS_PER_PATTERN = 4
_CALLS_EXPLORED, _CHOICES_EXPLORED = 16, 256
_FINITE_ONLY = "only for finite values"


class _Instance(NamedTuple):
    """A pattern on one call, dim and number of ranks."""

    trial: Trial
    outputs: Choice
    names: Names


@dataclass(frozen=True)
class _Held:
    pattern: Pattern
    clauses: tuple[Clause, ...]
    witnesses: dict[tuple[Sample, Choice], Choice]
    """The outputs, for each call and inputs."""
    needs_finite_values: bool
    condition: str

    def implies(self, other: "_Held") -> bool:
        """DTensor turns a replicated input into any other placement for free."""
        own: dict[tuple[Sample, Choice], list[Choice]] = {}
        for (sample, inputs), outputs in self.witnesses.items():
            own.setdefault((sample, outputs), []).append(inputs)
        return all(
            any(
                all(b in (a, R) for a, b in zip(wider, inputs, strict=True)) for wider in own.get((sample, outputs), ())
            )
            for (sample, inputs), outputs in other.witnesses.items()
        )


def _bits(flags: Iterator[object]) -> int:
    return sum(1 << position for position, flag in enumerate(flags) if flag)


class _Candidate:
    """One pattern on all the calls, and what is known of it. Sets of its instances are bits."""

    def __init__(self, pattern: Pattern, search: "_Search") -> None:
        self.pattern, self.attempts = pattern, 0
        self._instances: list[_Instance] = []
        self._unmet: set[Clause] = set()
        self._explained = search.explained
        for sample in search.samples:
            for names in pattern.settings(sample):
                if guard := pattern.unmet(names):
                    self._unmet.add(guard)
                    continue
                inputs, outputs = pattern.placements(names)
                for trial in () if sample.is_rounded and has_partial(outputs) else search.trials(sample, inputs):
                    self._instances.append(_Instance(trial, outputs, names | {EVEN_SHARDS.source: trial.is_even}))
        self._finite = _bits(own.trial.sample.is_finite for own in self._instances)
        self._witnesses = _bits(own.trial.is_witness for own in self._instances)
        self._passed = self._failed = 0
        self._truths: dict[Clause, int] = {}

    def _where(self, clause: Clause) -> int:
        if clause not in self._truths:
            try:
                self._truths[clause] = _bits(evaluate(clause.source, own.names) for own in self._instances)
            except (TypeError, ValueError):  # It compares None or a complex number, so a strategy would raise.
                self._truths[clause] = 0
        return self._truths[clause]

    def _members(self, bits: int) -> list[tuple[int, _Instance]]:
        return [(1 << position, own) for position, own in enumerate(self._instances) if bits >> position & 1]

    def _spread(self, bits: int) -> list[tuple[int, _Instance]]:
        members = self._members(bits & self._witnesses)
        return members[:: -(-len(members) // _TRIED_HARDER) or 1]

    def _counterexample(self, admitted: int) -> int:
        for bit, own in self._members(admitted & self._finite & ~self._passed):
            if not own.trial.gives(own.outputs):
                return bit
            self._passed |= bit
        for bit, own in self._spread(admitted):
            if not all(trial.gives(own.outputs) for trial in own.trial.harder(own.outputs)):
                return bit
        return 0

    def _needs_finite_values(self, admitted: int) -> bool:
        planned = ((own.trial, own) for _, own in self._members(admitted & ~self._finite))
        spoiled = ((trial, own) for _, own in self._spread(admitted) for trial in own.trial.not_finite(own.outputs))
        shared = ((trial, own) for _, own in self._members(admitted) for trial in own.trial.with_nan_shares())
        return not all(trial.gives(own.outputs) for trial, own in itertools.chain(spoiled, planned, shared))

    def _in_words(self, clauses: tuple[Clause, ...], needs_finite_values: bool) -> str:
        guards = [guard for guard in self.pattern.guards if guard in self._unmet or guard.is_untried]
        words = dict.fromkeys(clause.words for clause in (*clauses, *guards) if clause.words)
        return "; ".join([f"when {', and '.join(words)}"] * bool(words) + [_FINITE_ONLY] * needs_finite_values)

    def _as_far_as_seen(self, clauses: tuple[Clause, ...], admitted: int) -> tuple[Clause, ...]:
        """Sizes that never agreed on the last dims may agree in a user's call, as when padding adds and crops."""
        always = [own for own in BEFORE_THE_LAST if self.pattern.setup and not admitted & ~self._where(own)]
        if not (always and self._unmet) or any(is_about_the_dim(own.source) for own in clauses):
            return clauses
        return always[-1], *clauses

    def widest(self, start: Trial, vocabulary: list[Clause], to_beat: int) -> _Held | None:
        """With a condition that admits `start`, and more than `to_beat` witnesses."""
        at_start = _bits(own.trial is start for own in self._instances)
        while not self._failed & at_start:
            usable = {own: holds for own in vocabulary if self._failed and (holds := self._where(own)) & at_start}
            if (clauses := conditions.widest(usable, self._witnesses, self._failed)) is None:
                return None
            admitted = (1 << len(self._instances)) - 1
            for clause in clauses:
                admitted &= usable[clause]
            members = self._members(admitted & self._witnesses)
            witnesses = {(own.trial.sample, own.trial.inputs): own.outputs for _, own in members}
            calls = {sample for sample, _ in witnesses.keys() - self._explained}
            shapes = {tuple(tensor.shape for tensor in sample.tensors) for sample in calls}
            is_narrowed = clauses or not witnesses.keys().isdisjoint(self._explained)
            is_anecdote = is_narrowed and (len(calls) < _FEWEST_WITNESSES or len(shapes) < _FEWEST_SHAPES)
            if is_anecdote or len(witnesses) <= to_beat:
                return None
            if not (failed := self._counterexample(admitted)):
                finite, clauses = self._needs_finite_values(admitted), self._as_far_as_seen(clauses, admitted)
                return _Held(self.pattern, clauses, witnesses, finite, self._in_words(clauses, finite))
            self._failed |= failed
        return None


class _Search:
    def __init__(self, plan: Cases, scope: Scope, *, sees_the_mesh: bool) -> None:
        self._cases = dict(zip((case["id"] for case in plan.cases), load_op_cases(plan), strict=True))
        self._by_program = samples_of((case.program for case in self._cases.values()), plan.device)
        self._device, self._sees_the_mesh = plan.device, sees_the_mesh
        # The peer's few samples could not bear a condition out, and its shards are even.
        self._is_peer = not scope.profile.varies_samples
        self._ranks = [scope.world_size] if scope.world_size else [2] if self._is_peer else [2, 3]
        self._trials: dict[tuple[Sample, Choice], list[Trial]] = {}
        self._candidates: dict[Pattern, _Candidate] = {}
        self.held: list[_Held] = []
        self.explained: dict[tuple[Sample, Choice], _Held] = {}

    @cached_property
    def samples(self) -> list[Sample]:
        planned = list(self._by_program.values())
        return planned + list(
            samples_of(in_every_mode(planned) if planned and not self._is_peer else (), "cpu").values()
        )

    @cached_property
    def _fixed_ndims(self) -> dict[str, int]:
        """The operands that have the same number of dims in every call."""
        seen = {(name, t.ndim) for own in self.samples for name, t in zip(own.operands, own.tensors, strict=True)}
        counts = Counter(name for name, _ in seen)
        return {name: ndim for name, ndim in seen if counts[name] == 1}

    def trials(self, sample: Sample, inputs: Choice) -> list[Trial]:
        """DTensor leaves a dim of size 1 whole. Sizes 2 and 4 leave the last of three ranks an empty shard."""
        if (sample, inputs) not in self._trials:
            shares: list[Shares] = ["hostile", "gentle"]
            made = (Trial(sample, inputs, ranks, own) for ranks, own in zip(self._ranks, shares, strict=False))
            self._trials[sample, inputs] = [t for t in made if 1 not in t.sizes and (t.is_even or not self._is_peer)]
        return self._trials[sample, inputs]

    def _vocabulary(self, pattern: Pattern, sample: Sample) -> list[Clause]:
        if self._is_peer:
            return []
        on_dims = conditions.about_the_dim(sample) if pattern.setup else ()
        on_call = conditions.about_the_call(sample, modes_of(self.samples))
        return [*on_dims, *on_call, *[EVEN_SHARDS] * self._sees_the_mesh]

    def explain(self, sample: Sample, inputs: Choice) -> _Held | None:
        """The general rule that spares this call its communication, if one holds."""
        if known := self.explained.get((sample, inputs)):
            return known
        start, best = next(iter(self.trials(sample, inputs)), None), None
        if set(inputs) == {R} or not (start and start.is_witness and start.outputs):
            return None
        for pattern in patterns_of(sample, inputs, start.outputs, None if self._is_peer else self._fixed_ndims):
            candidate = self._candidates[pattern] = self._candidates.get(pattern) or _Candidate(pattern, self)
            if candidate.attempts < _ATTEMPTS_PER_PATTERN:
                held = candidate.widest(start, self._vocabulary(pattern, sample), len(best.witnesses) if best else 0)
                candidate.attempts += not (held or best)
                best = held or best
        if best:
            self.held.append(best)
            self.explained.update(dict.fromkeys(best.witnesses.keys() - self.explained, best))
        return best

    def placed_as_planned(self, ids: list[str] | None) -> Iterator[tuple[Sample, Choice]]:
        cases: Iterator[OpCase] = (
            self._cases[name] for name in (self._cases if ids is None else ids) if name in self._cases
        )
        for case in cases:
            inputs = tuple(placements[0] for placements in case.placements)
            is_plain = case.mesh.ndim == 1 and all(placement.kind in ("R", "S", "P") for placement in inputs)
            if is_plain and case.program in self._by_program:
                yield self._by_program[case.program], inputs

    def placed_every_way(self) -> Iterator[tuple[Sample, Choice]]:
        """A plan reaches a registered rule through replicated inputs, so it need not hold the rule's own placements."""
        names, kinds = modes_of(self.samples), Counter[object]()
        for sample in (sample for sample in self.samples if sample.is_telling):
            kind = sample.operands, *(sample.program.call.value(name) for name in names)
            kinds[kind] += 1
            if kinds[kind] > 2 or (kinds[kind] == 1 and len(kinds) > _CALLS_EXPLORED):
                continue
            options = [[[R, *map(shard, range(tensor.ndim))] for tensor in sample.tensors]]
            contractions = [[*own, SUM] for own in options[0]]
            options += [contractions] if math.prod(map(len, contractions)) <= _CHOICES_EXPLORED else []
            for reduction in (SUM, AVG, MAX, MIN):
                options.append([[reduction, R] if tensor.is_floating_point() else [R] for tensor in sample.tensors])
            for own in options:
                yield from ((sample, inputs) for inputs in itertools.islice(itertools.product(*own), _CHOICES_EXPLORED))

    def stated(self, held: _Held) -> GeneralRule:
        pattern, (sample, _) = held.pattern, next(iter(held.witnesses))
        clauses = (*having_its_operands(sample, self.samples), *pattern.guards, *held.clauses)
        sources = list(dict.fromkeys(clause.source for clause in clauses))
        return GeneralRule(
            guards=[source for source in sources if not is_about_the_dim(source)],
            setup=list(pattern.setup),
            dim_guards=[source for source in sources if is_about_the_dim(source)],
            inputs=list(pattern.inputs),
            outputs=list(pattern.outputs),
            condition=held.condition,
            needs_finite_values=held.needs_finite_values,
            instances=sorted({as_rule(inputs, outputs) for (_, inputs), outputs in held.witnesses.items()}),
        )


def missing_rules(plan: Cases, without_a_rule: list[str], scope: Scope) -> dict[str, str]:
    with standing_in(plan.subject):
        search, found = _Search(plan, scope, sees_the_mesh=True), dict[str, dict[str, None]]()
        for sample, inputs in search.placed_as_planned(without_a_rule):
            if held := search.explain(sample, inputs):
                found.setdefault(as_rule(inputs, held.witnesses[sample, inputs]), {})[held.condition] = None
    return {rule: "" if "" in ways else "; or ".join(ways) for rule, ways in found.items()}


def general_rules(plan: Cases, without_a_rule: list[str] | None, scope: Scope) -> FoundRules:
    with standing_in(plan.subject):
        search = _Search(plan, scope, sees_the_mesh=False)
        explored = search.placed_every_way() if without_a_rule is None and search.samples else ()
        for sample, inputs in itertools.chain(explored, search.placed_as_planned(without_a_rule)):
            search.explain(sample, inputs)
    kept = list(search.held)
    for held in reversed(search.held):
        if any(o is not held and o.needs_finite_values <= held.needs_finite_values and o.implies(held) for o in kept):
            kept = [other for other in kept if other is not held]
    rules = sorted(map(search.stated, kept), key=lambda rule: "S(" not in rule.instances[0])
    return FoundRules(arguments=arguments_of(overload(plan.subject)), rules=rules, calls=len(search.samples))
