from dataclasses import replace

import pytest

from shardbot.suggest.judging import after
from shardbot.suggest.strategy import Strategy
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.report.findings import Counts, Finding, OpResult, RuleChange
from shardbot_validator.protocol.strategies import GeneralRule

OP, OUT = "aten.glu.default", "aten.glu.out"


def rule(*instances):
    empty = dict.fromkeys(("guards", "setup", "dim_guards", "inputs", "outputs"), ())
    return GeneralRule(**empty, condition="", needs_finite_values=False, instances=list(instances))


SHARD, SUM = rule("S(0) -> S(0)", "S(1) -> S(1)"), rule("P(sum) -> P(sum)")
STRATEGY = Strategy(op=OP, form="strategy", arguments=[], rules=[SHARD, SUM], variants=[OUT])
ROW, GAINED = OpResult(op=OP, cases=720, base=Counts()), RuleChange(op=OP, rule="S(0) -> S(0)", change="gained")


def report(**changed):
    return replace(Report(verdict="pass", run=Run(command="diff"), ops=[ROW], rule_changes=[GAINED]), **changed)


def fault(text, op=OP, kind="incorrect"):
    return Finding(id="f", op=op, kind=kind, rule=text, change="new", detail="wrong values")


def test_a_strategy_that_passes_keeps_its_rules():
    passed = after(report(), STRATEGY)
    assert passed.rules == [SHARD, SUM]
    assert passed.remarks[0].startswith("Passed 720 cases")


@pytest.mark.parametrize(
    ("found", "kept"),
    [
        (fault("P(sum) -> P(sum)"), SHARD),
        (fault("P(max) -> S(1)"), SUM),
        (fault("[SS(0,2), R] -> [SS(0,2), R]"), SUM),
        (fault("R, P(sum) -> P(sum)", op=OUT), SHARD),
        (fault("S(1) -> ?", kind="refuses"), SUM),
    ],
    ids=["as stated", "after redistribution", "strided", "in a variant", "hangs"],
)
def test_the_guilty_rule_is_dropped(found, kept):
    assert after(report(findings=[found]), STRATEGY).rules == [kept]


def test_a_fault_of_no_rule_refuses_the_strategy():
    assert after(report(findings=[fault("R -> R")]), STRATEGY).kind == "no rule"


@pytest.mark.parametrize(
    "changed",
    [
        {"ops": [], "undecided_because": "the head does not import"},
        {"undecided_because": "the self-test fails"},
        {"ops": [replace(ROW, not_checked="DTensor refuses every case")]},
        {"ops": [ROW, OpResult(op=OUT, lost="timed out")], "undecided_because": "planned cases gave no result"},
    ],
)
def test_what_was_not_checked_is_not_suggested(changed):
    assert after(report(**changed), STRATEGY).kind == "undecided"


def test_a_rule_is_not_replaced_by_one_that_loses_something():
    changes = [GAINED, RuleChange(op=OP, rule="P(max) -> P(max)", change="lost")]
    assert "would lose P(max) -> P(max)" in after(report(rule_changes=changes), replace(STRATEGY, has_rule=True)).why


def test_a_strategy_that_gains_nothing_is_not_suggested():
    assert after(report(rule_changes=[]), STRATEGY).kind == "lacks nothing"
