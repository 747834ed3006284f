import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardbot.render.wording.changes import blocks_of, within
from shardbot.render.wording.rules import arrow, correct_rules, generalise, in_general
from shardbot_validator.protocol.report.findings import Collective
from shardbot_validator.protocol.report.grid import Cell
from shardbot_validator.protocol.rules import Rule
from tests.render.reports import GATHER, REDUCE, change, finding, op, report

SHARDED = ["S(0) -> S(0)", "S(1) -> S(1)"]


@pytest.mark.parametrize(
    ("rules", "stated"),
    [
        (SHARDED, ["S(d) → S(d)"]),
        (["S(0), R -> S(0)"], ["S(0), R → S(0)"]),
        (["S(1) -> S(0)", "S(2) -> S(1)"], ["S(d) → S(d−1)"]),
        (["S(2) -> S(2)", "S(3) -> S(3)"], ["S(d) → S(d)"]),
        (["fully_shard: () -> ()", "normal_: S(0) -> ()"], ["fully_shard", "normal_: S(0)"]),
        (["SS(0,2) -> SS(0,2)", "SS(1,2) -> SS(1,2)"], ["SS(d,2) → SS(d,2)"]),
        (["P(avg), R -> P(avg)", "P(sum), R -> P(sum)"], ["P(sum/avg), R → P(sum/avg)"]),
        (["P(max) -> P(min)", "P(min) -> P(max)"], ["P(max) → P(min)", "P(min) → P(max)"]),
        ([*SHARDED, "[S(0), S(1)] -> [S(0), S(1)]", "[R, S(0), R] -> [R, S(0), R]"], ["S(d) → S(d)"]),
        (["S(0) -> S(0)", "[S(0), P(sum)] -> [S(0), R]"], ["S(0) → S(0)", "[S(0), P(sum)] → [S(0), R]"]),
        (["S(0), plain -> S(0)", "[S(0), S(0)], plain -> [S(0), S(0)]"], ["S(0), plain → S(0)"]),
        (["S(0) -> S(0)", "S(1), S(1), S(1) -> S(1)"], ["S(d), … → S(d)"]),
        (["Colwise: R -> S(1)", "Rowwise: R -> S(1)"], ["Colwise: R → S(1)", "Rowwise: R → S(1)"]),
        (["no rule at all"], ["no rule at all"]),
    ],
)
def test_rules_are_stated_in_general(rules, stated):
    assert in_general(rules) == stated


@pytest.mark.parametrize(
    ("tried", "condition"),
    [([], ""), ([5], " for d ≤ 4"), ([0], " for d ≥ 1"), ([0, 5], " for d from 1 to 4"), ([2], " for some d")],
)
def test_only_a_dim_that_was_tried_and_lacks_the_rule_narrows_it(tried, condition):
    row = op(grid=[Cell(inputs=[f"S({dim})"], outputs="R", status="communicates") for dim in tried])
    assert in_general([f"S({dim}) -> S({dim})" for dim in (1, 3, 4)], row) == [f"S(d) → S(d){condition}"]


@pytest.mark.parametrize(
    ("positions", "stated"),
    [
        ([["before dim"], ["after dim"]], "S(d) → S(d) for d other than dim"),
        ([["before dim"], ["before dim", "at dim"]], "S(d) → S(d) for d up to dim"),
        ([["at dim"], ["at dim"]], "S(dim) → S(dim)"),
        ([["before dim", "at dim"], ["after dim"]], "S(d) → S(d)"),
        ([["before dim"]], "S(0) → S(0) when dim > 0"),
    ],
)
def test_positions_become_a_condition_on_dim(positions, stated):
    assert list(map(str, generalise(dict(zip(map(Rule.parse, SHARDED), positions, strict=False))))) == [stated]


placements = st.sampled_from(["R", "S(0)", "S(1)", "S(2)", "SS(0,2)", "P(sum)", "P(avg)", "plain"])
sides = st.lists(placements, min_size=1, max_size=3).map(", ".join)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sets(st.tuples(sides, sides).map(" -> ".join), max_size=12))
def test_each_rule_is_covered_by_exactly_one_general_rule(rules):
    covered = [
        arrow(str(rule)) for general in generalise(dict.fromkeys(map(Rule.parse, rules), ())) for rule in general.covers
    ]
    assert sorted(covered) == sorted(map(arrow, rules))


def lines(*changes):
    return [(line.rule, line.remark) for block in blocks_of(report(rule_changes=list(changes))) for line in block.lines]


def test_a_loss_on_two_mesh_dims_is_left_out_only_if_a_loss_on_one_explains_it():
    on_two = change("lost", "[P(sum), S(0)] -> [P(sum), S(0)]")
    assert len(lines(change("lost"), on_two)) == 1
    assert len(lines(change("gained"), on_two)) == 2


def test_a_rule_that_blocks_is_not_also_called_gained():
    assert not blocks_of(report(finding(), rule_changes=[change("gained", finding().rule, finding().op)]))


def test_a_rule_that_is_wrong_on_one_mesh_dim_is_not_listed_as_correct_on_two():
    rules = ["[R, S(0)] -> [R, S(0)]", "[SS(0,2), S(0)] -> [SS(0,2), S(0)]"]
    assert correct_rules(op(correct_rules=rules)) == ["[SS(0,2), S(0)] → [SS(0,2), S(0)]"]


def test_a_change_of_size_alone_shows_both_sizes():
    larger = change("communication", before=[GATHER], after=[Collective(kind="all-gather", elements=16)])
    assert lines(larger)[0][1] == "an all-gather of 16 elements, in place of an all-gather of 4 elements"


def test_only_the_collectives_that_differ_are_named():
    assert (
        lines(change("communication", before=[GATHER], after=[GATHER, REDUCE]))[0][1]
        == "now also needs an all-reduce of 1 element"
    )
    assert (
        lines(change("communication", before=[GATHER, GATHER], after=[GATHER]))[0][1]
        == "no longer needs an all-gather of 4 elements"
    )


def test_a_shortened_block_keeps_its_plainest_losses_before_changes_of_communication():
    lost = [change("lost", rule) for rule in ("R, S(0) -> S(0)", "S(0), R -> S(0)", "S(0), S(0) -> S(0)")]
    [block] = within(blocks_of(report(rule_changes=[*lost, change("communication")])), 3)
    assert [line.rule for line in block.lines] == ["S(0), S(0) → S(0)", "R, S(0) → S(0)"]


def test_an_error_is_cut_to_its_first_sentence_without_the_ops_name():
    raises = change("raises", error="RuntimeError: aten.cat.default: no strategy. Try another.")
    assert lines(raises)[0][1] == "now raises RuntimeError: no strategy"


def test_ops_that_differ_only_in_sizes_share_a_line_without_sizes():
    small = change("communication", before=[GATHER], after=[REDUCE])
    large = change(
        "communication", op="aten.mm.out", before=[GATHER], after=[Collective(kind="all-reduce", elements=9)]
    )
    assert lines(small, large) == [("P(sum) → P(sum)", "an all-reduce, in place of an all-gather")]


def test_a_rule_that_is_partly_kept_says_so():
    [block] = blocks_of(report(rule_changes=[change("lost", in_some_calls=True)]))
    assert [line.condition for line in block.lines] == ["in some calls"]
