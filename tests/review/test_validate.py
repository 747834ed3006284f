from importlib.metadata import version

import pytest

from tests.checkout import Checkout
from tests.command import MATH_OPS, RIGHT_AMIN, WRONG_AMIN, run_repro, shardbot

on_the_reference_build = pytest.mark.skipif(not version("torch").startswith("2.13.0"), reason="faults of torch 2.13.0")


def test_squeeze_counts_as_in_pytorch():
    ran = shardbot("validate", "--op", "squeeze", "--profile", "pytorch")
    assert (ran.status, ran.report["verdict"]) == (0, "pass")
    assert [line.split()[:4] for line in ran.stdout.splitlines() if "Total" in line] == [["Total", "74", "0", "0"]]


@on_the_reference_build
def test_faults_of_the_release_are_found_and_attention_is_checked_with_no_gpu():
    ops = "cumsum,aten.mse_loss_backward.default,aten.slice.Tensor,aten.topk.default"
    ran = shardbot(
        "validate",
        ops,
        "aten._scaled_dot_product_flash_attention",
        "--device",
        "cpu",
        "--max-samples",
        "2",
        "--world-size",
        "2",
    )
    assert ran.status == 1
    found = {(finding["op"], finding["detail"].partition(" (")[0]) for finding in ran.findings(kind="incorrect")}
    assert {
        ("aten.cumsum.default", "wrong values"),
        ("aten.mse_loss_backward.default", "wrong values"),
        ("aten.slice.Tensor", "a write through the view does not reach its base"),
        ("aten.topk.default", "wrong shape on a warm sharding cache"),
    } <= found
    [linear] = ran.findings(op="aten.cumsum.default", kind="missing", rule="P(sum) -> P(sum)")
    assert "no dtype=" in linear["condition"]
    attention = ran.ops["aten._scaled_dot_product_flash_attention.default"]
    assert (attention["not_checked"], attention["stood_in"], attention["correct"] > 0) == (None, True, True)
    assert "stood in for CUDA's in aten._scaled_dot_product_flash_attention." in " ".join(ran.stdout.split())
    status, printed = run_repro(ran.findings(op="aten.cumsum.default", kind="incorrect", detail="wrong values")[0])
    assert status == 1
    assert "MISMATCH" in printed


def test_a_rule_that_crashes_or_hangs_is_not_checked_and_never_clean(tmp_path):
    checkout = Checkout(tmp_path)
    trap = """
def _crash(schema):
    import ctypes
    ctypes.string_at(0)

def _hang(schema):
    while True:
        pass

from torch.distributed.tensor._api import DTensor
_rules = DTensor._op_dispatcher.sharding_propagator
for _op, _rule in ((aten.sin.default, _crash), (aten.cos.default, _hang)):
    _rules.op_single_dim_strategy_funcs.pop(_op, None)
    _rules.op_strategy_funcs[_op] = _rule
"""
    path = "torch/distributed/tensor/_ops/__init__.py"
    checkout.write(path, f"{(checkout.root / path).read_text()}\nimport torch\naten = torch.ops.aten\n{trap}")
    ran = shardbot("validate", "aten.sin.default", "aten.cos.default", "--repo", checkout.root, "--op-seconds", "4")
    assert (ran.status, ran.report["verdict"]) == (3, "undecided")
    assert ran.ops["aten.sin.default"]["not_checked"] == "crashed with SIGSEGV"
    assert ran.ops["aten.cos.default"]["not_checked"].startswith("timed out")


@pytest.mark.cuda
def test_on_a_gpu_a_wrong_rule_is_caught_and_the_attention_kernels_are_checked(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.edit(MATH_OPS, RIGHT_AMIN, WRONG_AMIN)
    attention = "aten._scaled_dot_product_efficient_attention.default"
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")
    ran = shardbot("validate", "aten.amin.default", attention, "--repo", checkout.root, "--device", "cuda")
    assert ran.findings(kind="incorrect", rule="S(0) -> P(max)")
    assert ran.ops[attention]["correct"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["validate", "sqeeze"], "unknown op 'sqeeze'; did you mean squeeze"),
        (["validate", "abs", "--device", "cuda"], "sees no GPU"),
        (["validate"], "name an op"),
        (["validate", "abs", "--python", "/no/such/python"], "is not a working Python"),
        (["validate", "abs", "--html", "/no/such/folder/report.html"], "cannot write"),
        (["validate", "abs", "--html", "/etc/hostname/report.html"], "cannot write"),
        (["diff", "--repo", "/", "--base", "HEAD"], "is not a git repository"),
        (["diff", "--base-python", "python"], "pass either --base"),
    ],
)
def test_wrong_usage_exits_2_with_one_line(arguments, cause):
    ran = shardbot(*arguments, CUDA_VISIBLE_DEVICES="")
    assert ran.status == 2
    assert cause in ran.stderr
    assert len(ran.stderr.splitlines()) == 1
