"""What a DTensor tells a distributed checkpoint: the region that each rank names must be the one that it holds."""

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import has_pieces, numbers, piece, placed
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh

_ASKED = {
    "saving": ('[item] = a.__create_write_items__("a", a)', "chunk = item.tensor_data.chunk"),
    "loading": ("[chunk] = a.__create_chunk_list__()",),
}
# A strided shard is one region only where a plain shard of the same dim follows it, as with FSDP over TP.
_PATTERNS = (*common.SHARDED, "R SS(0,2) S(0)", "R SS(1,2) S(1)")


def _write(purpose: str, mesh: Mesh, pattern: str, shape: tuple[int, ...]) -> Written | None:
    whole = numbers(shape)
    placements = placed(pattern, mesh, whole)
    if not (placements and has_pieces(shape, placements, mesh)) or ("SS" in pattern and mesh.shape[-1] != 2):
        return None
    body = (
        *_ASKED[purpose],
        "region = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes))",
        "return whole[region].flatten(), a.__get_tensor_shard__(None).flatten()",
    )
    twin = (f"held = {piece('a', shape, placements, mesh)}.flatten()", "return held, held")
    program = Program(inputs={"a": whole, "whole": whole}, body=body, twin=twin, title=purpose, in_rule=(1, 0))
    return program, mesh, [placements, common.plain(mesh)]


CHECKPOINT = Recipe(
    {"purpose": tuple(_ASKED), "mesh": common.MESHES, "pattern": _PATTERNS, "shape": common.SHAPES},
    _write,
)
