"""The independent choices that make up a call: each argument, and its tensors' sizes, shapes, dtypes and values."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from shardbot_validator.cases.ops import operands
from shardbot_validator.cases.ops.arguments import domain, is_dim, saves_no_floats
from shardbot_validator.cases.ops.attention import needs_its_own_values
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.deriving import backward_calls, forward_of, type_of
from shardbot_validator.cases.ops.operands import Change
from shardbot_validator.cases.ops.programs import Variant, build_program
from shardbot_validator.internals.ops import parameters
from shardbot_validator.protocol.names import is_backward

Focus = Literal["shards", "partials", "both"]


@dataclass(frozen=True)
class Factor:
    name: str
    options: dict[str, Change]
    focus: Focus = "both"
    """The placements that it is likely to matter for."""
    rarity: int = 0
    is_argument: bool = False
    is_mode: bool = False
    """It picks what the op computes, such as a sum or a product, and so which partials pass through."""
    may_misfit: bool = False
    """It may leave operands that do not fit together, which a kernel need not notice."""


def _setting(name: str, value: Any) -> Change:
    return lambda call, _: call.with_values(**{name: value})


def _arguments(call: Call, samples: list[Call]) -> Iterator[Factor]:
    for name, parameter in call.parameters.items():
        kind, is_optional = type_of(parameter), "Optional" in str(parameter.type)
        if kind == "Tensor" and is_optional and not is_backward(str(call.op)):
            yield Factor(name, operands.optional_tensor(call, name))
        elif kind == "List[Optional[Tensor]]":
            yield Factor(name, operands.index_list(call, name), "shards")
        else:
            options = {repr(value): _setting(name, value) for value in domain(call, name, samples)}
            focus: Focus = "shards" if is_dim(name) else "partials" if kind == "ScalarType" else "both"
            yield Factor(name, options, focus, rarity=int(focus != "shards"), is_argument=True, is_mode=kind == "str")


def _forward_call(call: Call) -> Call | None:
    """None unless the backward call holds every argument that its forward call needs."""
    if (forward := forward_of(call.op)) is None:
        return None
    given = {}
    for name, parameter in parameters(forward).items():
        if name in call.given:
            given[name] = call.given[name]
        elif type_of(parameter) == "Tensor" and "Optional" in str(parameter.type):
            given[name] = None
        elif not parameter.has_default_value():
            return None
    return Call(forward, given) if Call(forward, given).tensors else None


def _through_forward(change: Change) -> Change:
    """Changes the forward call and differentiates it again, so that the saved tensors still fit."""

    def changed(call: Call, rng: random.Random) -> Call:
        forward = change(_forward_call(call) or call, rng)
        build_program(Variant(forward), "cpu")
        return next(backward_calls(call.op, forward, "cpu", rng))

    return changed


def _holds_parallel_lists(call: Call) -> bool:
    """A kernel over many lists, such as a fused optimizer's, trusts that they agree and overruns its own copies."""
    return sum(type_of(parameter) == "List[Tensor]" for parameter in call.parameters.values()) > 3


def _geometry(call: Call, rng: random.Random) -> list[Factor]:
    shapes = {} if _holds_parallel_lists(call) else operands.shapes(call, rng)
    return [
        Factor("windows", operands.windows(call), "shards"),
        Factor("sizes", operands.sizes(call), "shards"),
        Factor("unbatched", operands.unbatched(call), "shards", may_misfit=True),
        Factor("shape", shapes, "shards", rarity=1, may_misfit=True),
    ]


def factors_of(call: Call, samples: list[Call], rng: random.Random) -> list[Factor]:
    """In the order in which to apply them."""
    if not is_backward(str(call.op)):
        first = _geometry(call, rng)
    elif forward := _forward_call(call):
        first = [
            replace(
                factor,
                name=f"forward {factor.name}",
                options={name: _through_forward(change) for name, change in factor.options.items()},
                is_argument=False,
            )
            for factor in [*_geometry(forward, rng), *_arguments(forward, [])]
        ]
    else:
        first = []
    # A prim's caller promotes types for it, so other dtypes are outside its contract.
    dtypes = {} if call.op.namespace == "prims" else operands.dtypes(call)
    focus: Focus = "partials" if torch.Tag.pointwise in call.op.tags else "both"  # Its shards hold for any values.
    last = [Factor("values", operands.values(call), focus, rarity=2), Factor("dtype", dtypes, focus, rarity=3)]
    if not is_backward(str(call.op)) or saves_no_floats(call):
        last.insert(0, Factor("indices", operands.indices(call), "shards"))
    last = [] if needs_its_own_values(call.op) else last
    return [factor for factor in (*first, *_arguments(call, samples), *last) if factor.options]
