"""Trains a small transformer under torchrun, with tensor and sequence parallelism over --tp ranks.

FSDP2 shards the parameters over the rest, so four ranks make a mesh of 2 x 2 by default.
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
    is_mistaken = False

    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.second, self.dropout = nn.RMSNorm(WIDTH), nn.Dropout(OPTIONS.dropout)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.first(x)))
        hidden = F.gelu(self.up(self.second(x)))
        if self.is_mistaken:  # Each rank takes the mean of its own features only.
            local = hidden.to_local()
            hidden = DTensor.from_local(local - local.mean(-1, keepdim=True), hidden.device_mesh, hidden.placements)
        return x + self.down(hidden)


def shard_tensors(model, blocks, mesh):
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


def parallel_model(mesh, dtype):
    blocks = [Block() for _ in range(LAYERS)]
    blocks[-1].is_mistaken = OPTIONS.mistake == "local-mean"
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)).to(dtype)
    if OPTIONS.tp > 1:
        shard_tensors(model, blocks, mesh)
    for module in (*blocks, model) if mesh["dp"].size() > 1 else ():
        fully_shard(module, mesh=mesh["dp"])
    return model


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
    data = torch.Generator().manual_seed(1)
    for _ in range(steps):
        words = torch.randint(WORDS, (BATCH, LENGTH + 1), generator=data)
        words = words.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()]
        logits, wanted = model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten()
        if OPTIONS.tp > 1:
            wanted = DTensor.from_local(wanted, mesh["tp"], [Replicate()])
        loss = F.cross_entropy(logits, wanted)
        (loss / dist.get_world_size() if OPTIONS.mistake == "loss-scale" else loss).backward()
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
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--mistake", choices=["local-mean", "loss-scale"])
    OPTIONS = parser.parse_args()
    if OPTIONS.plant:
        plant_a_wrong_rule()
    dist.init_process_group("gloo")
    tp = min(OPTIONS.tp, dist.get_world_size())
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    started = time.process_time()
    for name in OPTIONS.dtypes.split(","):
        train(mesh, getattr(torch, name), OPTIONS.steps, **{"foreach" if name == "float32" else "fused": True})
    print(f"trained in {time.process_time() - started:.2f} CPU s")
    dist.destroy_process_group()
