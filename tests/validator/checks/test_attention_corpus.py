"""Kinds of bad rule for attention, each beside its fix. In `"outputs <- inputs"`, `-` is an output with no spec."""

import pytest
import torch
from torch.distributed.tensor._ops.single_dim_strategy import _ShardingPlaceholder, register_single_dim_strategy

from shardbot_validator.cases.stand_ins import EFFICIENT, FLASH, standing_in
from shardbot_validator.checks.judging import judge
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.internals import dtensor, sharing
from shardbot_validator.protocol.placement import parse
from tests.validator.written import planned


def rows_of_queries(grad, query, key, value, out, lse, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, *_, is_fixed):
    return ["S(2) P(sum) P(sum) <- S(2) S(2) R R S(2) S(2) R R"] * (not (is_fixed and is_causal))


def whole_key_heads(grad, query, key, *rest, is_fixed):
    is_shared = key.shape[1] == 1 if is_fixed else key.shape[1] < query.shape[1]
    return ["S(1) P(sum) P(sum) <- S(1) S(1) R R S(1) S(1) R R"] * is_shared


def shared_key_gradient(grad, query, key, *rest, is_fixed):
    pending = "P(sum)" if is_fixed else "R"
    return [f"S(1) {pending} {pending} <- S(1) S(1) R R S(1) S(1) R R"] * (key.shape[1] == 1)


def expanded_bias_gradient(grad, query, key, value, attn_bias, *_, is_fixed):
    if attn_bias is None or attn_bias.stride[1]:
        return []
    return [f"S(1) S(1) S(1) {'S(1)' if is_fixed else 'R'} <- {'S(1) ' * 7}R R"]


def width_of_values(query, key, value, attn_bias, *_, is_fixed):
    return [f"S(3) R - - <- {'R R' if is_fixed else 'S(3) S(3)'} S(3)"] * (attn_bias is None)


CORPUS = {
    "the queries' rows are split under a causal mask": (f"{FLASH}_backward", rows_of_queries, "S(2) S(2) R R"),
    "grouped key heads stay whole": (f"{FLASH}_backward", whole_key_heads, "S(1) S(1) R R"),
    "a single key head's gradient is called replicated": (f"{FLASH}_backward", shared_key_gradient, "S(1) S(1) R R"),
    "an expanded bias's gradient is called replicated": (f"{EFFICIENT}_backward", expanded_bias_gradient, "S(1) " * 7),
    "the width that scores are summed over is split": (EFFICIENT, width_of_values, "R R S(3)"),
}
"""Each also has how the placements of the cases that meet it start. Running the others would only take time."""


def placement(text):
    if text == "-":
        return None
    [own] = parse(text)
    return _ShardingPlaceholder(own.dim) if own.is_shard else dtensor.to_torch(own)


def outcomes(monkeypatch, op, rule, cases, *, is_fixed):
    propagator = dtensor.propagator()
    for name, table in list(vars(propagator).items()):
        if isinstance(table, dict) and op in table:
            monkeypatch.setattr(propagator, name, {other: entry for other, entry in table.items() if other != op})
    for name in ("op_single_dim_strategy_funcs", "op_to_schema_info_for_single_dim_strategy"):
        monkeypatch.setattr(propagator, name, dict(getattr(propagator, name)))

    @register_single_dim_strategy(op)
    def strategy(op, args, kwargs):
        return [list(map(placement, row.replace("<-", "").split())) for row in rule(*args, is_fixed=is_fixed)]

    sharing.forget_all_but(f"{rule.__name__} {is_fixed}")
    return [judge(case, Threads("cpu")) for case in cases]


@pytest.mark.parametrize(("name", "rule", "start"), CORPUS.values(), ids=CORPUS)
def test_a_bad_attention_rule_is_caught_and_its_fix_passes(monkeypatch, request, name, rule, start):
    request.addfinalizer(lambda: sharing.forget_all_but(""))
    op = getattr(torch.ops.aten, name).default
    with standing_in(str(op)):
        cases = [case for case in planned(op, count=600) if f"{' '.join(case.labels)} ".startswith(start)]
        cases = [case for case in cases if case.shows_a_rule and case.mesh.size == 2]
        bad, fixed = (outcomes(monkeypatch, op, rule, cases, is_fixed=is_fixed) for is_fixed in (False, True))
    assert any(own.status == "incorrect" and not (own.needs or own.excuse) for own in bad)
    assert [own.rule for own in fixed if own.status in ("incorrect", "no result")] == []
    assert any(own.status == "correct" for own in fixed)
