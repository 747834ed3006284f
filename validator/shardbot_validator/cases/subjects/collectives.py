"""Each functional collective gives, on every rank, what plain ops make of all the ranks' tensors. So does its gradient.

`a` stacks the ranks' tensors, and `x` is this rank's. A meaning is what rank `r` gets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardbot_validator.cases import layouts
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import numbers
from shardbot_validator.cases.subjects.parallelism import indented
from shardbot_validator.cases.subjects.recipes import Recipe, Written, mostly
from shardbot_validator.protocol.placement import Mesh

_REDUCED = {"sum": "{}.sum(0)", "avg": "{}.mean(0)", "max": "{}.amax(0)", "min": "{}.amin(0)", "product": "{}.prod(0)"}
_GROUPS = ("mesh", "(mesh, 0)", "mesh.get_group()", "mesh.get_group().group_name")
_SHAPES: tuple[Callable[[int], tuple[int, ...]], ...] = (
    lambda ranks: (ranks,),
    lambda ranks: (ranks, 2 * ranks),
    lambda ranks: (2 * ranks, ranks, ranks),
    lambda ranks: (1, ranks, 2 * ranks),
    lambda ranks: (1, 1, ranks),
    lambda ranks: (),
)


@dataclass(frozen=True)
class _Call:
    source: str
    """An expression, or statements that leave `y`."""
    meaning: str
    splits: str = ""
    """The dim that the ranks must divide: the `first`, or the `given` one. With `any`, there must only be one."""


_PAIR = "[x, torch.cat([x, x + 1])]"
_SECOND = "torch.cat([a, a + 1], 1)"
_GATHERED = "torch.cat(list(a), {dim})"
_SCATTERED = "{reduced}.chunk({ranks}, {dim})[r]"
_EXCHANGED = "torch.cat([x.chunk({ranks})[r] for x in a])"
_SHIFTED = "a[(r - 1) % {ranks}]"
_AT_THE_ROOT = " * (r == {root})"


def _in_place(*lines: str, meaning: str, splits: str = "first") -> _Call:
    return _Call("\n".join(lines), meaning, splits)


_FAMILIES = {
    "reducing and gathering": (
        _Call('funcol.all_reduce(x, "{op}", group)', "{reduced}"),
        _Call("funcol.all_gather_tensor(x, {dim}, group)", _GATHERED, "any"),
        _Call('funcol.reduce_scatter_tensor(x, "{op}", {dim}, group)', _SCATTERED, "given"),
    ),
    "exchanging": (
        _Call("funcol.all_to_all_single(x, None, None, group)", _EXCHANGED, "first"),
        # Each rank sends its first row to the last rank, and the others to the first.
        _Call(
            "funcol.all_to_all_single(x, {received}[rank], {sent}, group)",
            "torch.cat([x.split({sent})[r] for x in a])",
            "first",
        ),
        _Call("funcol.permute_tensor(x.flatten(), {next_ranks}, group)", f"{_SHIFTED}.flatten()"),
    ),
    "coalesced": (
        _Call(
            f'torch.cat(funcol.all_reduce_coalesced({_PAIR}, "{{op}}", group))',
            "torch.cat([{reduced}, {second_reduced}])",
            "first",
        ),
        _Call(
            f"torch.cat(funcol.all_gather_into_tensor_coalesced({_PAIR}, group))",
            f"torch.cat([*a, *{_SECOND}])",
            "first",
        ),
        _Call(
            "torch.cat([y.flatten() for y in "
            f'funcol.reduce_scatter_tensor_coalesced({_PAIR}, "{{op}}", [{{dim}}, -1], group)])',
            f"torch.cat([{_SCATTERED}.flatten(), {{second_reduced}}.chunk({{ranks}}, -1)[r].flatten()])",
            "given",
        ),
    ),
    "with a root": (
        _Call('funcol.reduce(x, {root}, "{op}", group)', "{reduced}" + _AT_THE_ROOT),
        _Call("funcol.gather(x, {root}, group)", "torch.cat(list(a))" + _AT_THE_ROOT, "first"),
        _Call("funcol.scatter(x, {root}, group)", "a[{root}].chunk({ranks})[r]", "first"),
    ),
    "with autograd in the name": (
        _Call("funcol.all_gather_tensor_autograd(x, {dim}, group)", _GATHERED, "any"),
        _Call('funcol.reduce_scatter_tensor_autograd(x, "{op}", {dim}, group)', _SCATTERED, "given"),
        _Call("funcol.all_to_all_single_autograd(x, None, None, group)", _EXCHANGED, "first"),
    ),
    "broadcasting and waiting": (
        _Call("funcol.broadcast(x, {root}, group)", "a[{root}] * 1"),
        _Call('funcol.wait_tensor(funcol.all_reduce(x, "{op}", group)) * 2', "{reduced} * 2"),
        _Call('funcol.all_reduce(x, "{op}", group).view(-1)[1:].clone()', "{reduced}.view(-1)[1:]", "first"),
    ),
}
# Only a compiler turns these into functional collectives.
_REMAPPED = {
    "in place": (
        _in_place("y = x.clone()", "dist.all_reduce(y, dist.ReduceOp.{OP}, group)", meaning="{reduced}"),
        _in_place(
            "y = torch.cat([x] * {ranks})",
            "dist.all_gather_into_tensor(y, x, group)",
            meaning="torch.cat(list(a))",
        ),
        _in_place(
            "y = x.chunk({ranks})[0].clone()",
            "dist.reduce_scatter_tensor(y, x, dist.ReduceOp.{OP}, group)",
            meaning="{reduced}.chunk({ranks})[r]",
        ),
    ),
    "in place, on lists": (
        _in_place("y = x.clone()", "dist.all_to_all_single(y, x, group=group)", meaning=_EXCHANGED),
        _in_place(
            "y = [x.clone() for _ in range({ranks})]", "dist.all_gather(y, x, group)", "y = torch.stack(y)", meaning="a"
        ),
        _in_place(
            "y = x.chunk({ranks})[0].clone()",
            "dist.reduce_scatter(y, list(x.chunk({ranks})), dist.ReduceOp.{OP}, group)",
            meaning="{reduced}.chunk({ranks})[r]",
        ),
    ),
}
_ALL = None


def _blanks(ranks: int, rows: int, op: str, dim: int, root: int) -> dict[str, Any]:
    sent = [rows - 1, *[0] * (ranks - 2), 1] if ranks > 1 else [rows]
    return {
        "ranks": ranks,
        "op": op,
        "OP": op.upper(),
        "dim": dim,
        "root": root % ranks,
        "reduced": _REDUCED[op].format("a"),
        "second_reduced": _REDUCED[op].format(_SECOND),
        "sent": sent,
        "received": [[count] * ranks for count in sent],
        "next_ranks": [(rank + 1) % ranks for rank in range(ranks)],
    }


def _fits(call: _Call, shape: tuple[int, ...], dim: int, ranks: int) -> bool:
    if not shape:
        return not call.splits and dim == 0
    divided = {"first": 0, "given": dim}.get(call.splits)
    return -len(shape) <= dim < len(shape) and (divided is None or shape[divided] % ranks == 0)


def _accepts(call: _Call, group: str, op: str, *, backward: bool) -> bool:
    has_gradient = op in ("sum", "avg") or "all_reduce" in call.source or "{op}" not in call.source
    return (has_gradient or not backward) and not ("permute" in call.source and group.endswith("name"))


def _compiling(sources: list[str], dynamic: bool) -> list[str]:
    """The sizes that the compiler worked out are returned too: it trusts them in whatever follows."""
    lines = ["ys = []"]
    for source in sources:
        lines += [*source.split("\n"), "ys.append(y)"] if "\n" in source else [f"ys.append({source})"]
    return [
        "def f(x):",
        *indented([*lines, "return ys, [[*y.shape] for y in ys]"]),
        f'ys, shapes = torch.compile(f, backend="aot_eager", fullgraph=True, dynamic={dynamic})(x)',
    ]


def _write(
    family: str,
    which: int | None,
    backward: bool,
    op: str,
    dim: int,
    shape: int,
    mesh: Mesh,
    root: int,
    group: str,
    layout: str,
    dynamic: bool | None = None,
    op_in_place: str = "sum",
) -> Written | None:
    """`dynamic` is None where nothing is compiled."""
    calls = [call for at, call in enumerate((_FAMILIES | _REMAPPED)[family]) if which in (at, _ALL)]
    ranks, local = mesh.size, _SHAPES[shape](mesh.size)
    a = numbers((ranks, *local)) % 5 - 1  # With ties, zeros and both signs.
    if not (all(_fits(call, local, dim, ranks) for call in calls) and layouts.fits(layout, a[0])):
        return None
    if family in _REMAPPED:
        backward, group, op = False, "mesh.get_group()", op_in_place
    if not all(_accepts(call, group, op, backward=backward) for call in calls):
        return None
    if op in ("max", "min") and any("all_reduce_coalesced" in call.source for call in calls):
        backward = False  # It saves an output that gloo is still writing, and so raises on some runs only.
    blanks, lay_out = _blanks(ranks, local[0] if local else 0, op, dim, root), layouts.LAYOUTS[layout].format
    sources = [call.source.format(**blanks) for call in calls]
    body = [f"group, x = {group}, {lay_out('a[rank]')}{'.requires_grad_()' * backward}"]
    body += [f"ys = [{', '.join(sources)}]"] if dynamic is None else _compiling(sources, dynamic)
    meanings = ", ".join(call.meaning.format(**blanks) for call in calls)
    twin = [*(["a.requires_grad_()"] if backward else []), f"ys = [[{meanings}] for r in range({ranks})]"]
    results = {"*ys": "*ys[rank]", "x": "a[rank]"}  # The input must be left as it was.
    if dynamic is not None:
        results["*map(torch.tensor, shapes)"] = "*[torch.tensor([*y.shape]) for y in ys[rank]]"
    if backward:
        incoming = "[y.detach() + rank + 1 for y in ys]"
        if layout != "contiguous":
            incoming = f"[{lay_out('g')} if g.ndim > 1 else g for g in {incoming}]"
        twin.append("loss = sum((y * (y.detach() + r + 1)).sum() for r, own in enumerate(ys) for y in own)")
        results[f"torch.autograd.grad(ys, x, {incoming})[0]"] = "torch.autograd.grad(loss, a)[0][rank]"
    title = family if dynamic is not None else sources[0].partition("funcol.")[2].partition("(")[0]
    program = Program(
        inputs={"a": a},
        body=(*body, f"return {', '.join(results)}"),
        twin=(*twin, f"return {', '.join(results.values())}"),
        title=title,
        in_rule=(0, 0),
    )
    return program, mesh, [common.plain(mesh)]


_CHOICES = {
    "family": tuple(_FAMILIES),
    "which": (0, 1, 2),
    "backward": (False, True),
    "op": tuple(_REDUCED),
    "dim": (0, 1, -1, 2, -2),
    "shape": tuple(range(len(_SHAPES))),
    "mesh": (*common.LINES[:2], Mesh((2,), "outer"), Mesh((1,))),
    "root": (0, -1),
    "group": _GROUPS,
    "layout": ("contiguous", "transposed", "sliced"),
}

EAGER = Recipe(
    _CHOICES,
    _write,
    planned={"op": mostly(tuple(_REDUCED), 2), "family": mostly(tuple(_FAMILIES), 2)},
)
COMPILED = Recipe(
    _CHOICES
    | {
        "family": (*_FAMILIES, *_REMAPPED),
        "which": (0, 1, 2, _ALL),
        "dynamic": (False, True),
        "op_in_place": tuple(_REDUCED),
    },
    _write,
    planned={
        "which": (_ALL,),
        "op": ("sum",),
        "op_in_place": ("avg", "max"),
        "mesh": common.LINES[:1],
        "shape": (1,),
        "dim": (0, 1, -1),
        "root": (-1,),
        "group": _GROUPS[:3],
        "backward": (True,),
        "layout": ("contiguous", "transposed"),
    },
    strength=1,
)
