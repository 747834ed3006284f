import re

import pytest

from tests.checkout import TORCH, Checkout
from tests.command import MATH_OPS, RIGHT_AMIN, WRONG_AMIN, run_repro, run_script, shardbot

DECOMPOSITIONS = "torch/_decomp/decompositions.py"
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


def test_a_wrong_rule_in_the_working_tree_blocks_with_a_repro_that_fails_only_there(checkout, tmp_path_factory):
    installed = (TORCH.parent / MATH_OPS).read_bytes()
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    ran = diff(checkout, "--budget", "8", "--tests", tests := tmp_path_factory.mktemp("written") / "test_amin.py")
    assert (ran.status, ran.report["verdict"]) == (1, "fail")
    blocking = ran.findings(blocking=True, op="aten.amin.default", rule="S(0) -> P(max)")[0]
    assert (blocking["change"], blocking["source"]["path"]) == ("new", MATH_OPS)
    assert WRONG_AMIN in (checkout.root / MATH_OPS).read_text().splitlines()[blocking["source"]["line"] - 1]
    assert not ran.findings(rule="S(0) -> P(max)", change="existing")
    assert "aten.amax.default" not in ran.ops  # It shares the table, and not the entry.
    status, printed = run_repro(blocking, checkout)
    assert (status, "MISMATCH" in printed) == (1, True)
    assert run_repro(blocking) == (0, "")
    assert blocking["example"]["decision"] == {"moves": [], "ran": "S(0) -> P(max)", "is_a_view_of_a_copy": False}
    assert len({own["id"] for own in ran.findings(blocking=True, op="aten.amin.default")}) == 1
    assert "actual = torch.amin(dist_a" in tests.read_text()
    done = run_script(tests.read_text(), checkout)
    assert (done.returncode, "are not close!" in done.stderr, "FAILED" in done.stderr) == (1, True, True)
    assert (TORCH.parent / MATH_OPS).read_bytes() == installed


def test_a_fault_of_the_base_does_not_block_and_shows_as_fixed_only_where_it_is(checkout):
    checkout.write(MATH_OPS, (checkout.root / MATH_OPS).read_text() + SOFTMAX_AS_LINEAR)
    broken = checkout.commit()
    checkout.edit(MATH_OPS, "if True else []", "if len(args[0].shape) < 3 else []")
    ran = diff(checkout, "--budget", "4", base=broken)
    assert ran.status == 0
    assert ran.findings(rule="P(sum) -> P(sum)", change="existing", still_wrong=True)
    assert ran.findings(rule="P(sum) -> P(sum)", change="fixed", kind="incorrect")[0]["test"]
    assert re.search("Fixes wrong values in _softmax.* still wrong in other cases", ran.stdout)


def test_a_lost_rule_is_named_and_blocks_only_when_asked_to(checkout):
    loop = "for batch_dim in edims.batch_dims:"
    checkout.edit("torch/distributed/tensor/_ops/_matrix_ops.py", loop, loop.replace(":", "[1:]:"))
    ran = diff(checkout, "--budget", "6", "--losses-block")
    assert (ran.status, ran.findings(blocking=True)) == (1, [])
    lost = {
        (own["op"], own["rule"]) for own in ran.report["rule_changes"] if own["change"] == "lost" and own["blocking"]
    }
    assert ("aten.bmm.default", "S(0), S(0) -> S(0)") in lost
    [shown] = [own for own in ran.report["rule_changes"] if own["op"] == "aten.bmm.default" and own["repro"]]
    status, printed = run_repro(shown, checkout)
    assert (status, "COMMUNICATES" in printed) == (1, True)


def test_a_comment_imports_no_torch_and_a_fix_on_main_is_not_held_against_the_branch(checkout):
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    checkout.commit()
    checkout.git("branch", "topic")
    checkout.edit(MATH_OPS, WRONG_AMIN, RIGHT_AMIN)
    checkout.commit()
    checkout.git("switch", "-q", "topic")
    checkout.write(MATH_OPS, f"# A remark.\n{(checkout.root / MATH_OPS).read_text()}")
    checkout.write("aten/src/ATen/native/ReduceOps.cpp", "")
    ran = diff(checkout, "-vv", base="main")
    assert (ran.status, ran.report["ops"], ran.report["run"]["op_seconds"]) == (0, [], {})
    assert "Checking" not in ran.stderr
    assert ran.report["uncovered_files"] == ["aten/src/ATen/native/ReduceOps.cpp"]
    assert shardbot("diff", "--repo", checkout.root, "--base", "main", "--list").stdout == "No subject is affected.\n"


