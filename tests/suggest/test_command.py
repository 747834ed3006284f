import subprocess
import sys

import pytest

LIBRARY = """
import torch

@torch.library.custom_op("demo::running_total", mutates_args=())
def running_total(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim)

@torch.library.custom_op("demo::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return (x - x.sum()).sin()

running_total.register_fake(lambda x, dim: torch.empty_like(x.cumsum(dim)))
centred.register_fake(lambda x: torch.empty_like(x))

def examples():
    running_total(torch.randn(4, 6), 1)
    running_total(torch.randn(2, 4, 3), 0)
    centred(torch.randn(4, 6))
"""


def suggest(*arguments):
    command = [sys.executable, "-m", "shardbot", "suggest", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_librarys_op_gets_the_public_form_and_one_with_no_rule_is_named(tmp_path):
    (file := tmp_path / "demo_ops.py").write_text(LIBRARY)
    done = suggest("running_total", "centred", "--load", file)
    assert done.returncode == 1, done.stderr
    assert "@register_sharding(torch.ops.demo.running_total.default)" in done.stdout
    assert "if d != dim % ndim:\n            strategies.append(([Shard(d)], [Shard(d)]))" in done.stdout
    assert "# Passed " in done.stdout
    assert "centred" not in done.stdout
    assert "Nothing is suggested for demo.centred.default: no rule holds" in done.stderr


@pytest.mark.slow
def test_an_op_with_a_rule_gets_only_the_rows_that_it_lacks():
    done = suggest("aten.gather.default", "aten.relu.default")
    assert done.returncode == 0, done.stderr
    assert "[Partial(reduce_op), Partial(reduce_op), Replicate()]" in done.stdout
    assert "Nothing is suggested for aten.relu.default: it has a rule, and no other holds." in done.stderr


@pytest.mark.slow
def test_an_unknown_op_is_wrong_usage():
    done = suggest("scater_reduce")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean scatter_reduce" in done.stderr
