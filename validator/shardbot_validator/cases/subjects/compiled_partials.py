"""Norm and masked partials carry more than a reduction's name, and must keep it through `torch.compile`."""

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects.common import numbers
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh, R, shard

# Each leaves a partial from `a`, which is sharded by rows. The second differs from the first only in what it carries.
_MAKERS = {
    "2-norm": ("torch.linalg.vector_norm(a, 2, 0)", "a.sum(0)"),
    "3-norm": ("torch.linalg.vector_norm(a, 3, 0)", "torch.linalg.vector_norm(a, 2, 0)"),
    "embedding": ("nn.functional.embedding(index, a)", "nn.functional.embedding(index.flip(0), a)"),
    "gather": ("a.gather(0, index[:1])", "a.gather(0, index[1:])"),
}
_COMPILE = '@torch.compile(backend="aot_eager", fullgraph=True)'
_REDUCED = "{}.redistribute(mesh, [Replicate()])"


def _write(backward: bool, crossing: str, maker: str, rows: int) -> Written | None:
    first, second = _MAKERS[maker]
    if "norm" not in maker and crossing != "stays inside" and (backward or rows != 4):
        return None  # DTensor refuses a mask at a graph's edge. One case each is enough to see that change.
    if crossing == "comes in":  # The second call must not take the first one's graph for its own.
        body = [_COMPILE, "def f(partial):", f"    return {_REDUCED.format('partial')} * 2"]
        body.append(f"ys = [f({first}), f({second})]")
        twin = [f"ys = [{first} * 2, {second} * 2]"]
    else:
        inside = first if crossing == "goes out" else _REDUCED.format(first)
        body = [_COMPILE, "def f(a, index):", f"    return {inside}", f"ys = [{_REDUCED.format('f(a, index)')} * 2]"]
        twin = [f"ys = [{first} * 2]"]
    start = ["a.requires_grad_()"] if backward else []
    end = "return [*ys, *torch.autograd.grad(sum(y.square().sum() for y in ys), a)]" if backward else "return [*ys]"
    program = Program(
        inputs={"a": numbers((rows, 3)) / 4, "index": numbers((2, 3), torch.int64) % rows},
        body=(*start, *body, end),
        twin=(*start, *twin, end),
        title=f"{maker} {crossing}",
        in_rule=(1, 1),
    )
    return program, Mesh((2,)), [(shard(0),), (R,)]


PARTIALS = Recipe(
    {
        "backward": (False, True),
        "crossing": ("stays inside", "goes out", "comes in"),
        "maker": tuple(_MAKERS),
        "rows": (4, 5),
    },
    _write,
    strength=2,
)
