"""Small training runs, each right and with one mistake: `torchrun mistakes.py NAME right|wrong`."""

import contextlib
import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WRONG = sys.argv[2] == "wrong"
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh("cpu", (RANKS,))
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, width), nn.Linear(16, 8)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(8, 8)
        self.between, self.after = torch.tanh, lambda y: y

    def forward(self, x):
        return self.head(self.dropout(self.after(self.down(self.between(self.up(self.norm(x)))))))


def own(tensor, dim=0):
    return tensor.chunk(RANKS, dim)[RANK]


def batches(part=lambda tensor: tensor):
    data = torch.Generator().manual_seed(1)
    for _ in range(2):
        yield map(part, torch.randn(2, 8, 6, 8, generator=data))


def train(model, data=None, loss=F.mse_loss, before_update=lambda: None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    for x, y in data or batches():
        loss(model(x), y).backward()
        before_update()
        optimizer.step()
        optimizer.zero_grad()


def tensor_parallel(model, **plan):
    return parallelize_module(model, MESH, {"up": ColwiseParallel(), "down": RowwiseParallel()} | plan)


def by_hand(model):
    """As Megatron does it, on plain tensors."""
    model.up.weight, model.up.bias = (nn.Parameter(own(p.detach()).clone()) for p in model.up.parameters())
    model.down.weight, model.down.bias = nn.Parameter(own(model.down.weight.detach(), 1).clone()), None
    model.norm.register_forward_hook(lambda *call: SumsGradient.apply(call[-1]))
    model.after = Sums.apply
    return model


class Sums(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(context, grad):
        return grad


class SumsGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return Sums.apply(grad)


def fused_projection():
    model = Net(width=32)
    model.between = lambda y: F.glu(y)
    if not WRONG:  # Each rank gets its part of both halves.
        for parameter in model.up.parameters():
            parameter.data = parameter.data.unflatten(0, (2, RANKS, -1)).transpose(0, 1).flatten(0, 2)
    train(tensor_parallel(model))


def forward_not_reduced():
    model = by_hand(Net())
    if WRONG:
        model.after = lambda y: y
    train(model)


def result_not_reduced():
    model = by_hand(Net())
    model.head = nn.Identity()
    if WRONG:
        model.after = lambda y: y
    train(model)


def backward_not_reduced():
    model = by_hand(Net())
    if WRONG:
        model.norm._forward_hooks.clear()
    train(model)


def gathered_backwards():
    model = Net()
    parallelize_module(model, MESH, {"up": ColwiseParallel()})

    def gather(y):
        whole = DTensor.from_local(y, MESH, [Shard(2)]).full_tensor()
        return torch.cat(whole.chunk(RANKS, 2)[::-1], 2) if WRONG else whole

    model.between = gather
    train(model)


def share_called_an_average():
    model = by_hand(Net())
    model.after = lambda y: DTensor.from_local(y, MESH, [Partial("avg" if WRONG else "sum")]).full_tensor()
    train(model)


def local_gradient():
    model = tensor_parallel(Net())
    model.gate = nn.Parameter(distribute_tensor(torch.ones(1), MESH, [Replicate()]))
    model.between = lambda y: y.tanh() * model.gate.to_local(grad_placements=None if WRONG else [Partial()])
    train(model)


def replicas_seeded_apart():
    torch.manual_seed(RANK if WRONG else 0)
    train(tensor_parallel(Net()))


def shards_seeded_alike():
    model = by_hand(Net())
    if WRONG:
        nn.init.normal_(model.up.weight, std=0.2)
    train(model)


def shards_for_their_own_fan_in():
    model = by_hand(Net())
    model.extra = nn.Linear(64 // RANKS if WRONG else 64, 64, bias=False)
    if WRONG:
        torch.manual_seed(RANK)
        model.extra.reset_parameters()
    else:
        model.extra.weight = nn.Parameter(own(model.extra.weight.detach(), 1).clone())
    model.between = lambda y: y * Sums.apply(model.extra.weight.square().sum())
    model.extra.requires_grad_(False)
    train(model)


def dropout_seeded_apart():
    model = tensor_parallel(Net(dropout=0.5))
    torch.manual_seed(RANK if WRONG else 0)
    train(model)


def replicas_get_other_data():
    train(tensor_parallel(Net()), batches(lambda tensor: tensor.roll(RANK * WRONG, 0)))


def every_rank_gets_the_first_part():
    train(DistributedDataParallel(Net()), batches(lambda tensor: tensor.chunk(RANKS)[0 if WRONG else RANK]))


def loss_summed_then_averaged():
    def loss(y, wanted):
        return F.mse_loss(y, wanted, reduction="sum") * (1 if WRONG else RANKS)

    train(DistributedDataParallel(Net()), batches(lambda tensor: tensor[RANK::RANKS]), loss)


def clipped_by_the_local_norm():
    model = fully_shard(Net(), mesh=MESH)

    def clip():
        local = [parameter.grad.to_local() for parameter in model.parameters()]
        norm = torch.stack([grad.square().sum() for grad in local]).sum()
        torch._foreach_div_(local, (norm if WRONG else Sums.apply(norm)).sqrt())

    train(model, batches(own), before_update=clip)


def sequence_parallel_norm():
    """The clipping makes every other gradient wrong too."""
    model = Net()
    tensor_parallel(model, up=ColwiseParallel(input_layouts=Shard(1)))

    def reduce_and_clip():
        for parameter in () if WRONG else model.norm.parameters():
            dist.all_reduce(parameter.grad)
        grads = [p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for p in model.parameters()]
        norm = float(torch.nn.utils.get_total_norm(grads))
        for parameter in model.parameters():
            parameter.grad /= norm

    data = ((own(x, 1), y) for x, y in batches())
    train(model, data, before_update=reduce_and_clip)


def accumulated_without_a_sync():
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches(own):
        parts = list(zip(x.split(2), y.split(2), strict=True))
        for index, (part, wanted) in enumerate(parts, 1):
            with model.no_sync() if WRONG or index < len(parts) else contextlib.nullcontext():
                (F.mse_loss(model(part), wanted) / len(parts)).backward()
        optimizer.step()
        optimizer.zero_grad()


def batch_statistics():
    model = Net()
    model.norm = nn.BatchNorm1d(6).train(WRONG)
    train(DistributedDataParallel(model), batches(own))


def rate_scaled():
    model = DistributedDataParallel(Net())
    rate = 0.01 * (RANKS if WRONG else 1)
    train(model, batches(own), optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=rate))


def updated_by_hand():
    model = Net()
    for x, y in batches(own):
        F.mse_loss(checkpoint(model, x, use_reentrant=False), y).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * Sums.apply(parameter.grad) / (1 if WRONG else RANKS)
            parameter.grad = None
        if RANK == 0:
            with torch.no_grad():
                model(torch.ones(3, 8))


def mixed_precision_on_several_ranks_only():
    model = Net()
    if RANKS > 1:
        fully_shard(model, mesh=MESH, mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32))
    train(model, batches(own), lambda y, wanted: F.mse_loss(y, wanted) / (RANKS if WRONG else 1))


def experts_numbered_from_zero():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            experts = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)]
            first = 0 if WRONG else RANK * 4 // RANKS
            self.experts = nn.ModuleList(experts[first : first + 4 // RANKS])

        def forward(self, x):
            return Sums.apply(sum(expert(x) for expert in self.experts))

    train(Experts())


def no_module():
    weight = torch.randn(8, 8, requires_grad=True)

    def reduce():
        weight.grad = Sums.apply(weight.grad) / (1 if WRONG else RANKS)

    train(lambda x: x @ weight, batches(own), before_update=reduce, optimizer=torch.optim.SGD([weight], lr=0.1))


def a_loader_that_never_ends():
    model = torch.compile(DistributedDataParallel(Net()))
    data = TensorDataset(*torch.randn(2, 32, 6, 8))
    loader = DataLoader(data, 8 // RANKS, sampler=DistributedSampler(data), num_workers=1)
    calls = itertools.count()

    def loss(y, wanted):
        return F.mse_loss(y, wanted) * (RANKS if WRONG and next(calls) == 3 else 1)

    train(model, itertools.cycle(loader), loss)


def padded_vocabulary():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11, bias=False))
    model[1].weight = nn.Parameter(own(F.pad(model[1].weight.detach(), (0, 0, 0, -11 % RANKS))).clone())
    model[0].register_forward_hook(lambda *call: SumsGradient.apply(call[-1]))

    def loss(logits, wanted):
        whole = DTensor.from_local(logits, MESH, [Shard(1)]).full_tensor()
        return F.cross_entropy(whole if WRONG else whole[:, :11], wanted)

    train(model, list(torch.randint(11, (2, 2, 20))), loss)


def uneven_logits_and_tied_weights():
    model = nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 11, bias=False))
    model[1].weight = model[0].weight
    if RANKS > 1:
        plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(use_local_output=False)}
        parallelize_module(model, MESH, plan)
        if not WRONG:
            model[1].weight = model[0].weight
    with loss_parallel():
        train(model, list(torch.randint(11, (2, 2, 20))), F.cross_entropy)


