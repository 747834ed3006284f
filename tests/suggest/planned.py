"""Plans made from a few written calls, so that no test waits for OpInfo."""

import functools

import torch

from shardbot_validator.cases import planning
from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.checks.missing.search import general_rules, missing_rules
from shardbot_validator.internals.ops import overload
from shardbot_validator.protocol.scope import PROFILES, Scope


def floats(*shape):
    order = torch.randperm(torch.Size(shape).numel(), generator=torch.Generator().manual_seed(sum(shape)))
    return ((order - 7.5) / 4).reshape(shape)


def indices(below, *shape):
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(0))


def _pooling(*shape):
    pooled, places = torch.ops.aten.max_pool2d_with_indices(whole := floats(*shape), [2, 2], [2, 2])
    settings = {"kernel_size": [2, 2], "stride": [2, 2], "padding": [0, 0], "dilation": [1, 1], "ceil_mode": False}
    return {"grad_output": floats(*pooled.shape), "self": whole, **settings, "indices": places}


CALLS = {
    "aten.scatter_reduce.two": [
        {"self": floats(*shape), "dim": 0, "index": indices(2, *shape), "src": floats(*shape) + 1, "reduce": reduce}
        for shape, reduce in [((4, 6), "sum"), ((3, 4, 2), "amax"), ((4, 4), "prod")]
    ],
    "aten.amin.default": [{"self": floats(4, 6), "dim": [1]}, {"self": floats(2, 4, 3), "dim": [0]}],
    "aten.mean.dim": [{"self": floats(4, 6), "dim": [1]}, {"self": floats(2, 4, 3), "dim": [0]}],
    "aten.cumsum.default": [{"self": floats(4, 6), "dim": 1}, {"self": floats(2, 4, 3), "dim": 0}],
    "aten.add.Tensor": [{"self": floats(4, 6), "other": floats(6)}, {"self": floats(2, 4), "other": floats(2, 4)}],
    "aten.searchsorted.Tensor": [{"sorted_sequence": torch.arange(-2.0, 4), "self": floats(4, 6)}],
    "aten.max_pool2d_with_indices_backward.default": [_pooling(2, 2, 4, 4), _pooling(4, 3, 4, 6)],
}


@functools.cache
def plan(op, profile="default"):
    recorded = [Call(overload(op), given).json for given in CALLS[op]]
    return planning.plan({op: 360}, {op: recorded}, Scope(profile=PROFILES[profile]), "cpu")[op].cases


@functools.cache
def missing(op, profile="default"):
    """As if DTensor had no rule for the op."""
    cases = plan(op, profile)
    return missing_rules(cases, [case["id"] for case in cases.cases], Scope(profile=PROFILES[profile]))


@functools.cache
def found(op):
    return general_rules(plan(op), None, Scope())
