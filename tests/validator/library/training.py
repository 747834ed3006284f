"""Ops with a backward, and ops on whole tiles, as `--load` meets them. Those whose names start with `bad` are wrong."""

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


def define(name, function, *placements, backward=None):
    """A unary op whose rule keeps each of `placements`."""

    def kernel(x: Tensor) -> Tensor:
        return function(x)

    op = torch.library.custom_op(f"training::{name}", kernel, mutates_args=())
    op.register_fake(torch.empty_like)
    if placements:
        register_sharding(op._opoverload)(lambda x: [([own], [own]) for own in placements])
    if backward:
        op.register_autograd(lambda ctx, incoming: backward(incoming))
    return op


def scaled_by_tile(x, over=(1, 3), tile=128):
    tiles = x.reshape(len(x) // tile, tile, x.shape[1] // tile, tile)
    return (tiles / tiles.abs().amax(over, keepdim=True).clamp(min=0.125)).reshape(x.shape)


bad_tiles = define("bad_tiles", lambda x: scaled_by_tile(x, over=(1, 2, 3)), R, S0, S1)
huge_tiles = define("huge_tiles", lambda x: scaled_by_tile(x, tile=640), R)

bad_sum_backward = define("bad_sum_backward", lambda x: x.flip(0).cumsum(0).flip(0), R, S0)
running_sum = define("running_sum", lambda x: x.cumsum(0), R, S1, backward=bad_sum_backward)
masked = define("masked", torch.clone, R, S0, backward=lambda incoming: incoming * torch.ones(incoming.shape))
no_formula = define("no_formula", torch.sin, R, S0)

clip, bad_clip_grad = define("clip", torch.clone, R), define("bad_clip_grad", lambda x: x.clamp(-1, 1), R, P)
no_rule = define("no_rule", torch.clone)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, settings):
        return clip(x.flatten(1)).view_as(x)

    @staticmethod
    def backward(ctx, incoming):
        return no_rule(bad_clip_grad(incoming)), None


def examples():
    bad_tiles(torch.randn(128, 128))
    huge_tiles(torch.randn(640, 640))
    for op in (running_sum, masked, no_formula):
        op(torch.randn(64, 32, requires_grad=True))
    Clip.apply(torch.randn(8, 4, 2, requires_grad=True), object())
