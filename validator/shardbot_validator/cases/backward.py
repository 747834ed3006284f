"""Varies a backward call by varying its forward call and differentiating again, so that the saved tensors still fit."""

import random
from collections.abc import Callable, Iterator

from shardbot_validator.cases.calls import Call
from shardbot_validator.cases.deriving import backward_calls, forward_of, type_of
from shardbot_validator.cases.variations import Variant, vary_sizes, vary_windows
from shardbot_validator.names import is_backward


def _forward_call(call: Call) -> Call | None:
    """None unless the backward call holds every argument that its forward call needs."""
    forward = forward_of(call.op) if is_backward(str(call.op)) else None
    if forward is None:
        return None
    given = {}
    for parameter in forward._schema.arguments:
        if parameter.name in call.given:
            given[parameter.name] = call.given[parameter.name]
        elif type_of(parameter) == "Tensor" and "Optional" in str(parameter.type):
            given[parameter.name] = None
        elif not parameter.has_default_value():
            return None
    return Call(forward, given)


def vary_forward(call: Call, rng: random.Random, device: str, is_valid: Callable[[Call], object]) -> Iterator[Variant]:
    if (forward := _forward_call(call)) and forward.tensors:
        for variation in (vary_windows, vary_sizes):
            for variant in variation(forward, rng):
                made = backward_calls(call.op, variant.call, device, rng) if is_valid(variant.call) else ()
                yield from (Variant(backward, variant.focus) for backward in made)
