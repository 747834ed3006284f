"""A tensor that is saved in one placement and loaded in another, through real files, comes back as it was."""

from typing import Any

import torch

from shardbot_validator.cases import layouts
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import has_pieces, numbers, placed
from shardbot_validator.cases.subjects.parallelism import indented
from shardbot_validator.cases.subjects.recipes import Recipe, Written, mostly
from shardbot_validator.protocol.placement import Mesh, as_source

_MESHES = (*common.LINES[:2], Mesh((2, 2), "flattened"), Mesh((2, 3), "flattened"))
_PARTS = ("mesh", None, 'mesh["x"]', 'mesh["y"]', "mesh._flatten()")
"""What a tensor lies on. On none, it is a plain tensor."""
_PATTERNS = (*common.SHARDED, "R SS(0,2) S(0)")
_PLANNERS = ("", ", planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)")
_EXTRAS = {
    "alone": ('{{"a": {0}}}', ['state["a"]'], ["a"]),
    "nested": (
        '{{"model": {{"a": {0}, "b": [{0} * 2]}}, "step": {1}}}',
        ['state["model"]["a"]', 'state["model"]["b"][0]', 'state["step"]'],
        ["a", "a * 2", "7"],
    ),
}


def in_a_shared_folder(lines: list[str]) -> list[str]:
    """Runs lines that name `folder`."""
    sharing = ["folders = [own]", "dist.broadcast_object_list(folders, src=0)", "[folder] = folders"]
    return ["with tempfile.TemporaryDirectory() as own:", *indented([*sharing, *lines])]


def _placed(source: str, part: str | None, pattern: str, mesh: Mesh, whole: Any) -> str | None:
    if part is None:
        return source
    if part != "mesh" and mesh.ndim == 1:
        return None
    sizes = {"mesh": mesh.shape, 'mesh["x"]': mesh.shape[:1], 'mesh["y"]': mesh.shape[1:]}.get(part, (mesh.size,))
    placements = placed(pattern, Mesh(sizes), whole)
    # A strided shard is one region only where a plain shard of the same dim follows it, as with FSDP over TP.
    if not (placements and has_pieces(whole.shape, placements, Mesh(sizes))) or ("SS" in pattern and sizes != (2, 2)):
        return None
    return f"distribute_tensor({source}, {part}, {as_source(placements)}, src_data_rank=None)"


def _write(
    extras: str,
    planner: str,
    dtype: Any,
    layout: str,
    mesh: Mesh,
    saved_on: str | None,
    loaded_on: str | None,
    saved_as: str,
    loaded_as: str,
    shape: tuple[int, ...],
) -> Written | None:
    whole, cast = numbers(shape), f".to({dtype})" if dtype else ""
    saved = _placed(layouts.LAYOUTS[layout].format("a"), saved_on, saved_as, mesh, whole)
    loaded = _placed(f"torch.zeros_like(a){cast}", loaded_on, loaded_as, mesh, whole)
    if not (saved and loaded and layouts.fits(layout, whole)):
        return None
    state, results, expected = _EXTRAS[extras]
    through_files = [
        f"dcp.save({state.format('saved', 7)}, checkpoint_id=folder{planner})",
        "dcp.load(state, checkpoint_id=folder)",
    ]
    body = (
        f"saved = {saved}",
        f"loaded = {loaded}",
        f"state = {state.format('loaded', 0)}",
        *in_a_shared_folder(through_files),
        f"return {', '.join(results)}",
    )
    twin = (*([f"a = a{cast}"] if cast else []), f"return {', '.join(expected)}")
    program = Program(inputs={"a": whole}, body=body, twin=twin, title="saved and loaded", in_rule=(0, 0))
    return program, mesh, [common.plain(mesh)]


FILES = Recipe(
    {
        "extras": tuple(_EXTRAS),
        "planner": _PLANNERS,
        "dtype": (None, torch.float64),
        "layout": ("contiguous", "transposed"),
        "mesh": _MESHES,
        "saved_on": _PARTS,
        "loaded_on": _PARTS,
        "saved_as": _PATTERNS,
        "loaded_as": _PATTERNS,
        "shape": common.SHAPES,
    },
    _write,
    planned={"saved_on": mostly(_PARTS, 4), "loaded_on": mostly(_PARTS, 4)},
    strength=2,
)
