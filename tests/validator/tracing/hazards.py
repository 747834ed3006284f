"""Right results that a careless comparison would call wrong or hang on, then wrong ones, and then an error."""

import subprocess
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import register_sharding
from torch.distributed.tensor.parallel import loss_parallel
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("hazards::centre", mutates_args=())
def centre(x: Tensor) -> Tensor:
    return x - x.mean(0)


@torch.library.custom_op("hazards::scale", mutates_args=())
def scale(x: Tensor) -> Tensor:
    return 2 * x


@torch.library.custom_op("hazards::scale_backward", mutates_args=())
def scale_backward(grad: Tensor) -> Tensor:
    return grad / len(grad)


@torch.library.custom_op("hazards::masked_mean", mutates_args=())
def masked_mean(x: Tensor, labels: Tensor) -> Tensor:
    return x[labels >= 0].mean()


masked_mean.register_fake(lambda x, labels: x.new_empty(()))
centre.register_fake(torch.empty_like)
scale.register_fake(torch.empty_like)
scale_backward.register_fake(torch.empty_like)
scale.register_autograd(lambda context, grad: scale_backward(grad))  # The first wrong op.
ROWS = [([Replicate()], [Replicate()]), ([Shard(0)], [Shard(0)])]


@register_sharding([torch.ops.hazards.scale.default, torch.ops.hazards.scale_backward.default])
def by_rows(x):
    return ROWS


@register_sharding(torch.ops.hazards.centre.default)
def by_rows_too(x):
    return ROWS


@register_sharding(torch.ops.hazards.masked_mean.default)
def as_a_mean_of_means(x, labels):
    return [([Partial("avg")], [Shard(0), Shard(0)])]


dist.init_process_group("gloo")
mesh, rank = init_device_mesh("cpu", (dist.get_world_size(),)), dist.get_rank()
torch.manual_seed(0)


def placed(tensor, dim=0):
    return distribute_tensor(tensor, mesh, [Replicate() if dim is None else Shard(dim)])


for dtype in (torch.float32, torch.bfloat16, torch.float16):
    long = torch.randn(100_000, dtype=dtype)
    placed(long).sum().neg().exp()
    placed(long).mean().abs()
    placed(torch.cat([long.abs(), -long.abs()]) / 8).sum().abs()
    placed(long).argmax()
    (placed(long.view(5, -1), 1) @ placed(long.view(-1, 5))).softmax(-1)
    cancelling = DTensor.from_local((long[:64] * 100 * (-1) ** rank + long[64:128]), mesh, [Partial()])
    (cancelling * 0.3).relu()
    F.dropout(placed(long[:63]), 0.5)

logits = placed(torch.randn(6, 10), 1).requires_grad_()
with loss_parallel():
    F.cross_entropy(logits, torch.arange(6)).backward()
rows = placed(torch.randn(5, 8)).requires_grad_()
checkpoint(lambda x: F.layer_norm(x, [8]).square().sum(), rows, use_reentrant=False).backward()
torch.compile(lambda x: x.cos(), fullgraph=True)(placed(torch.randn(5)))
placed(torch.zeros(400_000)).sin()
unfilled = DTensor.from_local(torch.full([3], float(rank)), mesh, [Replicate()])
unfilled.detach().clone().fill_(1)
placed(torch.ones(6, 2))[2].mul_(2).sum()  # Nothing can read the table again.
placed(torch.ones(6, 2))[:, 1].add_(2)
for number in [1, 2, 3] if rank == 0 else [1, -9, 2, 3]:  # The first rank's second call is the other's third.
    DTensor.from_local(torch.full([2], number), mesh, [Replicate()]).sign()
repeated = placed(torch.ones(2))
for _ in range(300):
    repeated.detach()
alone = placed(torch.randn(4))
if rank == 0:
    alone.tanh()

weight = placed(torch.randn(64, 32)).requires_grad_()
scale(weight).backward(placed(torch.randn(64, 32) * 1e-9))
centre(placed(torch.randn(64, 32, dtype=torch.bfloat16)))  # The second.
table = placed(torch.ones(8, 4))
table[1].zero_()  # The third.
table.full_tensor()
unfilled.exp().log1p()  # The fourth.
for step in range(40):
    labels = torch.tensor([0, 1, 2, -100 if step == 36 else 0])
    masked_mean(placed(torch.tensor([1.0, 2.0, 9.0, 4.0])), placed(labels))  # The fifth.

stray = subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=subprocess.DEVNULL)
sys.stdout.write(f"left behind {stray.pid}\n")  # One write: `print` makes several, which the ranks interleave.
dist.barrier()
if rank == 1:
    raise ValueError(sys.argv[1:])
