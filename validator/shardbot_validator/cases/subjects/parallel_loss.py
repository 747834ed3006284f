"""`loss_parallel`: the loss and its gradient, with the classes sharded, equal the plain ones."""

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import keywords, numbers
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, R, shard

_IGNORED = 1


def _write(
    function: str,
    mesh: Mesh,
    shape: tuple[int, ...],
    reduction: str,
    weighted: bool,
    ignoring: bool,
    shards_batch: bool,
    plain_target: bool,
) -> Written | None:
    classes = min(1, len(shape) - 1)
    shards_batch = shards_batch and mesh.ndim > 1 and len(shape) > 1
    if mesh.ndim > 1 and reduction == "mean":
        return None
    if (mesh.shape[-1] - 1) * -(-shape[classes] // mesh.shape[-1]) >= shape[classes]:
        return None  # A rank with no class skips a collective, and the others wait for it forever.
    outer = (shard(0) if shards_batch else R,) * (mesh.ndim - 1)
    inputs, placements = {"a": numbers(shape) / 8}, [(*outer, shard(classes))]
    if function == "log_softmax":
        result, inputs["g"] = f"a.log_softmax({classes})", numbers(shape, seed=1)
        placements *= 2
        gradient = "torch.autograd.grad(b, a, g)"
    else:
        target_shape = shape[:classes] + shape[classes + 1 :]
        inputs["target"] = (numbers(target_shape, torch.int64) + 2 * (len(shape) == 1)) % shape[classes]
        placements.append(common.plain(mesh) if plain_target and not shards_batch else (*outer, R))
        if weighted:
            inputs["weight"] = numbers((shape[classes],)) / 4
            placements.append(common.plain(mesh))
        options = keywords(reduction=repr(reduction), ignore_index=_IGNORED if ignoring else None)
        result = f"nn.functional.cross_entropy({', '.join(inputs)}{options})"
        gradient = f"torch.autograd.grad({'b.sum()' if reduction == 'none' else 'b * 2'}, a)"
    lines = (f"b = {result}", f"return b, *{gradient}")
    program = Program(
        inputs=inputs,
        body=("a.requires_grad_()", "with loss_parallel():", *(f"    {line}" for line in lines)),
        twin=("a.requires_grad_()", *lines),
        title=function,
        in_rule=(1, 1),
    )
    return program, mesh, placements


LOSS_PARALLEL = Recipe(
    {
        "function": ("cross_entropy", "log_softmax"),
        "mesh": common.SMALL_MESHES[:3],
        "shape": ((4, 4), (6, 5), (6,), (2, 6, 3), (2, 4, 2, 2)),
        "reduction": ("mean", "sum", "none"),
        "weighted": (False, True),
        "ignoring": (False, True),
        "shards_batch": (False, True),
        "plain_target": (True, False),
    },
    _write,
)
