"""CPU kernels in plain maths, for the ops that only CUDA has one for.

A rule is Python over metadata, so with these any machine can judge it. They are source, since a repro carries them.
Each gives outputs of the shapes that CUDA's does, and rejects operands that do not fit together as CUDA's does. It
takes any float dtype and any width of head, so that a fault can shrink. Dropout is left out: only shapes are judged
under it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardbot_validator.cases.programs import FILE, namespace_for
from shardbot_validator.internals.ops import withdraw_kernels

FLASH, EFFICIENT, CUDNN = (f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn"))

_SCORES = '''
def scores(q, k, v, bias, causal, scale, diagonal):
    """Also the operands in float64, with a key head and a value head for each query head."""
    (batch, heads, length, width), group, dtype = q.shape, q.shape[1] // max(k.shape[1], 1), q.dtype
    assert q.is_floating_point() and dtype == k.dtype == v.dtype, "the dtypes differ"
    assert heads == group * k.shape[1], "the key heads do not divide the query heads"
    assert k.shape == (*v.shape[:3], width) and (len(v), v.ndim) == (batch, 4), "the shapes do not fit"
    q, k, v = q.double(), k.double().repeat_interleave(group, 1), v.double().repeat_interleave(group, 1)
    scale = max(width, 1) ** -0.5 if scale is None else scale
    s = q @ k.mT * scale
    if bias is not None:
        assert bias.dtype == dtype and bias.ndim in (2, 4), "the bias does not fit"
        s = s + bias.expand(s.shape)
    if causal:
        s = s.masked_fill(torch.ones(length, k.shape[2]).tril(diagonal) == 0, -inf)
    return s, q, k, v, scale
'''
_ATTEND = """
def attend(query, key, value, bias, causal, scale, diagonal=0):
    s, _, _, v, _ = scores(query, key, value, bias, causal, scale, diagonal)
    return (s.softmax(3) @ v).to(query.dtype), s.logsumexp(3).float()
"""
# It works from the saved output and log-sum-exp, as CUDA's kernels do. Ring attention passes those of all keys.
_DIFFERENTIATE = """
def differentiate(grad, query, key, value, bias, out, lse, causal, scale, diagonal=0):
    s, q, k, v, scale = scores(query, key, value, bias, causal, scale, diagonal)
    assert grad.shape == out.shape == (*q.shape[:3], v.shape[3]) and lse.shape == q.shape[:3], "the output does not fit"
    assert grad.dtype == out.dtype == query.dtype and lse.is_floating_point(), "the dtypes differ"
    weights, grad = (s - lse[..., None]).exp(), grad.double()
    ds = weights * (grad @ v.mT - (grad * out).sum(3, keepdim=True))
    groups = key.shape[1], q.shape[1] // max(key.shape[1], 1)
    dk, dv = (d.unflatten(1, groups).sum(2) for d in (ds.mT @ q * scale, weights.mT @ grad))
    return [d.to(query.dtype) for d in (ds @ k * scale, dk, dv, ds)]
"""

# Flash aligns its causal mask with the last key, and the others with the first.
_FLASH = """
def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    assert k.shape == v.shape and (dropout or not debug), "the widths differ, or a debug mask lacks dropout"
    out, lse = attend(q, k, v, None, causal, scale, k.shape[2] - q.shape[2])
    state, mask = torch.zeros(2, dtype=torch.uint64), q.new_zeros((*lse.shape, 128) if debug else 0)
    return out, lse, None, None, q.shape[2], k.shape[2], state, state[0].clone(), mask
"""
_FLASH_BACKWARD = """
def flash_backward(grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout, causal, seed, offset, *, scale=None):
    assert k.shape == v.shape and cum_q is None and cum_k is None, "the widths differ, or the lengths vary"
    return differentiate(grad, q, k, v, None, out, lse, causal, scale, k.shape[2] - q.shape[2])[:3]
"""
_EFFICIENT = """
def efficient(q, k, v, bias, keeps_lse, dropout=0.0, causal=False, *, scale=None):
    assert bias is None or bias.shape == (*q.shape[:3], k.shape[2]), "the bias does not fit"
    out, lse = attend(q, k, v, bias, causal, scale)
    lse = nn.functional.pad(lse, (0, -q.shape[2] % 32)) if keeps_lse else lse[..., :0]
    return out, lse, torch.tensor(0), torch.tensor(0)
"""
_EFFICIENT_BACKWARD = """
def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None):
    assert bias is None or bias.shape == (*q.shape[:3], k.shape[2]), "the bias does not fit"
    *grads, of_bias = differentiate(grad, q, k, v, bias, out, lse[..., : q.shape[2]], causal, scale)
    return *grads, of_bias if bias is not None and wanted[3] else None
