import pytest

from tests.checkout import TORCH, Checkout
from tests.review.cli import MATH_OPS, RIGHT_AMIN, WRONG_AMIN, run_repro, shardbot

SOFTMAX_AS_LINEAR = """

@register_single_dim_strategy([aten._softmax.default], schema_info=RuntimeSchemaInfo(1))
def linear_softmax(op, args, kwargs):
    return [[Partial(), Partial()]] if True else []
"""


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def diff(checkout, *arguments, base="HEAD"):
    return shardbot("diff", "--repo", checkout.root, "--base", base, *arguments)


def test_a_wrong_rule_in_the_working_tree_blocks_with_a_repro_that_fails_only_there(checkout):
    installed = (TORCH.parent / MATH_OPS).read_bytes()
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    ran = diff(checkout)
    assert (ran.status, ran.report["verdict"]) == (1, "fail")
    blocking = ran.findings(blocking=True, op="aten.amin.default", rule="S(0) -> P(max)")[0]
    assert (blocking["change"], blocking["source"]["path"]) == ("new", MATH_OPS)
    assert "aten.amax.default" not in ran.ops  # It shares the table, and not the entry.
    status, printed = run_repro(blocking, checkout)
    assert (status, "MISMATCH" in printed) == (1, True)
    assert run_repro(blocking) == (0, "")
    assert (TORCH.parent / MATH_OPS).read_bytes() == installed


def test_a_fault_of_the_base_does_not_block_and_its_fix_is_shown(checkout):
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    broken = checkout.commit()
    checkout.edit(MATH_OPS, WRONG_AMIN, 'aten.amin.default: "sum"')
    still_broken = diff(checkout, "--op", "aten.amin.default", base=broken)
    assert still_broken.findings(rule="S(0) -> P(sum)", change="existing", blocking=False)
    fixed = diff(checkout, "--op", "aten.amin.default", "--head", checkout.base, base=broken)
    assert fixed.status == 0
    assert fixed.findings(rule="S(0) -> P(max)", change="fixed")


def test_a_rule_that_is_fixed_for_some_calls_only_shows_as_both_fixed_and_existing(checkout):
    checkout.write(MATH_OPS, (checkout.root / MATH_OPS).read_text() + SOFTMAX_AS_LINEAR)
    broken = checkout.commit()
    checkout.edit(MATH_OPS, "if True else []", "if len(args[0].shape) < 3 else []")
    ran = diff(checkout, "--op", "aten._softmax.default", base=broken)
    assert ran.status == 0
    assert ran.findings(rule="P(sum) -> P(sum)", change="existing")
    assert ran.findings(rule="P(sum) -> P(sum)", change="fixed", kind="incorrect")


def test_a_comment_affects_no_op_and_new_dead_code_is_named(checkout):
    source = (checkout.root / MATH_OPS).read_text()
    checkout.write(MATH_OPS, f"# A remark.\n{source}\n\ndef unused():\n    return 1\n")
    checkout.write("aten/src/ATen/native/ReduceOps.cpp", "")
    ran = diff(checkout)
    assert (ran.status, ran.report["ops"]) == (0, [])
    assert ran.report["unreached_lines"] == [{"path": MATH_OPS, "line": source.count("\n") + 5}]
    assert ran.report["uncovered_files"] == ["aten/src/ATen/native/ReduceOps.cpp"]


def test_a_head_that_does_not_import_is_undecided(checkout):
    checkout.edit(MATH_OPS, RIGHT_AMIN, "aten.amin.default: no_such_name")
    ran = diff(checkout)
    assert (ran.status, ran.report["verdict"]) == (3, "undecided")
    assert "the head does not import: NameError: name 'no_such_name'" in ran.report["undecided_because"]


def test_a_base_that_does_not_fit_the_build_has_the_change_moved_onto_the_build(checkout):
    checkout.write(MATH_OPS, f"from torch import of_a_later_build\n{(checkout.root / MATH_OPS).read_text()}")
    checkout.commit()
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    ran = diff(checkout, "--fail-fast")
    assert ran.status == 1
    assert "applied to the build's own files" in ran.report["notes"][0]
