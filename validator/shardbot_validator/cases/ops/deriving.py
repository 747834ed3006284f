"""Makes calls for an overload that no sample reaches: from its relatives' calls, the table, or its schema alone."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch

from shardbot_validator.cases.gpu import kernels_on
from shardbot_validator.cases.margins import WithMargins
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.recording import calls_made_by
from shardbot_validator.cases.ops.table import WORDS, samples_for
from shardbot_validator.cases.stand_ins import STOOD_IN_FOR
from shardbot_validator.cases.values import distinct, is_signed
from shardbot_validator.internals.ops import is_mutable, map_tensors, overload, parameters, tree_leaves
from shardbot_validator.protocol.names import family, is_backward, packet

_INVENTED_SHAPES = ((4, 6), (2, 4, 6), (4, 4), (2, 2, 4, 6), (2, 2, 2, 4, 4))


def type_of(parameter: Any) -> str:
    """The schema type without its outer `Optional`: `Tensor`, `List[int]`, `number`, `ScalarType`."""
    name = str(parameter.real_type).replace("SymInt", "int")
    return name.removeprefix("Optional[")[:-1] if name.startswith("Optional[") else name


def _inputs(op: Any) -> list[Any]:
    return [parameter for parameter in parameters(op).values() if not parameter.is_out]


def _coerce(value: Any, parameter: Any) -> Any:
    """A relative's argument as this parameter's type."""
    is_number = isinstance(value, int | float)
    match type_of(parameter):
        case "Tensor" if parameter.name == "scalars":
            return torch.tensor([2.0, -0.5])
        case "Tensor" if is_number:
            return torch.tensor(value)
        case "List[Tensor]" if torch.is_tensor(value):
            return [value, value[-1].clone() if value.ndim > 1 and len(value) else value.clone()]
        case "List[number]" if not isinstance(value, list):
            return [value if is_number else 2, 3]
        case "number" | "float" if torch.is_tensor(value):
            return 2 if value.numel() != 1 else value.item()
        case "List[int]" if is_number:
            return [value]
        case "int" if isinstance(value, list) and value:
            return value[0]
    return value


def _invent(parameter: Any, like: Any, rng: random.Random) -> Any:
    match type_of(parameter):
        case "Tensor" | "List[Tensor]":
            tensor = distinct(like.shape, like.dtype, rng, signed=is_signed(like))
            return _coerce(tensor, parameter)
        case "List[int]" if parameter.name in ("shape", "size"):
            return list(reversed(like.shape))
        case "List[int]":
            return [0] if "dim" in parameter.name else [2] * (parameter.N or 1)
        case "int":
            return 0 if "dim" in parameter.name else rng.choice([2, 4, 6])
        case "number" | "List[number]":
            return _coerce(2, parameter)
        case "str" if parameter.name in WORDS:
            return rng.choice(WORDS[parameter.name])
    return {"float": 0.5, "bool": False, "ScalarType": torch.float64}.get(type_of(parameter))


def _adapt(op: Any, given: dict[str, Any], like: Any, rng: random.Random) -> Call:
    """Arguments are matched by name, then by position; the required ones left over are invented."""
    inputs = _inputs(op)
    names = {parameter.name for parameter in inputs}
    adapted = {}
    for parameter, at_position in zip(inputs, itertools.chain(given, itertools.repeat("")), strict=False):
        renamed = at_position and at_position not in names and not parameter.has_default_value()
        name = at_position if parameter.name not in given and renamed else parameter.name
        if name in given and (given[name] is not None or "Optional" in str(parameter.type)):
            adapted[parameter.name] = _coerce(given[name], parameter)
        elif not parameter.has_default_value():
            adapted[parameter.name] = _invent(parameter, like, rng)
    return Call(op, adapted)


def _from_relatives(op: Any, relatives: list[Call], rng: random.Random) -> Iterator[Call]:
    names = {parameter.name for parameter in _inputs(op)}
    for relative in sorted(relatives, key=lambda call: len(names ^ set(call.parameters))):
        adapted = _adapt(op, relative.given, relative.tensors[0], rng)
        yield adapted
        for name in (name for name in WORDS if name in adapted.given and name not in relative.given):
            yield from (adapted.with_values(**{name: word}) for word in WORDS[name])
        if "_foreach_" in str(op) or is_mutable(op):
            # These often refuse to broadcast, or take a tensor only where it holds one number.
            shape = max(relative.tensors, key=torch.numel).shape
            with contextlib.suppress(RuntimeError):
                yield _adapt(
                    op,
                    relative.with_tensors(t.expand(shape).clone() for t in relative.tensors).given,
                    relative.tensors[0],
                    rng,
                )
            lone = {n: torch.tensor(2.0) for n, value in adapted.given.items() if torch.is_tensor(value)}
            if "_foreach_" in str(op) and lone:
                yield adapted.with_values(**lone)


def _from_schema(op: Any, rng: random.Random) -> Iterator[Call]:
    if samples := samples_for(str(op)):
        yield from (_adapt(op, given, tree_leaves(given)[0], rng) for given in samples)
        return
    for dtype, signed in ((torch.float32, True), (torch.float32, False), (torch.int64, False), (torch.float64, False)):
        for shape in _INVENTED_SHAPES:
            like = distinct(shape, dtype, rng, signed=signed)
            call = _adapt(op, {}, like, rng)
            optional = [p for p in _inputs(op) if p.name not in call.given and type_of(p) in ("Tensor", "number")]
            yield call
            if optional:
                yield call.with_values(**{optional[0].name: _invent(optional[0], like, rng)})


def forward_of(op: Any) -> Any | None:
    try:
        return overload(f"{packet(str(op)).replace('_backward', '')}.default")
    except AttributeError:
        return None


def backward_calls(op: Any, forward: Call, device: str, rng: random.Random, constant: str = "") -> Iterator[Call]:
    """The calls of `op` that differentiating `forward` makes, by all its floats but the one named `constant`."""
    tensors = [
        t.clone().requires_grad_(t.is_floating_point() and name != constant) for name, t in forward.named_tensors
    ]
    is_fused = str(op) in STOOD_IN_FOR  # With a gradient for its saved statistics, autograd would go round the op.
    with kernels_on(device):
        _, calls = calls_made_by(lambda: forward.run(tensors)[0] if is_fused else forward.run(tensors), backward=True)
    for made in (made for made in calls if family(str(made.op)) == family(str(op))):
        plain = made.with_tensors(tensor.detach() for tensor in made.tensors)
        # A schema may ask for a tensor where autograd passes none, and one made up would mean something else.
        left_out = {name: None for name, value in plain.given.items() if value is None and made.op == op}
        yield _adapt(op, plain.given, plain.tensors[0], rng).with_values(**left_out)


def _from_autograd(op: Any, device: str, rng: random.Random) -> Iterator[Call]:
    """Backward kernels trust their arguments, so these come from a real forward call and are never invented."""
    if forward := forward_of(op):
        for call in _from_schema(forward, rng):
            yield from backward_calls(op, call, device, rng)


def derive(op: Any, relatives: list[Call], device: str, rng: random.Random) -> Iterator[Call]:
    """Candidates, the likeliest first and without their `out=` arguments. The plain op decides which are valid."""
    if samples_for(str(op)):
        yield from _from_schema(op, rng)
    yield from _from_relatives(op, relatives, rng)
    yield from _from_autograd(op, device, rng) if is_backward(str(op)) else _from_schema(op, rng)


def _functional_twins(op: Any) -> Iterator[Any]:
    wanted = [(parameter.name, type_of(parameter)) for parameter in _inputs(op)]
    for name in op.overloadpacket.overloads():
        twin = getattr(op.overloadpacket, name)
        if [(parameter.name, type_of(parameter)) for parameter in parameters(twin).values()] == wanted:
            yield twin


def with_outs(call: Call, device: str) -> Call:
    """The call with `out=` tensors of the shapes and dtypes that its results have. Raises if the call is invalid."""
    names = [name for name, parameter in call.parameters.items() if parameter.is_out]
    if not names:
        return call
    bare = Call(call.op, {name: value for name, value in call.given.items() if name not in names})
    twin = next(_functional_twins(call.op), None)
    lacking = (
        [name for name, parameter in parameters(twin).items() if not parameter.has_default_value()] if twin else []
    )
    defaults = {name: call.value(name) for name in lacking}
    probe = Call(twin, defaults | bare.given) if twin else bare.with_values(**{name: torch.empty(0) for name in names})
    tensors = WithMargins(probe.tensors).tensors
    with kernels_on(device):
        results = probe.run(tensors)
    outs = map_tensors(lambda result: torch.zeros(result.shape, dtype=result.dtype), results)
    return bare.with_values(**dict(zip(names, outs if len(names) > 1 else [outs], strict=True)))
