"""Faults that the several ranks show among themselves, even where they cannot be compared with one."""

import contextlib
import itertools
from collections.abc import Iterator

from shardbot_validator.protocol.traced import TracedFault
from shardbot_validator.tracing.parity.comparing import holding_of
from shardbot_validator.tracing.parity.fitting import distance, size
from shardbot_validator.tracing.parity.notes import Draw, Kept, Step, Store, stored_of
from shardbot_validator.tracing.parity.pairing import Paired
from shardbot_validator.tracing.pieces import NotCompared, Piece

_GROSS = 0.02
"""Of a tensor's norm, or an update's."""


def _within_calls(step: Step) -> list[Draw]:
    return [draw for draw in step.draws if draw.within]


def _data(step: Step) -> list[object]:
    return [stored_of(call.inputs[name]) for call in step.calls for name in call.data]


def _different_draws(paired: Paired, number: int) -> Iterator[TracedFault]:
    """Ranks that get the same data, and draw for a whole tensor, are drawing for replicas."""
    for first, second in itertools.combinations(paired.ranks, 2):
        draws = (
            zip(*map(_within_calls, (paired.one, first, second)), strict=False) if _data(first) == _data(second) else ()
        )
        for one, left, right in draws:
            if (
                one.values.shape == left.values.shape == right.values.shape
                and left.values != right.values
                and one.within
            ):
                detail = (
                    "different between ranks: they get the same data, and each draws other random numbers "
                    "for the whole tensor. Ranks that hold replicas need the same seed"
                )
                yield TracedFault(op=one.within.name, rule=f"output in step {number}", detail=detail, source=one.source)


def _false_replicas(paired: Paired, number: int) -> Iterator[TracedFault]:
    for call in paired.one.calls:
        for calls in zip(*paired.calls_like(call), strict=False):
            for kept in zip(*(own.declared for own in calls), strict=False):
                with contextlib.suppress(NotCompared):
                    held = holding_of(paired.store, {rank: [own] for rank, own in enumerate(kept)})
                    if held.replica_gap > (_GROSS * size(held.tensors[0]) if held.epsilon else 0):
                        detail = "different between ranks, though it is declared Replicate"
                        yield TracedFault(
                            op=call.name, rule=f"input in step {number}", detail=detail, source=call.source
                        )


def _have_drifted(store: Store, before: list[Kept], after: list[Kept]) -> bool:
    """Ranks that began the step with the same values."""
    for first, second in itertools.combinations(range(len(before)), 2):
        old, left, right = before[first], after[first], after[second]
        if not (isinstance(old, Piece) and isinstance(left, Piece) and isinstance(right, Piece)):
            continue
        if stored_of(old) == stored_of(before[second]) and stored_of(left) != stored_of(right):
            start, one, other = (store.load(piece).held.local.double() for piece in (old, left, right))
            if distance(one, other) > _GROSS * distance(start, one):
                return True
    return False


def _drifting_weights(paired: Paired, number: int, weights: list[dict[str, Kept]]) -> Iterator[TracedFault]:
    for name, kept in paired.one.updated.items():
        after = [step.updated.get(name) for step in paired.ranks]
        are_wholes = all((own := stored_of(k)) and (one := stored_of(kept)) and own.shape == one.shape for k in after)
        if are_wholes and _have_drifted(paired.store, [own.get(name) for own in weights], after):
            detail = "different between ranks, which began the step with the same values: is its gradient reduced?"
            yield TracedFault(
                op=name, rule=f"updated value in step {number}", detail=detail, source=paired.one.updated_at
            )


def faults_among_ranks(steps: list[Paired]) -> Iterator[TracedFault]:
    weights: list[dict[str, Kept]] = [{} for _ in steps[0].ranks]
    for number, paired in enumerate(steps, 1):
        weights = [own | step.initial for own, step in zip(weights, paired.ranks, strict=True)]
        yield from _different_draws(paired, number)
        yield from _false_replicas(paired, number)
        yield from _drifting_weights(paired, number, weights)
        weights = [own | step.updated for own, step in zip(weights, paired.ranks, strict=True)]
