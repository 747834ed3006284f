"""The ways to make a DTensor: `distribute_tensor`, `from_local` and the factories."""

from typing import Any

import torch

from shardbot_validator.cases import layouts
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import has_pieces, is_even, keywords, numbers, piece, placed, plain
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, Placements, R, as_source

_LAYOUTS = ("contiguous", "transposed", "sliced")
_PATTERNS = (*common.SHARDED, *common.PENDING[:1], *common.PENDING[3:], *common.STRIDED[:2])
_DIFFERENT = "a + 100 * rank"


def _made(title: str, lines: list[str], whole: str, tensor: Any, placements: Placements, mesh: Mesh) -> Written:
    """`lines` make the DTensor `b`, which must equal the plain expression `whole`."""
    results = {"b": "b"}
    results |= (
        {"b.to_local()": piece("b", tensor.shape, placements, mesh)}
        if has_pieces(tensor.shape, placements, mesh)
        else {}
    )
    inputs = {"a": tensor} if "a" in whole.split() else {}
    program = Program(
        inputs=inputs,
        body=(*lines, f"return {', '.join(results)}"),
        twin=(f"b = {whole}", f"return {', '.join(results.values())}"),
        title=title,
        in_rule=(1, 1),
    )
    return program, mesh, [plain(mesh)] * len(inputs)


def _distribute(
    mesh: Mesh, pattern: str, shape: tuple[int, ...], source_rank: int | None, layout: str, manner: str
) -> Written | None:
    whole = numbers(shape)
    placements = placed(pattern, mesh, whole)
    if not (placements and layouts.fits(layout, whole)):
        return None
    spelled = common.from_the_end(placements, whole.ndim) if manner == "negative dims" else placements
    stated = "" if manner == "defaults" and set(placements) == {R} else f", {as_source(spelled)}"
    # The source is the rank at that position on every mesh dim. With none, the ranks must hold the same.
    position = (source_rank or 0) * (1 + mesh.shape[-1] * (mesh.ndim - 1))
    laid_out = layouts.LAYOUTS[layout].format("mine")
    lines = [
        f"mine = {'a' if source_rank is None else _DIFFERENT}",
        f"b = distribute_tensor({laid_out}, mesh{stated}, src_data_rank={source_rank})",
        *([f"b = distribute_tensor(b, mesh{stated})"] if manner == "twice" else []),
    ]
    return _made("", lines, f"a + {100 * position}", whole, placements, mesh)


def _from_local(mesh: Mesh, pattern: str, shape: tuple[int, ...], manner: str, layout: str) -> Written | None:
    whole = numbers(shape)
    placements = placed(pattern, mesh, whole)
    if not (placements and layouts.fits(layout, whole) and has_pieces(shape, placements, mesh)):
        return None
    is_given = manner == "shape given" or not is_even(shape, placements, mesh)
    spelled = common.from_the_end(placements, whole.ndim) if manner == "negative dims" else placements
    lay_out = layouts.LAYOUTS[layout].format
    local = piece("a", shape, placements, mesh)
    if manner == "checked" and set(placements) == {R}:  # The check takes the first rank's replica.
        local = _DIFFERENT
    options = keywords(
        run_check=True if manner == "checked" else None,
        shape="a.shape" if is_given else None,
        stride=f"{lay_out('a')}.stride()" if is_given else None,
    )
    lines = [
        f"mine = ({local}).contiguous()",
        f"b = DTensor.from_local({lay_out('mine')}, mesh, {as_source(spelled)}{options})",
    ]
    return _made("", lines, "a", whole, placements, mesh)


_FACTORIES = {
    "ones": "{shape}",
    "full": "{shape}, 3",
    "zeros": "{shape}",
    "linspace": "-2, 5, {length}",
    "logspace": "0, 2, {length}, 2",
    "empty": "{shape}",
}


def _factory(factory: str, mesh: Mesh, pattern: str, shape: tuple[int, ...], dtype: Any) -> Written | None:
    arguments = _FACTORIES[factory].format(shape=shape, length=shape[0]) + keywords(dtype=dtype)
    whole = numbers(shape[:1] if "length" in _FACTORIES[factory] else shape)
    placements = placed(pattern, mesh, whole)
    if not placements or (dtype == torch.int64 and "length" in _FACTORIES[factory]):
        return None
    made = f"b = tensor.{factory}({arguments}, device_mesh=mesh, placements={as_source(placements)})"
    fill = ".fill_(1)" if factory == "empty" else ""
    program, _, _ = _made(factory, [made + fill], f"torch.{factory}({arguments}){fill}", whole, placements, mesh)
    return program, mesh, []


DISTRIBUTE_TENSOR = Recipe(
    {
        "mesh": (*common.SMALL_MESHES[:3], common.SMALL_MESHES[-1]),
        "pattern": _PATTERNS,
        "shape": common.SHAPES,
        "source_rank": (0, 1, None),
        "layout": _LAYOUTS,
        "manner": ("defaults", "negative dims", "twice"),
    },
    _distribute,
)
FROM_LOCAL = Recipe(
    {
        "mesh": common.SMALL_MESHES[:3],
        "pattern": (*common.SHARDED, *common.STRIDED[:2]),
        "shape": common.SHAPES,
        "manner": ("inferred", "shape given", "checked", "negative dims"),
        "layout": _LAYOUTS,
    },
    _from_local,
)
FACTORIES = Recipe(
    {
        "factory": tuple(_FACTORIES),
        "mesh": common.MESHES,
        "pattern": (*common.SHARDED, *common.STRIDED[:1]),
        "shape": common.SHAPES,
        "dtype": (None, torch.float64, torch.int64),
    },
    _factory,
)
