"""The written strategy is run as DTensor would run it, on the metadata of calls that the search never saw."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor._ops import single_dim_strategy

from shardbot.suggest.source import function_name, module_of
from shardbot.suggest.strategy import Strategy
from tests.suggest.planned import CALLS, found


def meta(*shape, dtype=torch.float32):
    return SimpleNamespace(shape=torch.Size(shape), dtype=dtype)


def strategy_for(op, form="strategy"):
    rules = [rule for rule in found(op).rules if not rule.needs_finite_values]
    return Strategy(op=op, form=form, arguments=found(op).arguments, rules=rules)


def rows(op, *args, **kwargs):
    strategy = strategy_for(op, "more rows")  # This form registers nothing.
    exec(module_of([strategy]), names := {})
    placeholder = single_dim_strategy._ShardingPlaceholder
    return {
        ", ".join(f"S({own.dim})" if isinstance(own, placeholder) else str(own) for own in row)
        for row in names[function_name(strategy)](None, args, kwargs)
    }


def shards(found_rows):
    return {row for row in found_rows if "P(" not in row}


def test_scatter_reduce_shards_only_the_dims_on_which_all_agree():
    index = meta(5, 7, 8, 9, dtype=torch.int64)
    assert shards(rows("aten.scatter_reduce.two", meta(5, 7, 11, 9), -3, index, meta(5, 7, 8, 9), "amax")) == {
        "S(0), S(0), S(0), S(0)",
        "S(3), S(3), S(3), S(3)",
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([-2],), {"S(0), S(0)", "S(1), S(2)"}),
        (([-2], True), {"S(0), S(0)", "S(2), S(2)"}),
        ((), set()),
    ],
)
def test_a_reduction_reads_its_defaults_and_negative_dims(arguments, expected):
    assert rows("aten.amin.default", meta(5, 7, 9), *arguments) == expected


def test_a_broadcast_operand_stays_whole_and_integers_are_never_partial():
    integers = meta(5, 1, 1, dtype=torch.int64), meta(1, 7, dtype=torch.int64)
    assert rows("aten.add.Tensor", *integers) == {"S(0), S(0), R", "S(2), R, S(1)"}


def test_the_caches_key_has_every_argument_that_is_no_tensor():
    source = module_of([strategy_for("aten.scatter_reduce.two")])
    assert 'schema_info=RuntimeSchemaInfo(1, static_kwargkey=["include_self"])' in source


@pytest.mark.parametrize("form", ["strategy", "register_sharding"])
def test_every_form_is_python(form):
    strategies = [strategy_for(op, form) for op in CALLS]
    code = compile(module_of(strategies), "suggested.py", "exec")
    assert set(map(function_name, strategies)) <= set(code.co_names)
