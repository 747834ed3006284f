"""Calls of the fused attention ops, and the placements that tell their rules apart.

OpInfo has no sample of these, and their operands must fit together in too many ways for one to be varied alone.
"""

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardbot_validator.cases.covering import Covering, in_turn
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.cases.ops.choices import Choice, options_for
from shardbot_validator.cases.ops.deriving import backward_calls, forward_of
from shardbot_validator.cases.ops.programs import RANDOM_STATE, Variant
from shardbot_validator.cases.stand_ins import CUDNN, EFFICIENT, FLASH, STOOD_IN_FOR
from shardbot_validator.cases.values import generator
from shardbot_validator.internals.ops import overload, parameters
from shardbot_validator.protocol.names import is_backward
from shardbot_validator.protocol.placement import PLAIN, SUM, Placement, R, shard

_DRAWN_CALLS, _CANDIDATES = 16, 24
_BATCH, _HEADS, _SEQUENCE, _WIDTH = range(4)


class _Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    width: int
    value_width: int
    dtype: Any = torch.float32


_SIZES = (
    _Sizes(2, 4, 4, 2, 2),
    _Sizes(3, 5, 7, 2, 6),
    _Sizes(2, 6, 4, 4, 2),
    _Sizes(1, 4, 6, 2, 2),
    _Sizes(4, 1, 4, 2, 2),
    # CUDA's own kernels take only such as these.
    _Sizes(2, 4, 8, 8, 8, torch.float16),
    _Sizes(2, 8, 8, 8, 16, torch.bfloat16),
)
_HEAD_COUNTS = ((2, 2), (4, 2), (4, 1), (3, 3), (4, 4), (6, 2))
"""Of the queries, and of the keys and values."""
_BIASES = {
    FLASH: (None,),
    # It takes a bias of the full size only, which `scaled_dot_product_attention` expands for it.
    EFFICIENT: (None, "full", "expanded", "expanded over heads", "expanded over batch and heads", "expanded over rows"),
    CUDNN: (None, "full", "one batch", "one head", "one batch and head", "one row", "matrix", "expanded"),
}
_SHARED_DIMS = {"one batch": [0], "one head": [1], "one batch and head": [0, 1], "one row": [1, 2]}


def _kernel_of(op: Any) -> str:
    return STOOD_IN_FOR.get(str(op), "").removesuffix("_backward")


def is_attention(op: Any) -> bool:
    return _kernel_of(op) in _BIASES


def needs_its_own_values(op: Any) -> bool:
    """Attention's backward takes the exponential of scores less a saved sum, which other values would not fit."""
    return is_attention(op) and is_backward(str(op))


@functools.cache
def _takes_grouped_heads(kernel: str) -> bool:
    """The efficient kernel has not always done so. It does where torch expects a gradient of the keys' shape."""
    if kernel != EFFICIENT:
        return True
    q, k, rest = (torch.empty(1, heads, 1, 8, device="meta") for heads in (2, 1, 0))
    grads = overload(f"aten.{kernel}_backward.default")(q, q, k, k, None, q, rest, rest, rest, 0.0, [True] * 4)
    return bool(grads[1].shape == k.shape)


@dataclass(frozen=True)
class _Setup:
    sizes: _Sizes
    heads: tuple[int, int]
    bias: str | None
    is_causal: bool
    scale: float | None
    mode: str

    def forward(self, op: Any, rng: random.Random) -> Call:
        def values(*shape: int) -> Any:
            return (torch.randint(-16, 17, shape, generator=generator(rng)) / 8).to(self.sizes.dtype)

        (batch, queries, keys, width, value_width, _), (heads, key_heads) = self.sizes, self.heads
        if _kernel_of(op) == FLASH:  # `scaled_dot_product_attention` sends it no others.
            queries, value_width = keys if self.is_causal else queries, width
        full, shared = (batch, heads, queries, keys), _SHARED_DIMS.get(self.bias or "", ())
        bias_shape = full[2:] if self.bias == "matrix" else [1 if d in shared else n for d, n in enumerate(full)]
        given = {
            "query": values(batch, heads, queries, width),
            "key": values(batch, key_heads, keys, width),
            "value": values(batch, key_heads, keys, value_width),
            "attn_bias": values(*bias_shape) if self.bias else None,
            "compute_log_sumexp": self.mode != "inference",
            "dropout_p": 0.5 if self.mode in ("dropout", "debugging") else 0.0,
            "is_causal": self.is_causal,
            "return_debug_mask": self.mode == "debugging",
            "scale": self.scale,
        }
        return Call(op, {name: value for name, value in given.items() if name in parameters(op)})

    def layout(self, call: Call) -> tuple[int, str] | None:
        is_expanded = self.bias and self.bias.startswith("expanded")
        return (list(dict(call.named_tensors)).index("attn_bias"), str(self.bias)) if is_expanded else None


