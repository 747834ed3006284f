"""Gradients through `redistribute`, `to_local`, `from_local`, `full_tensor` and `local_map`.

Each of these but `local_map` is the identity on the whole tensor, so its gradient is the incoming one, whatever
the placements.
"""

from typing import Any

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import keywords, numbers, placed, reduced, wrapped
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.cases.subjects.redistribution import can_move
from shardbot_validator.protocol.placement import SUM, Mesh, Placements, R, as_source, parse, shard

_PATTERNS = (*common.SHARDED[:5], *common.PENDING[:5])
_HALF_SHARES = 2048  # Half precision holds this and a small number, and not their sum.


def _redistribute(source: Placements, target: Placements, dtypes: tuple[Any, Any]) -> list[str] | None:
    options = keywords(forward_dtype=dtypes[0], backward_dtype=dtypes[1])
    lines = [f"b = a.redistribute(mesh, {as_source(target)}{options})", "grad = backward(b, a, g)"]
    return lines if can_move(source, target) else None


def _merged_dims(shape: tuple[int, ...], mesh: Mesh, source: Placements) -> list[str] | None:
    """Merging a sharded dim into the one before leaves a strided shard, to which the gradient must find its way."""
    lines = [
        f"b = a.flatten().redistribute(mesh, {as_source([R] * mesh.ndim)}).view({shape})",
        "grad = backward(b, a, g)",
    ]
    return lines if shard(1) in source and common.is_even(shape, source, mesh) else None


def _to_local(source: Placements, incoming: Placements) -> list[str] | None:
    # A local gradient has the local tensor's shape. Where that is whole, it may be a replica or a share.
    if any(of != to and (of.is_shard or to.is_shard) for of, to in zip(source, incoming, strict=True)):
        return None
    stated = "" if incoming == reduced(source) else f"grad_placements={as_source(incoming)}"
    return [f"b = a.to_local({stated})", "grad = backward(b, a, g.to_local())"]


def _full_tensor(incoming: Placements) -> list[str] | None:
    stated = "" if set(incoming) == {R} else f"grad_placements={as_source(incoming)}"
    lines = [f"b = a.full_tensor({stated})", "grad = backward(b, a, g.to_local())"]
    return None if any(placement.is_shard for placement in incoming) else lines


def _from_local(source: Placements, incoming: Placements, target: Placements) -> list[str]:
    # Where the forward placement is whole, the gradient may be asked for as shares.
    asked = tuple(
        SUM if to == SUM == came and not of.is_shard else R if of.is_partial else of
        for of, came, to in zip(source, incoming, target, strict=True)
    )
    stated = keywords(grad_placements=None if asked == reduced(source) else as_source(asked))
    return [
        "local = a.to_local().detach().requires_grad_()",
        f"b = {wrapped('local', source, 'a', stated)}",
        f"grad = {wrapped('backward(b, local, g)', asked, 'a')}",
    ]


def _with_order(lines: list[str], second_order: bool) -> list[str]:
    """Spells out `backward(output, input, incoming)`."""
    ending = ", create_graph=True)[0]" if second_order else ")[0]"
    last = lines[-1].replace("backward(", "torch.autograd.grad(")
    last = last.replace(", g)", f", g{ending}").replace(", g.to_local())", f", g.to_local(){ending}")
    return [*lines[:-1], last]


def _identity(
    route: str,
    mesh: Mesh,
    shape: tuple[int, ...],
    source: str,
    incoming: str,
    target: str,
    second_order: bool,
    dtypes: tuple[Any, Any],
) -> Written | None:
    if route == "mixed precision":
        return _mixed_precision(mesh, shape, source, dtypes[0])
    whole, dtypes = numbers(shape), dtypes if route == "redistribute" else (None, None)
    start, came, end = (placed(pattern, mesh, whole) for pattern in (source, incoming, target))
    if not (start and came and end):
        return None
    if route == "to_local":  # The incoming pattern says only what becomes of the dims that are not sharded.
        came = tuple(of if of.is_shard else R if to.is_shard else to for of, to in zip(start, came, strict=True))
    lines = {
        "redistribute": _redistribute(start, end, dtypes),
        "merged dims": _merged_dims(shape, mesh, start),
        "to_local": _to_local(start, came),
        "full_tensor": _full_tensor(came),
        "from_local": _from_local(start, came, end),
    }[route]
    if lines is None:
        return None
    inputs, placements = {"a": whole, "g": numbers(shape, dtypes[0] or torch.float32, 1)}, [start, came]
    body = ["a.requires_grad_()", *_with_order(lines, second_order)]
    results = {"grad": "g.float()"} | ({"b": f"a.to({dtypes[0]})"} if dtypes[0] else {})
    if second_order:  # With another path to `g`, a graph that was cut gives a wrong number and no error.
        inputs["h"] = numbers(shape, seed=2)
        placements.append(reduced(end))
        body = ["g.requires_grad_()", *body, "second = torch.autograd.grad([grad + g], [g], [h])[0]"]
        results["second"] = "(2 * h).to(g.dtype)"
    program = Program(
        inputs=inputs,
        body=(*body, f"return {', '.join(results)}"),
        twin=(f"return {', '.join(results.values())}",),
        title=route,
        in_rule=(2, 1),
    )
    return program, mesh, placements


