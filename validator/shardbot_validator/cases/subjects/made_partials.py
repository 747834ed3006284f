"""The pending reductions that only an op can leave, such as a norm's, resolved to each other placement."""

from typing import Any

import torch

from shardbot_validator.cases.ops.producers import PRODUCERS
from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, R, as_source, shard


def _write(maker: str, mesh: Mesh, target: str, shape: tuple[int, ...], dtype: Any) -> Written | None:
    producer, like = PRODUCERS[maker], common.numbers(shape, torch.bool if maker in ("any", "all") else torch.float32)
    if not (producer.accepts(like) and (end := common.placed(target, mesh, like))):
        return None
    made = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in producer.inputs(like)]
    inputs = dict(zip("ab", made, strict=False))
    result = producer.source.format(*inputs)
    body = (f"return {result}.redistribute(mesh, {as_source(end)})",)
    program = Program(inputs=inputs, body=body, twin=(f"return {result}",), title=maker, in_rule=(1, 1))
    replicated = (R,) * mesh.ndim
    return program, mesh, [(*replicated[1:], shard(0)), replicated][: len(inputs)]


MADE_PARTIALS = Recipe(
    {
        "maker": tuple(PRODUCERS),
        "mesh": (Mesh((2,)), Mesh((2, 2)), Mesh((2,), "outer")),
        "target": common.SHARDED,
        "shape": ((4,), (4, 4), (5, 3)),
        "dtype": (torch.float32, torch.float16),
    },
    _write,
)
