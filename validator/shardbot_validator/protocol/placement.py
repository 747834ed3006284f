"""Placements and meshes as plain values."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple


class Placement(NamedTuple):
    kind: Literal["R", "S", "SS", "P", "plain"]
    dim: int = 0
    split_factor: int = 1
    reduction: str = ""

    @property
    def is_shard(self) -> bool:
        return self.kind in ("S", "SS")

    @property
    def is_partial(self) -> bool:
        return self.kind == "P"

    @property
    def source(self) -> str:
        return {
            "R": "Replicate()",
            "S": f"Shard({self.dim})",
            "SS": f"_StridedShard({self.dim}, split_factor={self.split_factor})",
            "P": f'Partial("{self.reduction}")',
        }[self.kind]

    def __str__(self) -> str:
        if self.kind == "SS":
            return f"SS({self.dim},{self.split_factor})"
        return f"S({self.dim})" if self.kind == "S" else f"P({self.reduction})" if self.kind == "P" else self.kind


Placements = tuple[Placement, ...]
"""One tensor's placement on each mesh dim."""

R = Placement("R")
PLAIN = Placement("plain")
"""Of an input that is no DTensor: every rank gets the whole of it."""


def shard(dim: int) -> Placement:
    return Placement("S", dim)


def strided(dim: int, split_factor: int = 2) -> Placement:
    return Placement("SS", dim, split_factor)


def partial(reduction: str) -> Placement:
    return Placement("P", reduction=reduction)


SUM, AVG, MAX, MIN = map(partial, ("sum", "avg", "max", "min"))


@functools.cache
def parse(text: str) -> Placements:
    """From `S(0) P(sum)`, which `as_text` writes."""
    return tuple(map(_parse_one, text.split()))


def _parse_one(text: str) -> Placement:
    if text in ("R", "plain"):
        return R if text == "R" else PLAIN
    if reduction := re.fullmatch(r"P\((\w+)\)", text):
        return partial(reduction[1])
    numbers = [int(number) for number in text[text.index("(") + 1 : -1].split(",")]
    return strided(*numbers) if text.startswith("SS") else shard(*numbers)


def as_text(placements: Placements) -> str:
    return " ".join(map(str, placements))


def as_source(placements: Sequence[Placement]) -> str:
    return f"[{', '.join(placement.source for placement in placements)}]"


@functools.cache
def label(placements: Placements) -> str:
    """As a rule shows them."""
    is_single = len(placements) == 1 or placements[0] == PLAIN
    return str(placements[0]) if is_single else f"[{', '.join(map(str, placements))}]"


def can_mix(placements: Sequence[Placement]) -> bool:
    """DTensor refuses pending reductions that do not commute."""
    reductions = {placement.reduction for placement in placements if placement.is_partial}
    return len(reductions) < 2 or reductions == {"sum", "avg"}


class Mesh(NamedTuple):
    shape: tuple[int, ...]
    kind: Literal["whole", "named", "flattened", "inner", "outer"] = "whole"
    """All but a `whole` one have dims named x, y and so on.

    A sub-mesh is the `inner` or the `outer` dims of a mesh with one more dim, of two ranks.
    """

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_sub_mesh(self) -> bool:
        return self.kind in ("inner", "outer")

    @property
    def world_size(self) -> int:
        return self.size * (2 if self.is_sub_mesh else 1)

    def position(self, rank: int) -> int:
        """Which of the mesh's pieces a rank of the world holds."""
        return rank // 2 if self.kind == "outer" else rank % self.size

    @property
    def copies(self) -> list[list[int]]:
        """The world's ranks, once for each copy of the mesh."""
        ranks = list(range(self.world_size))
        if self.kind == "outer":
            return [ranks[::2], ranks[1::2]]
        return [ranks[start : start + self.size] for start in range(0, len(ranks), self.size)]

    @property
    def position_source(self) -> str:
        return "dist.get_rank()" + {"inner": f" % {self.size}", "outer": " // 2"}.get(self.kind, "")

    @property
    def source(self) -> list[str]:
        """Lines that define `mesh`, given `DEVICE`. A sub-mesh of one dim also gets its `sibling`."""
        if self.kind == "whole":
            return [f"mesh = init_device_mesh(DEVICE, {self.shape})"]
        shape = {"inner": (2, *self.shape), "outer": (*self.shape, 2)}.get(self.kind, self.shape)
        names = tuple("xyzw"[: len(shape)])
        made = f"init_device_mesh(DEVICE, {shape}, mesh_dim_names={names})"
        if not self.is_sub_mesh:
            return [f"mesh = {made}", *(["mesh._flatten()"] if self.kind == "flattened" else [])]
        own, other = (names[1:], names[0]) if self.kind == "inner" else (names[:-1], names[-1])
        return [f"root = {made}", f"mesh, sibling = root[{', '.join(map(repr, own))}], root[{other!r}]"]