"""
_CUDNN = """
def cudnn(q, k, v, bias, keeps_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, lse = attend(q, k, v, bias, causal, scale)
    lse = lse[..., None] if keeps_lse else None
    return out, lse, None, None, q.shape[2], k.shape[2], torch.tensor(0), torch.tensor(0), None
"""
_CUDNN_BACKWARD = """
def cudnn_backward(
    grad, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, dropout, causal, *, scale=None
):
    assert (max_q, max_k, cum_q, cum_k) == (q.shape[2], k.shape[2], None, None), "the lengths are not the operands'"
    return differentiate(grad, q, k, v, bias, out, lse.squeeze(3), causal, scale)[:3]
"""

_NORMALIZED_DIMS = """
def normalized_dims(x, shape, weight):
    assert x.is_floating_point() and shape and list(x.shape[-len(shape) :]) == shape, "the input does not fit"
    assert weight is None or (list(weight.shape), weight.dtype) == (shape, x.dtype), "the weight does not fit"
    return list(range(-len(shape), 0))
"""
_RMS_NORM = """
def rms_norm(x, shape, weight, eps):
    dims, wide = normalized_dims(x, shape, weight), x.to(torch.promote_types(x.dtype, torch.float32))
    rstd = (wide.square().mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd
"""
_RMS_NORM_BACKWARD = """
def rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    dims = normalized_dims(x, shape, weight)
    assert (grad.shape, grad.dtype) == (x.shape, x.dtype) and rstd.is_floating_point(), "the gradient does not fit"
    assert rstd.shape == (*x.shape[: -len(shape)], *[1] * len(shape)), "the statistics do not fit"
    normed, scaled = x.double() * rstd, grad.double() * (1 if weight is None else weight)
    of_x = (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * rstd
    of_weight = (grad * normed).sum_to_size(shape).to(x.dtype) if weight is not None and wanted[1] else None
    return of_x.to(x.dtype) if wanted[0] else None, of_weight
"""

_KERNELS = {
    FLASH: ("flash", _SCORES, _ATTEND, _FLASH),
    f"{FLASH}_backward": ("flash_backward", _SCORES, _DIFFERENTIATE, _FLASH_BACKWARD),
    EFFICIENT: ("efficient", _SCORES, _ATTEND, _EFFICIENT),
    f"{EFFICIENT}_backward": ("efficient_backward", _SCORES, _DIFFERENTIATE, _EFFICIENT_BACKWARD),
    CUDNN: ("cudnn", _SCORES, _ATTEND, _CUDNN),
    f"{CUDNN}_backward": ("cudnn_backward", _SCORES, _DIFFERENTIATE, _CUDNN_BACKWARD),
    # The CPU decomposes this one before DTensor sees it, so its rule would never run.
    "_fused_rms_norm": ("rms_norm", _NORMALIZED_DIMS, _RMS_NORM),
    "_fused_rms_norm_backward": ("rms_norm_backward", _NORMALIZED_DIMS, _RMS_NORM_BACKWARD),
}
"""For each op, the name of its kernel and the functions that make it up."""
STOOD_IN_FOR = {f"aten.{name}.default": name for name in _KERNELS}


def kernels_source(*names: str) -> str:
    """Defines and registers the kernels of these aten ops."""
    functions = dict.fromkeys(source.strip() for name in names for source in _KERNELS[name][1:])
    registering = [
        'kernels = torch.library.Library("aten", "IMPL")  # These stand in for CUDA\'s, so that no GPU is needed.',
        *(f'kernels.impl("{name}", {_KERNELS[name][0]}, "CPU", allow_override=True)' for name in names),
    ]
    return "\n\n\n".join([*functions, "\n".join(registering)])


def stand_in_source(subject: str) -> str:
    """Empty for a subject that needs none."""
    return kernels_source(STOOD_IN_FOR[subject]) if subject in STOOD_IN_FOR else ""


@contextlib.contextmanager
def standing_in(subject: str) -> Iterator[None]:
    """With the forward kernel too, which makes a backward op's calls. Other ops would decompose to one that stayed."""
    defined: dict[str, Any] = {}
    if name := STOOD_IN_FOR.get(subject):
        source = kernels_source(*dict.fromkeys([name.removesuffix("_backward"), name]))
        exec(compile(source, FILE, "exec"), defined := namespace_for(source))
    try:
        yield
    finally:
        withdraw_kernels(defined.values())
