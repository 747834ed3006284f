"""Random ops: replicas agree, shards differ, and the state advances. DTensor tracks this only on a GPU."""

from shardbot_validator.cases.pieces import indices
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import numbers, placed
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, as_source

_DRAWS = {
    "rand_like": "torch.rand_like(a)",
    "normal_": "a.clone().normal_()",
    "uniform_": "a.clone().uniform_()",
    "dropout": "nn.functional.dropout(a * 0 + 1, 0.5)",
    "rand": "tensor.rand(a.shape, device_mesh=mesh, placements={placements})",
    "randn": "tensor.randn(a.shape, device_mesh=mesh, placements={placements})",
}


def _write(draw: str, mesh: Mesh, pattern: str) -> Written | None:
    whole = numbers((24, 24))  # So large that two honest draws never agree.
    if not (placements := placed(pattern, mesh, whole)):
        return None
    shards = indices(tuple(whole.shape), placements, mesh.shape)
    body = (
        "torch.manual_seed(0)",
        f"first, second = ({_DRAWS[draw].format(placements=as_source(placements))} for _ in range(2))",
        "drawn = [None] * dist.get_world_size()",
        "dist.all_gather_object(drawn, first.to_local().tolist())",
        "agree = [piece == drawn[rank] for piece in drawn]",
        "return torch.tensor(agree), torch.tensor(torch.equal(first.to_local(), second.to_local()))",
    )
    are_replicas = [[own == other for other in shards] for own in shards]
    twin = (f"return torch.tensor({are_replicas}[rank]), torch.tensor(False)",)
    return Program(inputs={"a": whole}, body=body, twin=twin, title=draw, in_rule=(1, 0)), mesh, [placements]


RANDOM = Recipe({"draw": tuple(_DRAWS), "mesh": common.SMALL_MESHES[:3], "pattern": common.SHARDED}, _write)
