import pytest

from shardbot_validator.checks.missing.conditions import Clause, widest
from shardbot_validator.checks.missing.search import missing_rules
from shardbot_validator.protocol.scope import Scope
from tests.suggest.planned import found, missing, plan

FINITE = "only for finite values"


def test_scatter_reduce_lacks_its_shard_rule_where_the_operands_agree_off_the_dim():
    assert missing("aten.scatter_reduce.two")["S(1), S(1), S(1) -> S(1)"] == (
        "when the sharded dim is not dim, and self, index and src agree in size on the sharded dim"
    )


def test_a_partial_rule_of_scatter_reduce_names_the_reductions_that_it_holds_for():
    rules = found("aten.scatter_reduce.two").rules
    (rule,) = (rule for rule in rules if "P(sum), R, P(sum) -> P(sum)" in rule.instances)
    assert 'reduce in ("mean", "sum")' in rule.guards


@pytest.mark.parametrize(
    ("op", "rule"),
    [
        ("aten.amin.default", "P(min) -> P(min)"),
        ("aten.add.Tensor", "P(max), R -> P(max)"),
        ("aten.add.Tensor", "P(min), R -> P(min)"),
    ],
)
def test_a_rule_that_nan_breaks_says_so(op, rule):
    assert missing(op)[rule].endswith(FINITE)


def test_a_sum_of_sums_needs_no_finite_values():
    assert FINITE not in missing("aten.add.Tensor")["P(sum), P(sum) -> P(sum)"]


def test_wrong_rules_get_no_condition_to_hide_behind():
    assert not [rule for rule in missing("aten.amin.default") if "sum" in rule or "avg" in rule]
    assert "P(sum), R -> P(sum)" not in missing("aten.add.Tensor")


def test_an_operand_whose_values_are_unused_is_in_no_partial_rule():
    rules = missing("aten.max_pool2d_with_indices_backward.default")
    assert {rule for rule in rules if "P(" in rule} == {"P(sum), R, R -> P(sum)", "P(avg), R, R -> P(avg)"}


def test_a_mean_over_the_sharded_dim_needs_even_shards_which_no_strategy_can_ask_for():
    assert "the shards are even" in missing("aten.mean.dim")["S(1) -> P(avg)"]
    assert "S(1) -> P(avg)" not in {instance for rule in found("aten.mean.dim").rules for instance in rule.instances}


def test_one_general_rule_follows_the_dim_past_those_that_are_reduced():
    assert {"S(0) -> S(0)", "S(1) -> S(0)", "S(1) -> S(1)"} <= set(found("aten.amin.default").rules[0].instances)


def test_one_general_rule_covers_broadcasting():
    instances = set(found("aten.add.Tensor").rules[0].instances)
    assert {"S(0), S(0) -> S(0)", "S(0), R -> S(0)", "S(1), S(0) -> S(1)"} <= instances


def test_a_rule_is_not_claimed_for_a_number_of_dims_that_no_call_had():
    assert missing("aten.searchsorted.Tensor")["R, S(0) -> S(0)"] == "when sorted_sequence is 1-D"


def test_the_peers_profile_learns_no_condition():
    assert missing("aten.cumsum.default", "pytorch") == {"P(sum) -> P(sum)": "", "P(avg) -> P(avg)": ""}


def test_nothing_is_missing_where_dtensor_never_communicates():
    assert missing_rules(plan("aten.cumsum.default"), [], Scope()) == {}


def test_the_widest_condition_leaves_out_every_failure():
    narrow, left, right = Clause("narrow"), Clause("left"), Clause("right")
    clauses = {narrow: 0b00010, left: 0b11110, right: 0b01111}
    assert widest(clauses, wanted=0b11111, failed=0) == ()
    assert widest(clauses, wanted=0b11111, failed=0b10001) == (left, right)
    assert widest(clauses, wanted=0b11111, failed=0b00010) is None
