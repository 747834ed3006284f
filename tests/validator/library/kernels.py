"""A library's ops and rules, as `--load` meets them. Those whose names start with `bad` are wrong."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor._ops.single_dim_strategy import _ShardingPlaceholder, register_single_dim_strategy
from torch.distributed.tensor.experimental import register_sharding

R, P = Replicate(), Partial()


@torch.library.custom_op("kernels::dequantize", mutates_args=())
def dequantize(codes: Tensor, scales: Tensor, *, group: int) -> Tensor:
    return (codes.unflatten(1, (scales.shape[1], group)) * scales[..., None]).flatten(1)


dequantize.register_fake(lambda codes, scales, *, group: torch.empty_like(codes, dtype=scales.dtype))


@register_sharding(torch.ops.kernels.dequantize.default)
def dequantize_rules(codes, scales, *, group):
    return [([R], [R, R]), ([Shard(0)], [Shard(0), Shard(0)]), ([P], [R, P])]


@torch.library.custom_op("kernels::bad_lookup", mutates_args=())
def bad_lookup(table: Tensor, rows: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return rows + 1, table[rows] + (0 if bias is None else bias)


bad_lookup.register_fake(lambda t, rows, bias=None: (torch.empty_like(rows), t.new_empty(*rows.shape, t.shape[1])))


@register_sharding(torch.ops.kernels.bad_lookup.default)
def adds_the_bias_on_each_rank(table, rows, bias=None):
    last = [] if bias is None else [R]
    return [([R, R], [R, R, *last]), ([R, P], [P, R, *last])]


@torch.library.custom_op("kernels::decay_", mutates_args=("x",))
def decay_(x: Tensor, rate: float) -> None:
    x.mul_(rate)


@register_sharding(torch.ops.kernels.decay_.default)
def decay_rules(x, rate):
    return [([], [placement, None]) for placement in (R, P, *map(Shard, range(x.ndim)))]


@torch.library.custom_op("kernels::bad_norm", mutates_args=())
def bad_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


bad_norm.register_fake(lambda x, *rest: torch.empty_like(x))


@register_single_dim_strategy(torch.ops.kernels.bad_norm.default, schema_info=RuntimeSchemaInfo(2))
def shards_the_normalised_dim(op, args, kwargs):
    last = _ShardingPlaceholder(len(args[0].shape) - 1)
    return [[last, last, _ShardingPlaceholder(0)]]


DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs.pop(torch.ops.aten.cumsum.default, None)


@register_sharding(torch.ops.aten.cumsum.default)
def forgets_negative_dims(x, dim, dtype=None):
    return [([own], [own, None]) for own in (R, *(Shard(at) for at in range(x.ndim) if at != dim))]


def examples():
    dequantize(torch.randint(-8, 8, (512, 1024), dtype=torch.int8), torch.rand(512, 8), group=128)
    bad_lookup(torch.randn(50257, 64, dtype=torch.bfloat16), torch.randint(50257, (2, 77)))
    decay_(torch.ones(256, 256), 0.9)
