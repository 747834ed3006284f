from shardbot.xfails.ruleless import broken_checks

PATH = "test/distributed/tensor/test_decompositions.py"
SOURCE = b"""
def check_no_strategy(op): ...
check_no_strategy(aten.glu.default)
check_no_strategy(torch.ops.aten.polar.default)
# check_no_strategy(aten.mse_loss.default)
"""


def test_only_the_checks_of_ops_that_gain_a_rule_are_named():
    [warning] = broken_checks(PATH, SOURCE, {"aten.polar.default", "aten.mse_loss.default"})
    assert warning.startswith("test_decompositions.py, line 4, expects aten.polar.default to have no rule")
    assert not list(broken_checks(PATH, SOURCE + b"(", {"aten.polar.default"}))
