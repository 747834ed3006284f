import pytest

from shardbot.options import Options
from shardbot.review.diff import Diff
from shardbot.review.running.trees import two_commits
from shardbot.runner.host import Host
from shardbot.trees.changes import read_change
from shardbot_validator.protocol.checked_code import CONTEXT_PARALLEL
from tests.checkout import Checkout

OPS = "torch/distributed/tensor/_ops/"


def insert_statement(checkout, path, function):
    """Puts a statement at the start of a function, however its signature is laid out."""
    source = (checkout.root / path).read_text()
    start = source.index(f"def {function}(")
    body = source.index(":\n", source.index(")", start)) + 2
    indent = len(source[body:]) - len(source[body:].lstrip(" "))
    checkout.write(path, f"{source[:body]}{' ' * indent}assert True is not None and len([]) == 0\n{source[body:]}")


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("pytorch"))
    insert_statement(checkout, OPS + "utils.py", "shift_shard_dims_after_insert")
    insert_statement(checkout, "torch/distributed/tensor/_tp_conv.py", "convolution_handler")
    insert_statement(checkout, CONTEXT_PARALLEL[0] + "_attention.py", "_is_causal_behavior")
    insert_statement(checkout, OPS + "_view_ops.py", "_analyze_split")
    hardshrink = "    aten.hardshrink.default,\n"
    checkout.edit(OPS + "_pointwise_ops.py", hardshrink, f"{hardshrink}    aten.glu.default,\n")
    checkout.edit(OPS + "_math_ops.py", 'aten.amax.default: "max"', 'aten.amax.default: "min"')
    with two_commits(read_change(checkout.root, "HEAD", None), Options(), Host()) as trees:
        return {target.subject.name: target for target in Diff(trees, Options(), Host()).targets()}


@pytest.mark.parametrize(
    ("op", "why"),
    [
        ("aten.stack.default", "it uses shift_shard_dims_after_insert, which changed"),
        ("aten.convolution.default", "its rule changed"),
        ("aten.glu.default", "its rule is new"),
        ("aten.view.default", "it uses _ViewShardingPropagator._analyze_split, which changed"),
        ("dtensor.context_parallel", "_is_causal_behavior changed, which it is written to check"),
    ],
)
def test_an_op_is_affected_through_a_helper_a_handler_or_a_registration(targets, op, why):
    assert targets[op].why == why


def test_a_table_entry_affects_its_op_and_the_decompositions_that_reach_it(targets):
    assert targets["aten.amax.default"].required_by == "aten.amax"
    assert targets["aten.aminmax.default"].why == "its decomposition reaches aten.amax.default"


def test_an_op_with_a_handler_is_traced_to_that_and_not_to_the_rule_that_it_bypasses(targets):
    assert targets["aten.convolution.default"].subject.origin.name == "convolution_handler"


def test_no_other_op_is_affected(targets):
    assert not {"aten.sin.default", "aten.amin.default", "dtensor.compile"} & targets.keys()
