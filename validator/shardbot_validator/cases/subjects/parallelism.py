"""The ways to spread a small model over a mesh, as source. Its linear layers are `model[0]` and `model[2]`."""

import math
from typing import NamedTuple

from shardbot_validator.protocol.placement import Mesh, Placements, R, shard

_STYLES = '{"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}'


class Parallelism(NamedTuple):
    """The sizes of the mesh's dims, outermost first. A dim of size 0 is absent."""

    replicas: int = 0
    shards: int = 0
    tensor_parallel: int = 0

    @property
    def mesh(self) -> Mesh:
        shape = tuple(size for size in self if size)
        return Mesh(shape, "named" if shape[1:] else "whole")

    @property
    def data_parallel(self) -> int:
        return math.prod(size for size in (self.replicas, self.shards) if size)

    @property
    def title(self) -> str:
        sharding = "HSDP" if self.replicas else "fully_shard"
        return f"{sharding} over tensor parallel" if self.tensor_parallel else sharding

    def of_a_batch(self, dim: int) -> Placements:
        return (shard(dim),) * (bool(self.replicas) + 1) + (R,) * bool(self.tensor_parallel)

    @property
    def data_mesh(self) -> str:
        return "mesh" if not self.tensor_parallel else 'mesh["x", "y"]' if self.replicas else 'mesh["x"]'

    @property
    def below_fsdp(self) -> list[str]:
        own = 'mesh["z"]' if self.replicas else 'mesh["y"]'
        return [parallelized(own)] if self.tensor_parallel else []


def parallelized(mesh: str) -> str:
    return f"parallelize_module(model, {mesh}, {_STYLES})"


def perceptron(widths: tuple[int, int, int], seed: int = 0) -> list[str]:
    first, last = f"nn.Linear({widths[0]}, {widths[1]})", f"nn.Linear({widths[1]}, {widths[2]})"
    return [f"torch.manual_seed({seed})", f"model = nn.Sequential({first}, nn.Tanh(), {last})"]


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
