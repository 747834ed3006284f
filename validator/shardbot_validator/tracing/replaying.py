"""Looks for a small case that is wrong as a call of the real run was, and hands it to the engine to shrink."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardbot_validator.cases.covering import in_turn
from shardbot_validator.cases.ops import operands
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.ops.producers import PRODUCERS
from shardbot_validator.cases.ops.programs import Variant, valid_program
from shardbot_validator.cases.pieces import partials_for
from shardbot_validator.cases.values import magnitude, power_of_two
from shardbot_validator.checks.judging import Judgement, judge
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.checks.shrinking import shrink
from shardbot_validator.checks.witnesses import witness
from shardbot_validator.library.samples import samples_from
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.placement import PLAIN, Mesh, Placements, R, shard
from shardbot_validator.protocol.results import Witness
from shardbot_validator.tracing.joining import Joined
from shardbot_validator.tracing.rounding import Deviation

_MOST_CASES = 120
_MOST_RANKS = 8
_SHRINKING_TRIES = 40


@dataclass(frozen=True)
class _Setting:
    """A mesh that stands for some of the dims of the run's."""

    mesh: Mesh
    dims: tuple[int, ...]

    def of(self, placements: Placements) -> Placements:
        return tuple(placements[dim] if dim < len(placements) else R for dim in self.dims)


def _settings(joined: Joined) -> list[_Setting]:
    """One dim at a time first: most faults need only one."""
    shape = max((spread.pieces[0].mesh for spread in joined.inputs), key=len)
    groups = [*((dim,) for dim in range(len(shape))), tuple(range(len(shape)))]
    small = [_Setting(Mesh((2,) * len(dims)), dims) for dims in groups]
    real = [_Setting(Mesh(tuple(shape[dim] for dim in dims)), dims) for dims in groups]
    return [setting for setting in dict.fromkeys(small + real) if setting.mesh.size <= _MOST_RANKS]


def _alone(joined: Joined, output: int) -> Joined:
    """Of a foreach or fused call, only the tensors that go into one output."""
    given = joined.call.given
    lengths = {len(value) for value in given.values() if isinstance(value, list) and value}
    if len(lengths) != 1 or not joined.note.op.startswith(("aten._foreach_", "aten._fused_")):
        return joined
    count = lengths.pop()
    own = {name: value[output % count :][:1] if isinstance(value, list) else value for name, value in given.items()}
    call = Call(joined.call.op, own)
    spreads = dict(zip(map(id, joined.call.tensors), joined.inputs, strict=True))
    inputs = [spreads[id(tensor)] for tensor in call.tensors]
    return replace(joined, call=call, inputs=inputs, outputs=joined.outputs[output % count :: count])


def _near_one(tensor: Any) -> Any:
    """The engine's tolerance would pass any error in a gradient of a millionth."""
    size = magnitude(tensor) if tensor.is_floating_point() else 0
    return tensor / power_of_two(size) if 0 < size < 0.5 else tensor


def _calls(call: Call) -> Iterator[Call]:
    smallest, *others = (form.with_tensors(map(_near_one, form.tensors)) for form in samples_from(call))
    rng, tiny = random.Random(0), smallest
    for size in {size for tensor in smallest.tensors for size in tensor.shape if size > 2}:
        tiny = operands.with_size(tiny, size, 2, rng)
    yield from [tiny] if is_backward(str(call.op)) else []  # The shrinker leaves a backward op's sizes alone.
    yield from (smallest, call.with_tensors(map(_near_one, call.tensors)), call)
    changes = [*operands.sizes(smallest).values(), *(operands.values(smallest)[name] for name in ("negative", "zeros"))]
    for form, change in itertools.zip_longest(others, changes):
        yield from filter(None, [form])
        with contextlib.suppress(RuntimeError, IndexError):  # The change does not apply to this call.
            yield from [change(smallest, rng)] if change else []


def _cases(joined: Joined, earlier: list[dict[str, Any]]) -> Iterator[tuple[OpCase, _Setting]]:
    def on(setting: _Setting, calls: Iterator[Call]) -> Iterator[tuple[OpCase, _Setting]]:
        placed = tuple(
            setting.of(s.placements) if s.placements else (PLAIN,) * len(setting.dims) for s in joined.inputs
        )
        # No user writes such a placement: the op that leaves it must run first.
        producer = next((p.reduction for p in placed[0] if p.reduction in PRODUCERS), None)
        for call in calls if producer is None or setting.mesh.size == 2 else ():
            befores = [Call(call.op, given).with_tensors(call.tensors) for given in earlier]
            for before in [None, *befores]:
                if (program := valid_program(Variant(call, before=before, producer=producer), "cpu")) is None:
                    break
                extra = [(R,)] * (len(program.inputs) - len(placed))
                placements = ((shard(0),), *placed[1:], *extra) if producer else placed
                pairs = zip(program.inputs.values(), placements, strict=True)
                if all(p in partials_for(tensor) for tensor, own in pairs for p in own if p.is_partial):
                    yield (
                        OpCase(subject=joined.note.op, program=program, mesh=setting.mesh, placements=placements),
                        setting,
                    )

    settings = _settings(joined)
    return in_turn(map(on, settings, itertools.tee(_calls(joined.call), len(settings))))


def _is_by_the_same_rule(judgement: Judgement, setting: _Setting, joined: Joined) -> bool:
    if not judgement.held or judgement.output >= len(joined.outputs):
        return not judgement.held
    real = joined.outputs[judgement.output].placements
    return judgement.held[0].placements == (setting.of(real) if real else ())


def small_witnesses(joined: Joined, deviation: Deviation, earlier: list[dict[str, Any]]) -> list[Witness]:
    """The smallest form and then the first, or none. `earlier` has other arguments that may have warmed the cache.

    It patches the process for good.
    """
    if (alone := _alone(joined, deviation.output)) is not joined:
        joined, earlier = alone, []
    ranks, best, best_score = Threads("cpu"), None, -math.inf
    for case, setting in itertools.islice(_cases(joined, earlier), _MOST_CASES):
        judgement = judge(case, ranks)
        if judgement.status != "incorrect" or judgement.excuse or (judgement.needs and not deviation.is_certain):
            continue
        is_alike = _is_by_the_same_rule(judgement, setting, joined)
        if (is_alike or deviation.is_certain) and (score := is_alike + (not judgement.needs)) > best_score:
            best, best_score = (case, judgement), score
        if best_score == 2:
            break
    return [witness(*form, "cpu", ranks) for form in (shrink(*best, ranks, _SHRINKING_TRIES), best)] if best else []