def test_code_that_no_case_executes_is_named_and_is_no_pass_even_with_named_ops(checkout):
    source = (checkout.root / MATH_OPS).read_text()
    checkout.write(MATH_OPS, f"{source}\n\ndef unused():\n    return 1\n")
    ran = diff(checkout, "--op", "aten.abs_.default")
    assert (ran.status, ran.report["undecided_because"]) == (3, "no case checks the change to unused")
    assert ran.report["unreached_lines"] == [{"path": MATH_OPS, "line": source.count("\n") + 4}]


def test_rewording_the_error_of_a_rule_affects_no_op(checkout):
    source = (checkout.root / MATH_OPS).read_text()
    checkout.write(MATH_OPS, source.replace('raise AssertionError(f"Expected', 'raise AssertionError(f"Wanted'))
    assert checkout.git("status", "--short")
    ran = diff(checkout)
    assert (ran.status, ran.report["ops"], ran.report["effort"]["changed_lines"]) == (0, [], 0)


def with_a_statement_in(checkout, decomposition):
    checkout.write(DECOMPOSITIONS, source := (TORCH.parent / DECOMPOSITIONS).read_text())
    checkout.commit()
    body = source.index(":\n    ", source.index(f"\ndef {decomposition}(")) + 2
    checkout.write(DECOMPOSITIONS, f"{source[:body]}    assert len([]) == 0\n{source[body:]}")


def test_an_edited_decomposition_runs_its_own_op(checkout):
    with_a_statement_in(checkout, "soft_margin_loss")
    ran = diff(checkout, "--budget", "2", "--incorrect-only")
    assert (ran.status, ran.report["concerns_dtensor"], ran.report["unreached_lines"]) == (0, True, [])
    assert ran.ops["aten.soft_margin_loss.default"]["why"] == "its decomposition changed"


def test_a_decomposition_that_dtensor_does_not_use_is_no_change_and_other_code_is_named(checkout):
    with_a_statement_in(checkout, "embedding_dense_backward")
    checkout.write("torch/new_module.py", "x = 1\n")
    ran = diff(checkout, "--budget", "2")
    assert (ran.status, ran.report["concerns_dtensor"]) == (0, False)
    assert ran.report["unchecked_files"] == ["torch/new_module.py"]
    assert "No DTensor changes" in ran.stdout


@pytest.mark.slow
def test_a_change_to_the_core_is_checked_by_the_subjects_that_execute_it(checkout):
    line = "grad_placements = _normalize_placements_for_grad(dtensor_spec.placements)"
    checkout.edit("torch/distributed/tensor/_api.py", line, "grad_placements = dtensor_spec.placements")
    ran = diff(checkout, "--fail-fast")
    assert ran.findings(op="dtensor.gradients", blocking=True)
    assert all(op.startswith("dtensor.") for op in ran.ops)


def test_a_head_that_does_not_import_is_undecided(checkout):
    checkout.edit(MATH_OPS, RIGHT_AMIN, "aten.amin.default: no_such_name")
    ran = diff(checkout)
    assert (ran.status, ran.report["verdict"]) == (3, "undecided")
    assert "the head does not import: NameError: name 'no_such_name'" in ran.report["undecided_because"]


def test_a_base_that_does_not_fit_the_build_has_the_change_moved_onto_the_build(checkout):
    checkout.write(MATH_OPS, f"from torch import of_a_later_build\n{(checkout.root / MATH_OPS).read_text()}")
    checkout.commit()
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    ran = diff(checkout, "--fail-fast", "--budget", "4")
    assert ran.status == 1
    assert "applied to the build's own files" in ran.report["notes"][0]


@pytest.mark.slow
def test_a_change_to_how_dtensor_decides_is_put_to_any_op_and_runs_where_the_trees_differ(checkout):
    moves = "if input_spec.placements != desired_spec.placements:"
    only_floats = "if input_spec.tensor_meta.dtype != torch.bool and input_spec.placements != desired_spec.placements:"
    checkout.edit("torch/distributed/tensor/_sharding_prop.py", moves, only_floats)
    listed = shardbot("diff", "--repo", checkout.root, "--base", "HEAD", "--list").stdout
    assert listed.count("propagate_op_sharding_non_cached") > 1000
    ran = diff(checkout, "--op", "aten.masked_fill.Scalar", "--fail-fast")
    assert ran.findings(op="aten.masked_fill.Scalar", blocking=True)
    assert ran.ops["aten.masked_fill.Scalar"]["decisions"]
