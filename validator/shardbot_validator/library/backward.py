"""Runs the backward of a library's op: on plain tensors, and then on DTensors, to see whether it raises there.

What its custom ops compute is checked as theirs, by their own cases.
"""

import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.choices import every_choice, options_for
from shardbot_validator.cases.programs import Case, Program
from shardbot_validator.checks.ranks import Ran, Threads
from shardbot_validator.internals import library
from shardbot_validator.internals.ops import tree_leaves
from shardbot_validator.internals.threads import Stopped
from shardbot_validator.library.importing import where_it_raised
from shardbot_validator.protocol.examples import Differentiated, RaisingBackward
from shardbot_validator.protocol.placement import Mesh, R, label
from shardbot_validator.protocol.rules import Rule

_MESH = Mesh((2,))
_WHOLE_PRODUCT_UP_TO = 64


@functools.cache
def _has_an_engine() -> bool:
    """A fork has none if its parent has used autograd, and has seen a device or pretended one."""
    try:
        with torch.enable_grad():
            torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        return False
    return True


def differentiate(result: Any, incoming: Callable[[Any], Any]) -> None:
    """Runs the backward of each output that has one, on `incoming(output)`."""
    outputs = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.grad_fn]
    if outputs and _has_an_engine():
        torch.autograd.backward(outputs, list(map(incoming, outputs)), retain_graph=True)
        return
    with torch.no_grad():
        for node in dict.fromkeys(output.grad_fn for output in outputs):
            library.call_node(node, {own.output_nr: incoming(own) for own in outputs if own.grad_fn is node})


def with_grad(tensor: Any) -> Any:
    """No leaf, so that an op may write to it."""
    return tensor.detach().clone().requires_grad_().clone()


def run_with_grad(call: Call, requiring_grad: list[int]) -> Any:
    with torch.enable_grad():
        return call.run(with_grad(t) if at in requiring_grad else t.clone() for at, t in enumerate(call.tensors))


def has_no_formula(error: BaseException) -> bool:
    text = str(error)
    return (
        "no autograd formula" in text
        or "must implement either the backward" in text
        or ("derivative for" in text and "not implemented" in text)
    )


def error_of_backward(result: Any) -> str:
    """Empty if it runs, or if this rank only waited for one that raised."""
    try:
        differentiate(result, torch.ones_like)
    except Stopped:
        return ""
    except Exception as error:
        return where_it_raised(error)
    return ""


def _errors(ran: Ran) -> Iterator[str]:
    yield from [ran.failure.text] if ran.failure else (held[0].local for held in ran.held if held[0].local)


def _raising(call: Call, requiring_grad: list[int]) -> RaisingBackward | None:
    """Only where the forward needs no communication: those are the placements that its rule promises."""
    inputs = {f"t{at}": tensor for at, tensor in enumerate(call.tensors)}
    tracked = (f"with_grad({name})" if at in requiring_grad else name for at, name in enumerate(inputs))
    forward = Program(inputs=inputs, body=(f"return {call.source(inputs)}",))
    both = Program(
        inputs=inputs,
        prelude=f"from {__name__} import error_of_backward, with_grad",
        body=(f"return error_of_backward({call.source(tracked)})",),
    )
    ranks, options = Threads("cpu"), [options_for(tensor, _MESH.size) for tensor in call.tensors]
    for choice in every_choice(call.tensors, options, _WHOLE_PRODUCT_UP_TO, random.Random(0)):
        case = Case(subject=str(call.op), program=forward, mesh=_MESH, placements=tuple(zip(choice, strict=True)))
        ran = ranks.run(case)
        if ran.failure or ran.communicated:
            continue
        if error := next(_errors(ranks.run(replace(case, program=both))), None):
            outputs = ", ".join(label(held.placements or (R,)) for held in ran.held[0] if held.local is not None)
            return RaisingBackward(rule=str(Rule.between(ran.labels, outputs or "()")), error=error)
    return None


def first_raising(calls: list[Differentiated]) -> RaisingBackward | None:
    """It patches the process for good."""
    return next(filter(None, (_raising(Call.from_json(own.call), own.requiring_grad) for own in calls)), None)
