"""Finds the argument that tells the calls in which a rule changed from those in which it did not."""

import math
from collections.abc import Iterable, Sequence

from shardbot_validator.protocol.placement import parse
from shardbot_validator.protocol.results import Cases, Json

_LEFT_OUT = "its default"
_MOST_VALUES = 2
_FEWEST_CALLS = 2
"""On each side, or chance would find a condition."""
_SHARE_THAT_CHANGES = 0.75
"""Of the calls that meet the condition. Sizes and dtypes may keep the others as they were."""


def _arguments(cases: Iterable[Cases]) -> list[Json]:
    """Of each distinct call. Only an op's cases have any."""
    programs = {name: program for own in cases for name, program in own.programs.items()}
    return [program["variant"]["call"]["given"] for program in programs.values()]


def has_an_empty_shard(cases: Cases) -> bool:
    """DTensor gathers a dim that is shorter than the mesh, whatever the op's rule says."""
    if not (calls := _arguments([cases])):
        return False
    [case], values = cases.cases, (v for own in calls[0].values() for v in (own if isinstance(own, list) else [own]))
    shapes, (mesh, _) = (
        [value["shape"] for value in values if isinstance(value, dict) and "shape" in value],
        case["mesh"],
    )
    return any(
        size
        < math.prod(ranks for ranks, own in zip(mesh, parse(text), strict=False) if own.is_shard and own.dim == dim)
        for shape, text in zip(shapes, case["placements"], strict=False)
        for dim, size in enumerate(shape)
    )


def _text(arguments: Json, name: str) -> str | None:
    """None for a tensor, a list or a dim, of which `positions` speaks."""
    if name not in arguments:
        return _LEFT_OUT
    value = arguments[name]
    if isinstance(value, dict):
        return f"torch.{value['torch']}" if "torch" in value else None
    if isinstance(value, list) or (name.startswith("dim") and value is not None):
        return None
    return f"{value:g}" if isinstance(value, float) else repr(value)


def condition_of(changed: Iterable[Cases], unchanged: Iterable[Cases]) -> str:
    """Such as `p == 1`. Empty if no one argument tells."""
    inside, outside = _arguments(changed), _arguments(unchanged)

    def best_values(name: str) -> tuple[float, Sequence[str]]:
        values, others = {_text(own, name) for own in inside}, [_text(own, name) for own in outside]
        if None in values or None in others or len(values) > _MOST_VALUES:
            return 0, ()
        exceptions = sum(value in values for value in others)
        is_attested = min(len(inside), len(others) - exceptions) >= _FEWEST_CALLS
        return len(inside) / (len(inside) + exceptions) * is_attested, sorted(filter(None, values))

    found = {name: best_values(name) for name in sorted({name for own in inside + outside for name in own})}
    name = max(found, key=lambda name: (found[name][0], -len(found[name][1])), default=None)
    if name is None or found[name][0] < _SHARE_THAT_CHANGES:
        return ""
    values = found[name][1]
    return f"{name} at {_LEFT_OUT}" if values == [_LEFT_OUT] else f"{name} == {' or '.join(values)}"
