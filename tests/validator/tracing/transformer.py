"""Trains a small transformer with tensor and sequence parallelism, under torchrun.

With four ranks the mesh is 2 x 2, and FSDP shards the parameters over its first dim.
"""

import argparse
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

WORDS, WIDTH, HEAD, LENGTH, BATCH, LAYERS = 96, 64, 16, 32, 4, 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (linear(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        weights = (q @ k.mT / HEAD**0.5).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.second, self.dropout = nn.RMSNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.first(x)))
        return x + self.down(F.gelu(self.up(self.second(x))))


def parallel_model(mesh, dtype):
    blocks = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)).to(dtype)
    kept = {"use_local_output": False}
    gather = {"input_layouts": Shard(1), "desired_input_layouts": Replicate()}
    for block in blocks:
        plan = {name: SequenceParallel() for name in ("first", "second")}
        plan |= {f"attention.{name}": ColwiseParallel(**kept) for name in "qkv"}
        plan |= {name: RowwiseParallel(output_layouts=Shard(1), **kept) for name in ("attention.out", "down")}
        plan |= {"attention": PrepareModuleInput(**gather), "up": ColwiseParallel(input_layouts=Shard(1), **kept)}
        parallelize_module(block, mesh["tp"], plan)
    ends = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), **kept),
        str(LAYERS + 1): SequenceParallel(),
        str(LAYERS + 2): ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate(), **kept),
    }
    parallelize_module(model, mesh["tp"], ends)
    return fully_shard(model, mesh=mesh["dp"]) if mesh["dp"].size() > 1 else model


def plant_a_wrong_rule():
    op = torch.ops.aten._softmax_backward_data.default
    DTensor._op_dispatcher.sharding_propagator.op_single_dim_strategy_funcs.pop(op, None)

    @register_sharding(torch.ops.aten._softmax_backward_data.default)
    def shards_the_softmax_dim(grad, output, dim, dtype):
        last = Shard(grad.ndim - 1)
        return [([last], [last, last, None, None])]


def train(mesh, dtype, steps, **optimizer_options):
    torch.manual_seed(0)
    model = parallel_model(mesh, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), **optimizer_options)
    torch.manual_seed(mesh["dp"].get_local_rank())
    for _ in range(steps):
        words = torch.randint(WORDS, (BATCH, LENGTH + 1))
        wanted = DTensor.from_local(words[:, 1:].flatten(), mesh["tp"], [Replicate()])
        loss = F.cross_entropy(model(words[:, :-1]).flatten(0, 1), wanted)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            loss.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--dtypes", default="float32,bfloat16")
    parser.add_argument("--plant", action="store_true")
    options = parser.parse_args()
    if options.plant:
        plant_a_wrong_rule()
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    started = time.process_time()
    for name in options.dtypes.split(","):
        train(mesh, getattr(torch, name), options.steps, **{"foreach" if name == "float32" else "fused": True})
    print(f"trained in {time.process_time() - started:.2f} CPU s")
    dist.destroy_process_group()
