"""A mesh that is sliced, flattened or rebuilt holds the ranks that the same steps leave of a plain grid of ranks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from shardbot_validator.cases.programs import Program, names_in
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.recipes import Recipe, Written, mostly
from shardbot_validator.protocol.placement import Mesh

_SHAPES = ((2,), (2, 2), (4,), (1, 2, 2), (2, 1, 2), (2, 2, 1), (2, 3), (2, 4), (2, 2, 2))
_ORDERS: dict[str, Callable[[Any], Any]] = {
    "ascending": lambda ranks: ranks,
    "reversed": lambda ranks: ranks.flatten().flip(0).view(ranks.shape),
    "rotated": lambda ranks: ranks.roll(1),
    "by columns": lambda ranks: ranks.view(ranks.shape[::-1]).permute(*reversed(range(ranks.ndim))),
}
_SLICES = ("xyz", "x", "y", "z", "xy", "xz", "yz")


@dataclass(frozen=True)
class _Part:
    """Lines that define the mesh `part`, and what it must then be."""

    lines: tuple[str, ...]
    names: tuple[str, ...]
    copies: Any
    """The grid of ranks of each copy of it. A rank sees the one that it is in."""

    def then(self, source: str, names: tuple[str, ...] | None = None, copies: Any = None) -> "_Part":
        lines = (*self.lines, f"part = {source}")
        return _Part(lines, names or self.names, self.copies if copies is None else copies)

    def sliced(self, names: tuple[str, ...]) -> "_Part":
        if names == self.names:
            return self
        kept = [1 + self.names.index(name) for name in names]
        others = [dim for dim in range(self.copies.ndim) if dim not in kept]
        copies = self.copies.permute(*others, *kept).flatten(0, len(others) - 1)
        return self.then(f"part[{', '.join(map(repr, names))}]", names, copies)

    def flattened(self, options: str = "") -> "_Part":
        return self.then(f'part._flatten("flat"{options})', ("flat",), self.copies.flatten(1))

    def unflattened(self, dim: int, *, by_name: bool = False) -> "_Part":
        size = self.copies.shape[1 + dim]
        sizes = (size // 2, 2) if size % 2 == 0 else (1, size)
        names = (*self.names[:dim], "outer", "inner", *self.names[dim + 1 :])
        call = f'part._unflatten({self.names[dim] if by_name else dim!r}, {sizes}, ("outer", "inner"))'
        return self.then(call, names, self.copies.unflatten(1 + dim, sizes))

    def concatenated(self) -> "_Part":
        return self.then(f"DeviceMesh._concatenate([{', '.join(f'part[{name!r}]' for name in self.names)}])")

    def from_its_groups(self) -> "_Part":
        if len(self.names) == 1:
            return self.then('DeviceMesh.from_group(part.get_group(), "cpu")')
        return self.then(f'DeviceMesh.from_group(part.get_all_groups(), "cpu", part.mesh, mesh_dim_names={self.names})')


class _Use(NamedTuple):
    body: tuple[str, ...]
    twin: tuple[str, ...]
    needs_order: bool = False
    """It shows the order of a group's ranks, which is the mesh's only if that ascends or is to be preserved."""


def _beside_the_rest(root: _Part, names: tuple[str, ...]) -> _Part | None:
    """The leading dims flattened, and sliced from the root together with the last."""
    if names != root.names[:-1] or len(names) < 2:
        return None
    last = root.names[-1]
    return root.sliced(names).flattened().then(f"root['flat', {last!r}]", ("flat", last), root.copies.flatten(1, -2))


_STEPS: dict[str, Callable[[_Part], _Part]] = {
    "nothing": lambda part: part,
    "flatten": _Part.flattened,
    "unflatten": lambda part: part.unflattened(len(part.names) - 1),
    "slice again": lambda part: part.sliced(part.names[-1:]),
    "flatten twice": lambda part: replace(part, lines=(*part.lines, 'part._flatten("flat")')).flattened(),
    "flatten onto a backend": lambda part: part.flattened(", backend_override=dist.get_backend()"),
    "flatten and look up": lambda part: part.flattened().then('root["flat"]'),
    "flatten and unflatten": lambda part: part.flattened().unflattened(0),
    "unflatten by name and slice": lambda part: part.unflattened(0, by_name=True).sliced(("outer",)),
    "unflatten and flatten": lambda part: part.unflattened(0).sliced(("inner", *part.names[1:])).flattened(),
    "concatenate": _Part.concatenated,
    "from groups": _Part.from_its_groups,
    "copy": lambda part: part.then("deepcopy(part)"),
}
_BESIDE = "flatten beside the rest"

# A twin starts with `grid`, the ranks of this rank's copy of the mesh, and `at`, its place in it.
_LINES = "lines = [grid[(*at[:dim], slice(None), *at[dim + 1 :])] for dim in range(grid.ndim)]"
_GATHERED = (
    "groups = map(part.get_group, part.mesh_dim_names or [0])",
    "lines = [funcol.all_gather_tensor(torch.tensor([rank]), 0, group).wait() for group in groups]",
)
_SORTED = "return [line.sort().values for line in lines]"
_SHARDED = "[Shard(0)] * part.ndim"
_USES = {
    "ranks": _Use(
        (
            "sizes = map(part.size, range(part.ndim))",
            "return part.mesh.long(), *part.get_coordinate(), *part.shape, *sizes, part.size()",
        ),
        ("return grid, *at, *grid.shape, *grid.shape, grid.numel()",),
    ),
    "groups": _Use(
        (*_GATHERED, "return *lines, *map(part.get_local_rank, range(part.ndim))"),
        (_LINES, "return *lines, *at"),
        needs_order=True,
    ),
    "members": _Use((*_GATHERED, _SORTED), (_LINES, _SORTED)),
    "redistribute": _Use(
        (
            "whole = DTensor.from_local(a, part, [Replicate()] * part.ndim)",
            f"return whole.redistribute(part, {_SHARDED}).full_tensor()",
        ),
        ("return a",),
    ),
    "distribute": _Use(
        ("with part:", f"    b = distribute_tensor(a + rank, placements={_SHARDED})", "return b.to_local()"),
        ("return (a + grid.flatten()[0]).view(*grid.shape, -1)[tuple(at)]",),
        needs_order=True,
    ),
    "sum": _Use(
        ("return DTensor.from_local(a * 2**rank, part, [Partial()] * part.ndim).full_tensor()",),
        ("return a * (2**grid).sum()",),
    ),
    # DTensor's caches take equal meshes for one.
    "equality": _Use(
        (
            'copy, other = deepcopy(part), DeviceMesh("cpu", root.mesh.roll(1), mesh_dim_names=root.mesh_dim_names)',
            "return copy == part, hash(copy) == hash(part), other == root",
        ),
        ("return True, True, False",),
    ),
}


def _twin(use: _Use, part: _Part) -> tuple[str, ...]:
    named = names_in("\n".join(use.twin))
    grid = [f"grid = next(grid for grid in torch.tensor({part.copies.tolist()}) if rank in grid)"]
    at = ["at = (grid == rank).nonzero()[0].tolist()"]
    return *grid * ("grid" in named), *at * ("at" in named), *use.twin


def _root(shape: tuple[int, ...], order: str, preserves: bool) -> _Part:
    names, ranks = tuple("xyz"[: len(shape)]), _ORDERS[order](torch.arange(math.prod(shape)).view(shape))
    if order == "ascending" and not preserves:
        made = f'dist.init_device_mesh("cpu", {shape}, mesh_dim_names={names})'
    else:
        made = f'DeviceMesh("cpu", {ranks.tolist()}, mesh_dim_names={names}{", preserve_rank_order=True" * preserves})'
    return _Part((f"part = root = {made}",), names, ranks[None])


def _write(use: str, step: str, dims: str, shape: tuple[int, ...], order: str, preserves: bool) -> Written | None:
    root = _root(shape, order, preserves)
    names = tuple(name for name in root.names if name in dims)
    keeps_order = preserves or bool((root.copies.flatten().diff() > 0).all())
    if not names or (not keeps_order and (_USES[use].needs_order or step == "from groups")):
        return None
    part = _beside_the_rest(root, names) if step == _BESIDE else _STEPS[step](root.sliced(names))
    if part is None:
        return None
    body, twin = _USES[use].body, _twin(_USES[use], part)
    inputs = {"a": torch.arange(2.0 * part.copies[0].numel())} if "a" in names_in("\n".join(body)) else {}
    title = use if keeps_order else f"{use}, ranks in another order"
    program = Program(inputs=inputs, body=(*part.lines, *body), twin=twin, title=title, in_rule=(0, 0))
    world = Mesh((math.prod(shape),))
    return program, world, [common.plain(world)] * len(inputs)


MESHES = Recipe(
    {
        "use": tuple(_USES),
        "step": (*_STEPS, _BESIDE),
        "dims": _SLICES,
        "shape": _SHAPES,
        "order": tuple(_ORDERS),
        "preserves": (False, True),
    },
    _write,
    planned={"order": mostly(tuple(_ORDERS), 3), "use": ("groups", "groups", "redistribute", *_USES)},
)
