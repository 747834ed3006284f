"""Samples for ops that OpInfo does not reach and whose schema does not say how their arguments fit together."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardbot_validator.cases.values import distinct
from shardbot_validator.protocol.names import family

Samples = Iterator[dict[str, Any]]
WORDS = {
    "reduce": ("add", "multiply", "sum", "prod", "amax", "amin", "mean"),
    "rounding_mode": ("floor", "trunc"),
    "approximate": ("tanh", "none"),
}
"""What a string argument may say, by its name. A schema does not tell."""


def _floats(*shape: int, dtype: Any = torch.float32, signed: bool = True, seed: int = 0) -> Any:
    return distinct(shape, torch.float32, random.Random(f"{shape} {seed}"), signed=signed).to(dtype)


def _optimizer() -> Samples:
    def state(seed: int, signed: bool = True) -> list[Any]:
        return [_floats(4, 6, seed=seed, signed=signed), _floats(5, seed=seed, signed=signed)]

    for amsgrad in (False, True):
        yield {
            "self": state(0),
            "grads": state(1),
            "exp_avgs": state(2),
            "exp_avg_sqs": state(3, signed=False),
            "max_exp_avg_sqs": state(4, signed=False) if amsgrad else [],
            "state_steps": [torch.tensor(1.0), torch.tensor(2.0)],
            "amsgrad": amsgrad,
            **{"lr": 0.5, "beta1": 0.5, "beta2": 0.75, "weight_decay": 0.25, "eps": 0.125, "maximize": False},
        }


def _unscale() -> Samples:
    for last in (1.0, float("inf")):
        gradients = [_floats(4, 6), torch.tensor([1.0, 2.0, 3.0, last])]
        yield {"self": gradients, "found_inf": torch.zeros(1), "inv_scale": torch.tensor([0.5])}


def _rms_norm() -> Samples:
    for shape, has_weight in itertools.product(([6], [4, 6]), (True, False)):
        weight = _floats(*shape) if has_weight else None
        yield {"input": _floats(2, 4, 6), "normalized_shape": shape, "weight": weight, "eps": 0.125}


def _batch_norm() -> Samples:
    statistics = {"running_mean": _floats(6, seed=2), "running_var": _floats(6, signed=False)}
    affine = {"weight": _floats(6), "bias": _floats(6, seed=1)}
    yield {"input": _floats(4, 6, 2), **affine, **statistics, "momentum": 0.25, "eps": 0.125}


def _scaled_mm() -> Samples:
    left, right = (_floats(32, 32, seed=seed).round().to(torch.float8_e4m3fn) for seed in range(2))
    by_row = 2.0 ** (torch.arange(32) % 3).reshape(32, 1)
    for first, second in ((torch.tensor(0.5), torch.tensor(2.0)), (by_row, by_row.reshape(1, 32) / 2)):
        yield {"self": left, "mat2": right.t(), "scale_a": first, "scale_b": second, "out_dtype": torch.float32}


def _grouped_mm() -> Samples:
    left, right = (_floats(2, 16, 16, seed=seed).round().bfloat16() for seed in range(2))
    yield {"self": left, "mat2": right}
    yield {"self": left[0], "mat2": right, "offs": torch.tensor([8, 16], dtype=torch.int32)}


def _index_put() -> Samples:
    for accumulate in (False, True):
        yield {
            "self": _floats(4, 6),
            "indices": [torch.tensor([2, 0])],
            "values": _floats(2, 6),
            "accumulate": accumulate,
        }


def _matrix_lists() -> Samples:
    yield {"self": [_floats(4, 6), _floats(2, 4)], "mat2": [_floats(6, 4), _floats(4, 5)]}


_SAMPLES: dict[str, Callable[[], Samples]] = {
    "fused_adam": _optimizer,
    "fused_adamw": _optimizer,
    "amp_foreach_non_finite_check_and_unscale": _unscale,
    "fused_rms_norm": _rms_norm,
    "native_batch_norm_legit_no_training": _batch_norm,
    "scaled_mm": _scaled_mm,
    "grouped_mm": _grouped_mm,
    "_foreach_mm": _matrix_lists,
    "index_put_impl": _index_put,
}


def samples_for(op: str) -> list[dict[str, Any]]:
    """Listed under the op's own name, or else its family's."""
    make = _SAMPLES.get(op.split(".")[1]) or _SAMPLES.get(family(op))
    return list(make()) if make else []
