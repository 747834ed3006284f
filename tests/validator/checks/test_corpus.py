"""Kinds of bad rule, each beside its fix. A rule is a list of `"output <- inputs"`."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import Tensor
from torch.distributed.tensor.experimental import register_sharding

from shardbot_validator.cases.ops.calls import Call
from shardbot_validator.checks.judging import judge
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.checks.shrinking import shrink
from shardbot_validator.internals import dtensor
from shardbot_validator.protocol.placement import Mesh, parse
from tests.validator.written import case as placed_case
from tests.validator.written import planned

MATRIX = torch.randperm(24, generator=torch.Generator().manual_seed(0)).reshape(4, 6) - 11.5
CASES = 160


def others(x, dim):
    return [d for d in range(x.ndim) if d != dim % max(x.ndim, 1)]


def shards(dims, form="S({d}) <- S({d})"):
    return [form.format(d=d) for d in dims]


def reducing(x, dim, pending, shifted=True):
    kept = [f"S({d - (shifted and d > dim % x.ndim)}) <- S({d})" for d in others(x, dim)]
    return [*kept, *([f"P({pending}) <- S({dim % x.ndim})"] if pending and x.ndim else [])]


def scan(x: Tensor, dim: int) -> Tensor:
    return x.cumsum(dim)


def square(x: Tensor, dim: int) -> Tensor:
    return x * x


def total(x: Tensor, dim: int) -> Tensor:
    return x.sum(dim)


def average(x: Tensor, dim: int) -> Tensor:
    return x.mean(dim)


def maybe_kept(x: Tensor, dim: int, keepdim: bool) -> Tensor:
    return x.sum(dim, keepdim)


def plus(x: Tensor, dim: int, y: Tensor) -> Tensor:
    return x + y


def shifted(x: Tensor, dim: int, by: float) -> Tensor:
    return x + by


def scaled(x: Tensor, dim: int, by: float) -> Tensor:
    return x * by


def cast(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True)


def both(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    return x.cumsum(dim), x.flip(dim)


def flipped(x: Tensor, dims: list[int]) -> Tensor:
    return x.flip(dims)


def flipped_after_an_int(x: Tensor, dim: int, dims: list[int]) -> Tensor:
    return x.flip(dims)


def unflipped(x, dims):
    return shards(d for d in range(x.ndim) if d not in [own % x.ndim for own in dims])


def even(x, dim):
    return x.ndim > 0 and x.shape[dim] % x.mesh.size() == 0


def alike(x, y):
    return [d for d in range(x.ndim) if x.ndim == y.ndim and x.shape[d] == y.shape[d]]


def keeping(x, dim, keepdim):
    return reducing(x, dim, "", shifted=not keepdim)


def is_floating(x, dtype):
    return x.tensor_meta.dtype == dtype or (x.tensor_meta.dtype == torch.float32 and dtype == torch.float64)


CORPUS = {
    "a partial through a nonlinear op": (
        square,
        {},
        lambda x, dim: ["P(sum) <- P(sum)"],
        lambda x, dim: shards(range(x.ndim)),
    ),
    "the active dim stays sharded": (
        scan,
        {},
        lambda x, dim: shards(range(x.ndim)),
        lambda x, dim: shards(others(x, dim)),
    ),
    "a negative dim is not normalised": (
        scan,
        {},
        lambda x, dim: shards(d for d in range(x.ndim) if d != dim),
        lambda x, dim: shards(others(x, dim)),
    ),
    "the wrong reduction": (total, {}, lambda x, dim: reducing(x, dim, "max"), lambda x, dim: reducing(x, dim, "sum")),
    "the output dim is off by one": (
        total,
        {},
        lambda x, dim: reducing(x, dim, "", False),
        lambda x, dim: reducing(x, dim, ""),
    ),
    "uneven shards are averaged": (
        average,
        {},
        lambda x, dim: reducing(x, dim, "avg"),
        lambda x, dim: reducing(x, dim, "avg" * even(x, dim)),
    ),
    "a flag is ignored": (maybe_kept, {"keepdim": False}, lambda x, dim, keepdim: reducing(x, dim, ""), keeping),
    "a broadcast dim is sharded": (
        plus,
        {"y": MATRIX / 2},
        lambda x, dim, y: shards(range(min(x.ndim, y.ndim)), "S({d}) <- S({d}) S({d})"),
        lambda x, dim, y: shards(alike(x, y), "S({d}) <- S({d}) S({d})"),
    ),
    "a replica is added on every rank": (
        plus,
        {"y": MATRIX / 2},
        lambda *_: ["P(sum) <- P(sum) R"],
        lambda x, dim, y: [],
    ),
    "a scalar is added on every rank": (
        shifted,
        {"by": 0.0},
        lambda *_: ["P(sum) <- P(sum)"],
        # Booleans are summed by `or`, which no longer holds once adding has made them floats.
        lambda x, dim, by: ["P(sum) <- P(sum)"] * (by == 0 and x.tensor_meta.dtype != torch.bool),
    ),
    "a negative factor keeps a maximum": (
        scaled,
        {"by": 2.0},
        lambda *_: ["P(max) <- P(max)"],
        lambda x, dim, by: ["P(max) <- P(max)"] * (by > 0),
    ),
    "shares are truncated by a cast": (
        cast,
        {"dtype": torch.float64},
        lambda *_: ["P(sum) <- P(sum)"],
        lambda x, dim, dtype: ["P(sum) <- P(sum)"] * is_floating(x, dtype),
    ),
    "one of two outputs is mislabelled": (
        both,
        {},
        lambda x, dim: shards(others(x, dim), "S({d}) R <- S({d})"),
        lambda x, dim: shards(others(x, dim), "S({d}) S({d}) <- S({d})"),
    ),
}
NAMES = itertools.count()


def registered(function, rule):
    name = f"{function.__name__}{next(NAMES)}"
    torch.library.custom_op(f"corpus::{name}", function, mutates_args=()).register_fake(function)
    op = getattr(torch.ops.corpus, name).default

    @register_sharding(op)
    def strategy(*arguments):
        tensors = sum(hasattr(argument, "placements") for argument in arguments)
        replicated = f"{' '.join('R' * len(op._schema.returns))} <- {' '.join('R' * tensors)}"
        sides = (text.split(" <- ") for text in [replicated, *(rule(*arguments) if arguments[0].ndim else [])])
        return [tuple([dtensor.to_torch(placement) for placement in parse(side)] for side in own) for own in sides]

    return op


def blocking_faults(op, given):
    ranks = Threads("cpu")
    cases = (case for case in planned(op, Call(op, {"x": MATRIX, **given}), count=CASES) if case.mesh.ndim == 1)
    for case, judgement in ((case, judge(case, ranks)) for case in cases):
        assert judgement.status != "no result", judgement.problem
        if judgement.status == "incorrect" and not (judgement.needs or judgement.excuse):
            yield case, judgement


@pytest.mark.parametrize(("function", "given", "bad", "fixed"), CORPUS.values(), ids=CORPUS)
def test_a_bad_rule_is_caught_and_its_fix_passes(function, given, bad, fixed):
    assert next(blocking_faults(registered(function, bad), {"dim": 0, **given}), None)
    assert [found.rule for _, found in blocking_faults(registered(function, fixed), {"dim": 0, **given})] == []


def test_a_flattened_mesh_does_not_excuse_a_bad_rule():
    op = registered(flipped, lambda x, dims: ["S(0) <- S(0)"])
    flattened = replace(placed_case(op, ["S(0) R"], x=MATRIX, dims=[0]), mesh=Mesh((2, 2), "flattened"))
    outcome = judge(flattened, Threads("cpu"))
    assert (outcome.status, outcome.excuse) == ("incorrect", None)


def test_an_argument_left_out_of_the_cache_key_is_caught_and_its_fix_passes():
    stale, _ = next(blocking_faults(registered(flipped, unflipped), {"dims": [0]}))
    assert stale.program.variant.before
    keyed = registered(flipped_after_an_int, lambda x, dim, dims: unflipped(x, dims))
    assert list(blocking_faults(keyed, {"dim": 0, "dims": [0]})) == []


def test_a_fault_shrinks_in_shape_and_in_value():
    op = registered(square, lambda x, dim: ["P(sum) <- P(sum)"])
    smallest, _ = shrink(*next(blocking_faults(op, {"dim": 0})), Threads("cpu"), 40)
    [tensor] = smallest.program.call.tensors
    assert tensor.shape == (2,)
    assert sorted(tensor.abs().tolist()) == [1, 2]