def _setups(op: Any, rng: random.Random) -> Iterator[_Setup]:
    """The plainest, and then each that adds the most pairs of choices. Values are judged only without dropout."""
    kernel = _kernel_of(op)
    heads = [counts for counts in _HEAD_COUNTS if counts[0] == counts[1] or _takes_grouped_heads(kernel)]
    biases, covering = _BIASES[kernel], Covering()
    yield _Setup(_SIZES[0], heads[0], None, True, None, "training")
    yield _Setup(_SIZES[2], heads[1], biases[1] if biases[1:] else None, False, 0.5, "training")
    if _takes_grouped_heads(kernel):  # Two ranks share these queries' heads evenly, and not the keys'.
        yield _Setup(_SIZES[0], (12, 3), None, False, None, "training")
    others = ["dropout"] if is_backward(str(op)) else ["inference", "dropout", "debugging"]
    for mode in [*["training"] * (_DRAWN_CALLS - len(others)), *others]:
        choices = (_SIZES, heads, biases, (False, True), (None, 0.5), [mode])
        drawn = (_Setup(*map(rng.choice, choices)) for _ in range(_CANDIDATES))  # type: ignore[arg-type]
        yield covering.take_best(drawn, lambda setup: list(vars(setup).items()))


def attention_variants(op: Any, rng: random.Random) -> Iterator[Variant]:
    """A backward op's calls are those that autograd makes."""
    for setup in _setups(op, rng):
        call = setup.forward(forward_of(op), rng)
        if is_backward(str(op)):
            tensors = Variant(call, layout=setup.layout(call)).tensors
            constant = "attn_bias" if _kernel_of(op) == CUDNN else ""  # It has no gradient there.
            [call] = backward_calls(op, call.with_tensors(tensors), "cpu", rng, constant)
        yield Variant(call, layout=setup.layout(call))


_GROUPS = (
    ("grad_out", "grad_out_", "query", "key", "value", "attn_bias", "out", "logsumexp"),
    ("grad_out", "grad_out_", "query", "out", "logsumexp"),
    ("key", "value"),
    ("attn_bias",),
)
"""Operands that a rule would split together: all, those of the queries' rows, those of the keys', and the bias."""
_ALONG_THE_WIDTH = (("query", "key"), ("grad_out", "grad_out_", "value", "out"))
_LINEAR = (("value",), ("grad_out", "grad_out_"), ("query",), ("attn_bias",))


def attention_choices(call: Call, rng: random.Random) -> list[Choice]:
    """By heads and by batch, and then the others. DTensor splits a replicated operand for free where a rule asks."""

    def placing(group: tuple[str, ...], placement: Placement) -> Choice:
        def one(name: str, tensor: Any) -> Placement:
            if name in RANDOM_STATE:  # As the forward op leaves them.
                return R if tensor.ndim else PLAIN
            return placement if name in group and placement in options_for(tensor) else R

        return tuple(itertools.starmap(one, call.named_tensors))

    usual = [placing(_GROUPS[0], shard(dim)) for dim in (_HEADS, _BATCH)]
    shards = [placing(group, shard(dim)) for group in _GROUPS for dim in (_BATCH, _HEADS, _SEQUENCE)]
    rare = [placing(group, shard(_WIDTH)) for group in (*_ALONG_THE_WIDTH, _GROUPS[0], _GROUPS[-1])]
    rare += [placing(group, SUM) for group in _LINEAR]
    shuffled = iter(rng.sample(shards, len(shards)))
    ordered = dict.fromkeys([*usual, *in_turn([shuffled, shuffled, rng.sample(rare, len(rare))])])
    return [choice for choice in ordered if not set(choice) <= {R, PLAIN}]