def _mixed_precision(mesh: Mesh, shape: tuple[int, ...], source: str, narrow: Any) -> Written | None:
    """The gradient's shares come in the forward's narrow dtype, and must be summed in the input's own."""
    whole = numbers(shape)
    start = placed(source, mesh, whole)
    if not start or start != reduced(start) or narrow not in (torch.float16, torch.bfloat16):
        return None
    shares = torch.stack([whole * 0 + _HALF_SHARES, *[whole * 0 + 1] * (mesh.size - 1)])
    body = (
        "a.requires_grad_()",
        f"b = a.redistribute(mesh, {as_source([R] * mesh.ndim)}, forward_dtype={narrow})",
        f"g = DTensor.from_local(shares[rank].to({narrow}), mesh, {as_source([SUM] * mesh.ndim)})",
        "return torch.autograd.grad(b, a, g)[0]",
    )
    inputs = {"a": whole, "shares": shares}
    program = Program(inputs=inputs, body=body, twin=("return shares.sum(0)",), title="mixed precision", in_rule=(1, 1))
    return program, mesh, [start, common.plain(mesh)]


GRADIENTS = Recipe(
    {
        "route": ("redistribute", "to_local", "from_local", "full_tensor", "mixed precision", "merged dims"),
        "mesh": common.SMALL_MESHES[:4],
        "shape": common.SHAPES[:5],
        "source": _PATTERNS,
        "incoming": _PATTERNS,
        "target": (common.SHARDED[1], common.SHARDED[0], *common.SHARDED[2:5], *common.PENDING[:2]),
        "second_order": (False, True),
        "dtypes": (
            *((None, None), (torch.float16, None), (torch.bfloat16, None)),
            *((None, torch.float64), (torch.float64, torch.float16), (torch.bfloat16, torch.bfloat16)),
        ),
    },
    _identity,
)

# For `a @ w` on each rank: the inputs' placements, the output's, and those of the inputs' local gradients.
_SPLITS = ("S(0) R S(0) S(0) P(sum)", "R S(1) S(1) P(sum) S(1)", "S(1) S(0) P(sum) S(1) S(0)", "R R R R R")


def _local_map(mesh: Mesh, split: str, given: str | None, incoming: str, plain_weight: bool) -> Written | None:
    left, right, out, left_grad, right_grad = ((placement,) for placement in parse(split))
    if plain_weight and right != (R,):
        return None
    size = 2 * mesh.size
    inputs = {name: numbers((size, size), seed=seed) for seed, name in enumerate("awg")}
    options = keywords(
        in_placements=f"({as_source(left)}, {as_source(right)})",
        in_grad_placements=None if split == _SPLITS[-1] else f"({as_source(left_grad)}, {as_source(right_grad)})",
        redistribute_inputs=True if given else None,
    )
    wanted = "[a]" if plain_weight else "[a, w]"
    lines = (f"for leaf in {wanted}:", "    leaf.requires_grad_()")
    returned = f"return b, *torch.autograd.grad(b, {wanted}, g)"
    program = Program(
        inputs=inputs,
        body=(*lines, f"b = local_map(torch.mm, {as_source(out)}{options})(a, w)", returned),
        twin=(*lines, "b = a @ w", returned),
        in_rule=(2, 1),
    )
    return (
        program,
        mesh,
        [parse(given) if given else left, common.plain(mesh) if plain_weight else right, parse(incoming)],
    )


LOCAL_MAP = Recipe(
    {
        "mesh": (*common.LINES[:2], Mesh((2,), "outer")),
        "split": _SPLITS,
        "given": (None, "R", "S(0)", "S(1)", "P(sum)"),
        "incoming": ("R", "S(0)", "S(1)", "P(sum)"),
        "plain_weight": (False, True),
    },
    _local_map,
)
