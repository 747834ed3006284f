"""The samples of a library's ops: its author's calls, made small, or else guesses from a schema."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardbot_validator.cases.blocks import condensed, in_blocks, spread
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.deriving import type_of
from shardbot_validator.cases.ops.programs import MAX_ELEMENTS, MAX_VALUES, is_too_large
from shardbot_validator.cases.programs import short_hash
from shardbot_validator.cases.values import distinct, on_grid
from shardbot_validator.internals import ops
from shardbot_validator.library.domain import Domain
from shardbot_validator.library.sizes import Resizer
from shardbot_validator.server.crashes import may_try

_FORMS_PER_EXAMPLE = 12
_MOST_GUESSES = 1500
_NOT_STORED = ("device", "generator", "pin_memory")
_PER_CHANNEL = ("weight", "bias", "scale", "gamma", "beta", "shift", "gain")
_INDICES = ("index", "indices", "idx", "ids", "target", "label", "position")
_FIRST_SHAPES = ((4, 6), (2, 4, 6), (4, 4), (2, 2, 4, 6), (8,), (4, 64))


def call_of(op: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    given = dict(zip(ops.parameters(op), args, strict=False)) | kwargs
    kept = {name: list(v) if isinstance(v, tuple) else v for name, v in given.items() if name not in _NOT_STORED}
    return Call(op, kept)


def _telling(tensor: Any, rng: random.Random) -> Any:
    """An example of ones or zeros would pass under most wrong rules."""
    if (few := condensed(tensor)) is not None:
        return spread(_telling(few, rng), tensor.shape)
    is_constant = tensor.is_floating_point() and tensor.numel() > 1 and len(tensor.float().unique()) == 1
    return distinct(tensor.shape, tensor.dtype, rng) if is_constant else on_grid(tensor)


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def samples_from(example: Call, also: Callable[[Call], bool] = lambda call: True) -> list[Call]:
    """Small calls like `example`, for which `also` holds. The best to vary comes first. Raises if the op rejects it."""
    domain, rng = Domain.of([example]), random.Random(0)

    def accepts(call: Call) -> bool:
        return may_try(short_hash(call.signature)) and call in domain and also(call)

    def with_each(call: Call, *changes: Callable[[Any], Any]) -> Call:
        for change in changes:
            changed = call.with_tensors(map(change, call.tensors))
            call = changed if accepts(changed) else call
        return call

    def prepared(call: Call) -> Call:
        return with_each(call, _widened, in_blocks, lambda tensor: _telling(tensor, rng))

    first, *others = itertools.islice(Resizer(example, accepts, MAX_ELEMENTS).forms(), _FORMS_PER_EXAMPLE)
    is_narrow = any(_widened(tensor) is not tensor for tensor in first.tensors)
    return [prepared(first), *([with_each(first, in_blocks)] if is_narrow else []), *map(prepared, others)]


def why_too_large(forms: list[Call]) -> str | None:
    """The smallest must leave room for a second rank's tile."""
    smallest = min(forms, key=lambda call: call.elements)
    shapes = ", ".join(str(list(tensor.shape)) for tensor in smallest.tensors)
    found = f"the smallest call found has tensors of {shapes}"
    if smallest.elements > MAX_ELEMENTS // 2:
        return f"{found}, and shardbot's limit is {MAX_ELEMENTS // 2:,} elements"
    if all(map(is_too_large, forms)):
        return f"{found} and values that may not repeat, and shardbot's limit is {MAX_VALUES:,} of those"
    return None


def _tensors_for(name: str, first: tuple[int, ...], rng: random.Random) -> list[Any]:
    """The likeliest for a parameter of that name come first."""
    vectors = [first[-1:], first[:1]]
    shapes = [first, *vectors] if not any(word in name.lower() for word in _PER_CHANNEL) else [*vectors, first]
    shapes += [(*first[:-2], first[-1], 8), (8, first[-1]), (8,), ()]
    floats = [distinct(shape, torch.float32, rng) for shape in dict.fromkeys(shapes)]
    positive = [floats[0].abs()]
    indices = [distinct(shape, torch.int64, rng, signed=False) % min(first) for shape in (first[:1], first)]
    masks = [distinct(first, torch.bool, rng)]
    if any(word in name.lower() for word in _INDICES):
        return indices + floats
    return masks + floats if "mask" in name.lower() else floats + positive + indices + masks


def _values_for(parameter: Any, first: tuple[int, ...], is_first: bool, rng: random.Random) -> list[Any]:
    kind, name = type_of(parameter), parameter.name
    if kind in ("Tensor", "List[Tensor]"):
        own = [distinct(first, dtype, rng, signed=signed) for dtype, signed in _FIRST_VALUES]
        tensors = own if is_first else _tensors_for(name, first, rng)
        return tensors if kind == "Tensor" else [[tensor, tensor.flip(list(range(tensor.ndim)))] for tensor in tensors]
    numbers = [len(first) - 1, 2] if "dim" in name or "axis" in name else [2, 1, first[-1]]
    by_type: dict[str, list[Any]] = {
        "int": numbers,
        "List[int]": [numbers[:1], list(first[-1:]), list(first[::-1]), [2, 2]],
        "float": [0.5],
        "number": [2],
        "bool": [False],
        "ScalarType": [torch.float32],
        "str": ["sum", "mean", "none"],
    }
    return by_type.get(kind, [None])


_FIRST_VALUES = ((torch.float32, True), (torch.float32, False), (torch.int64, False))


def guesses(op: Any) -> Iterator[Call]:
    """Calls that fit the schema, the likeliest first."""
    required = [parameter for parameter in ops.parameters(op).values() if not parameter.has_default_value()]
    lead = next((parameter for parameter in required if "Tensor" in type_of(parameter)), None)
    rng, names = random.Random(0), [parameter.name for parameter in required]
    for first in _FIRST_SHAPES if lead else ():
        options = [_values_for(parameter, first, parameter is lead, rng) for parameter in required]
        picks = itertools.islice(itertools.product(*(range(len(own)) for own in options)), 100 * _MOST_GUESSES)
        for pick in sorted(picks, key=sum)[: _MOST_GUESSES // len(_FIRST_SHAPES)]:
            yield Call(op, {name: own[at] for name, own, at in zip(names, options, pick, strict=True)})


def samples_from_schema(op: Any) -> list[Call]:
    """One form only: where an op takes several, all but one may be accidents of broadcasting."""
    for domain in (Domain(), Domain(fake_agrees=False)):
        for call in guesses(op):
            if may_try(call.key) and call in domain:
                return samples_from(call)
    return []