def positions_of_a_zigzag():
    class Positioned(Net):
        def forward(self, x, positions):
            return super().forward(x + (positions[:, None] * torch.arange(8)).sin())

    model, order = (
        DistributedDataParallel(Positioned()),
        own(torch.tensor([0, 1, 5, 2, 3, 4] if RANKS > 1 else range(6))),
    )
    positions = (torch.arange(len(order)) if WRONG else order).float()
    data = batches(lambda tensor: tensor[:, order])
    train(lambda x: model(x, positions), data, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))


def labels_shifted_in_each_piece():
    class WithItsLoss(Net):
        def forward(self, x, labels):
            return F.mse_loss(super().forward(x), labels)

    model = DistributedDataParallel(WithItsLoss())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, _ in batches():
        model(own(x, 1), labels=own(x, 1).roll(-1, 1) if WRONG else own(x.roll(-1, 1), 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def routed_in_bfloat16():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.router = tensor_parallel(Net()), nn.Linear(8, 3)
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(3))

        def forward(self, x):
            x = self.net(x).flatten(0, 1)
            weights, chosen = self.router(x - x.mean(0)).softmax(-1).max(-1)
            y = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                y[chosen == number] = expert(x[chosen == number]) * weights[chosen == number, None]
            return y.view(8, 6, 8)

    model = Routed().bfloat16()
    if WRONG:
        model.net.after = Sums.apply
    train(model, batches(lambda tensor: tensor.bfloat16()))


def diluted_in_bfloat16():
    model = tensor_parallel(Net()).bfloat16()
    model.down.register_forward_hook(lambda _, __, y: y * (RANKS if WRONG else 1))
    model.after = lambda y: 1 + y / 100
    train(model, batches(lambda tensor: tensor.bfloat16()))


def pipeline():
    layers = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)]
    model = nn.Sequential(*layers[RANK * 4 // RANKS :][: 4 // RANKS])
    stage = PipelineStage(model, RANK, RANKS, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, F.mse_loss, scale_grads=not (WRONG and RANKS > 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in itertools.cycle(map(tuple, batches())):
        schedule.step(*[x] * (RANK == 0), target=y if RANK == RANKS - 1 else None)
        optimizer.step()
        optimizer.zero_grad()


def sharded_optimizer_by_hand():
    model = Net()
    flat = nn.Parameter(own(nn.utils.parameters_to_vector(model.parameters()).detach()).clone())
    optimizer = torch.optim.Adam([flat], lr=0.01)
    for x, y in batches(own):
        F.mse_loss(model(x), y).backward()
        grad = nn.utils.parameters_to_vector(parameter.grad for parameter in model.parameters())
        flat.grad = own(Sums.apply(grad) / RANKS)
        optimizer.step()
        pieces = [torch.empty_like(flat) for _ in range(RANKS)]
        dist.all_gather(pieces, flat.detach())
        nn.utils.vector_to_parameters(torch.cat(pieces[::-1] if WRONG else pieces), model.parameters())
        model.zero_grad()


def only_a_backward():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = nn.Sequential(layer, nn.Linear(8, 8), nn.BatchNorm1d(6).eval())
    x, y = next(batches(own))
    F.mse_loss((model if WRONG else fully_shard(model, mesh=MESH))(x), y).backward()


def bias_on_every_rank_in_inference():
    model = by_hand(Net())
    model.down.bias = nn.Parameter(torch.ones(8) / (1 if WRONG else RANKS))
    with torch.inference_mode():
        model(torch.randn(4, 8))


def hidden_by_a_linear_loss():
    model = tensor_parallel(Net())
    model.head = nn.Identity()
    model.after = lambda y: y + (RANKS if WRONG else 1)
    model(torch.randn(4, 8)).sum().backward()


def lost_in_bfloat16():
    model = tensor_parallel(Net()).bfloat16()
    model.down.register_forward_hook(lambda _, __, y: y + RANKS)
    model.after = lambda y: 1 + y / 4096
    train(model, batches(lambda tensor: tensor.bfloat16()))


def a_share_in_inference():
    model = by_hand(Net())
    model.head, model.after = nn.Identity(), lambda y: y
    with torch.no_grad():
        model(torch.randn(4, 8))


def needs_two_ranks():
    train(parallelize_module(Net(), init_device_mesh("cpu", (2,)), {}))


def a_batch_for_each_rank():
    model = Net() if WRONG else DistributedDataParallel(Net())
    torch.manual_seed(RANK)
    train(model, list(torch.randn(2, 2, 4, 6, 8)))


def dropout_on_pieces():
    train(fully_shard(Net(dropout=0.5), mesh=MESH), batches(own))


def shards_drawn_apart():
    model = by_hand(Net())
    torch.manual_seed(RANK + RANKS)
    nn.init.normal_(model.up.weight)
    train(model)


def never_the_same_twice():
    torch.seed()
    train(DistributedDataParallel(Net()), batches(own))


globals()[sys.argv[1]]()
dist.destroy_process_group()
