"""Mixed precision under `fully_shard`: what is computed, accumulated and reduced in which dtype.

The model multiplies by its parameters, so each gradient is a sum of inputs. Those are chosen so that the sum is exact
in the dtype that the policy names, and not in a narrower one. No tolerance then has to allow for half precision.
"""

from typing import Any

import torch

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects.common import keywords, numbers
from shardbot_validator.cases.subjects.parallelism import Parallelism, indented
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import as_source

_SCALE = """
class Scale(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(1.1 + torch.arange(size) / 7)
        self.other = nn.Parameter(2.1 + torch.arange(size) / 7)

    def forward(self, x):
        return x * self.weight, x * self.other
"""
_SWALLOWS_ONE = {torch.bfloat16: 256, torch.float16: 2048}
_OVERFLOWS_FLOAT16 = 81920
_SYNCS = (None, "", "model.set_requires_gradient_sync(index == 1)", "model.set_requires_all_reduce(index == 1)")
_WIDE = (torch.float32, torch.float64)
_EXCEPTIONS = {
    None: (),
    "a wider parameter": (),
    "a frozen parameter": ("model.other.requires_grad_(False)",),
    "a wider gradient": ("model.other.grad_dtype = torch.float64",),
    "inputs as they are": (),
}


def _shares(kind: str, shape: tuple[int, int, int], narrow: Any) -> Any:
    if kind == "large":  # Their sum overflows, and their mean does not.
        return torch.full(shape, _OVERFLOWS_FLOAT16 / shape[1])
    if kind == "small":
        return numbers(shape) % 8 + 1
    shares = torch.ones(shape)
    shares[0, 0] = _SWALLOWS_ONE[narrow]
    return shares


def _write(
    exception: str | None,
    sync: str | None,
    parallelism: Parallelism,
    narrow: Any,
    reduce_dtype: Any,
    output_dtype: Any,
    size: int,
    shares: str,
) -> Written | None:
    ranks = parallelism.data_parallel
    fitting = {
        "small": reduce_dtype in _WIDE or ranks != 3,
        "far apart": reduce_dtype in _WIDE,
        "large": narrow == reduce_dtype == torch.float16 and sync is None and ranks in (2, 4) and not exception,
    }
    if not fitting[shares] or ("all_reduce" in (sync or "") and not parallelism.replicas):
        return None
    x = _shares(shares, (1 if sync is None else 2, ranks, size), narrow)
    policy = keywords(
        param_dtype=narrow,
        reduce_dtype=reduce_dtype,
        output_dtype=output_dtype,
        cast_forward_inputs=False if exception == "inputs as they are" else None,
        param_dtype_override_fn="lambda p: p.dtype if p[0] > 2 else None" if exception == "a wider parameter" else None,
    )
    model = [f"model = Scale({size})", *_EXCEPTIONS[exception]]
    microbatch = [*filter(None, [sync]), "ys = model(batch)", "sum(y.sum() for y in ys).backward()"]
    whole = f"DTensor.from_local(y, mesh, {as_source(parallelism.of_a_batch(0))})"
    body = (
        *model,
        f"fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy({policy[2:]}))",
        "for index, batch in enumerate(x.to_local()):",
        *indented(microbatch),
        f"return model.weight.grad, model.other.grad, *model.parameters(), *[{whole} for y in ys]",
    )
    batch = "x[-1]" if exception == "inputs as they are" else f"x[-1].to({narrow})"
    other = "model.other" if exception == "a wider parameter" else f"model.other.to({narrow})"
    other_gradient = {"a frozen parameter": "None", "a wider gradient": "gradient.double()"}.get(exception or "")
    twin = (
        *model,
        "gradient = x.sum(0).mean(0)",
        f"ys = {batch} * model.weight.to({narrow}), {batch} * {other}",
        *([f"ys = [y.to({output_dtype}) for y in ys]"] if output_dtype else []),
        f"return gradient, {other_gradient or 'gradient'}, *model.parameters(), *ys",
    )
    program = Program(inputs={"x": x}, body=body, twin=twin, prelude=_SCALE, title=parallelism.title, in_rule=(0, 0))
    return program, parallelism.mesh, [parallelism.of_a_batch(1)]


PRECISION = Recipe(
    {
        "exception": tuple(_EXCEPTIONS),
        "sync": _SYNCS,
        "parallelism": (
            *(Parallelism(shards=2), Parallelism(shards=1), Parallelism(replicas=2, shards=2)),
            *(Parallelism(shards=3), Parallelism(shards=4), Parallelism(replicas=2, shards=1)),
        ),
        "narrow": (torch.bfloat16, torch.float16),
        "reduce_dtype": (None, torch.float32, torch.float16, torch.float64),
        "output_dtype": (None, torch.float32),
        "size": (4, 5, 1),
        "shares": ("small", "far apart", "large"),
    },
    _write,
    planned={
        "exception": (None, None, *_EXCEPTIONS),
        "shares": ("small", "far apart", "far apart", *["large"] * 6),
    },
)
