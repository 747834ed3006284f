"""`redistribute` and `full_tensor`: from any placement to any other, checked on each rank's piece."""

from typing import Any

import torch

from shardbot_validator.cases import layouts
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import has_pieces, numbers, piece, placed
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import SUM, Mesh, Placements, as_source

_TARGETS = (
    *common.SHARDED[1:],
    common.SHARDED[0],
    "R R P(sum)",
    "R P(sum) S(0)",
    "P(sum) P(sum) P(sum)",
    *common.STRIDED[:2],
)


def can_move(source: Placements, target: Placements) -> bool:
    """The public API makes a pending reduction only out of a shard."""
    return all(
        not to.is_partial or to == of or (of.kind == "S" and to == SUM) for of, to in zip(source, target, strict=True)
    )


def _write(
    mesh: Mesh, source: str, target: str | None, shape: tuple[int, ...], dtype: Any, layout: str, manner: str
) -> Written | None:
    whole = numbers(shape, dtype)
    start, end = placed(source, mesh, whole), placed(target or "R R R", mesh, whole)
    if not (start and end and can_move(start, end) and layouts.fits(layout, whole)):
        return None
    if mesh.ndim > 2 and any(placement.kind == "SS" for placement in start + end):
        return None  # DTensor searches a graph for these, which takes seconds on three dims.
    laid_out = {} if layout == "contiguous" else {"a": layout}
    if target is None:
        body, twin = ("return a.full_tensor()",), ("return a",)
        return Program(inputs={"a": whole}, body=body, twin=twin, layouts=laid_out, title="full_tensor"), mesh, [start]
    spelled = common.from_the_end(end, whole.ndim) if manner == "negative dims" else end
    moved = f"b = a.redistribute(mesh, {as_source(spelled)}{', async_op=True' * (manner == 'async')})"
    results = {"b": "a", "a": "a"}  # The source must be left as it was.
    results |= {"b.to_local()": piece("a", shape, end, mesh)} if has_pieces(shape, end, mesh) else {}
    program = Program(
        inputs={"a": whole},
        body=(moved, f"return {', '.join(results)}"),
        twin=(f"return {', '.join(results.values())}",),
        layouts=laid_out,
        in_rule=(1, 1),
    )
    return program, mesh, [start]


REDISTRIBUTE = Recipe(
    {
        "mesh": common.MESHES,
        "source": (*common.SHARDED, *common.PENDING, *common.STRIDED),
        "target": (None, *_TARGETS),
        "shape": common.SHAPES,
        "dtype": (torch.float32, torch.int64, torch.bfloat16, torch.bool),
        "layout": ("contiguous", "transposed", "sliced"),
        "manner": ("plain", "async", "negative dims"),
    },
    _write,
    # Every DTensor is gathered in the end, so a third of the plan does that.
    planned={
        "target": (*[None] * 6, *_TARGETS),
        "mesh": (*common.MESHES, Mesh((2, 2)), Mesh((2, 2), "flattened")),
        "dtype": (*[torch.float32] * 3, torch.int64, torch.bfloat16, torch.bool),
    },
)
