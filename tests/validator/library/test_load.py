"""`shardbot validate --load`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shardbot.errors import UsageError
from shardbot.review.planning.library import own_ops
from shardbot.runner.library import importing
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.results import Library
from tests.command import shardbot

KERNELS = Path(__file__).with_name("kernels.py")
QUICKLY = ("--device", "cpu", "--world-size", "2", "--incorrect-only")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    ran = shardbot("validate", "--load", KERNELS, *QUICKLY, SHARDBOT_CACHE=str(cache))
    assert not list(cache.rglob("*.gz"))  # So OpInfo was not read, and no edit can meet a stale plan.
    return ran


def test_the_wrong_rules_are_found_and_the_right_ones_pass(ran):
    wrong = {"kernels.bad_lookup.default", "kernels.bad_norm.default", "aten.cumsum.default"}
    assert (ran.status, {found["op"] for found in ran.findings(kind="incorrect")}) == (1, wrong)
    right = {op for op, row in ran.ops.items() if row["correct"] and not row["incorrect"]}
    assert right == {"kernels.decay_.default", "kernels.dequantize.default"}


def test_a_finding_points_at_the_users_rule(ran):
    source = ran.findings(op="kernels.bad_norm.default")[0]["source"]
    assert "def shards_the_normalised_dim" in Path(source["path"]).read_text().splitlines()[source["line"]]


def test_a_repro_imports_the_file_by_its_module_name(ran):
    assert "\nimport kernels " in ran.findings(op="kernels.bad_lookup.default")[0]["repro"]


@pytest.mark.slow
def test_a_repro_shows_the_fault(ran, tmp_path):
    (script := tmp_path / "repro.py").write_text(ran.findings(op="kernels.bad_lookup.default")[0]["repro"])
    env = os.environ | {"PYTHONPATH": str(KERNELS.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=env, check=False)
    assert (done.returncode, "MISMATCH" in done.stdout) == (1, True)


@pytest.fixture(scope="module")
def trained():
    forward_ops = "running_sum,masked,no_formula,clip,*_tiles"
    return shardbot("validate", forward_ops, "--load", KERNELS.with_name("training.py"), *QUICKLY, "--max-samples", "1")


def by_name(findings):
    return {found["op"].split(".")[1]: found for found in findings}


def test_naming_an_op_checks_the_rules_of_its_backward(trained):
    assert by_name(trained.findings(kind="incorrect")).keys() == {"bad_sum_backward", "bad_clip_grad", "bad_tiles"}


def test_a_backward_that_raises_on_dtensors_is_named_with_its_line(trained):
    raising = by_name(trained.findings(kind="refuses"))
    assert raising.keys() == {"masked", "clip"}
    assert "mixed torch.Tensor and DTensor" in raising["masked"]["detail"]
    assert "(training.py:" in raising["masked"]["detail"]
    assert "training.no_rule" in raising["clip"]["detail"]


def test_whole_tiles_are_sharded_and_their_repro_is_short(trained):
    found = by_name(trained.findings(kind="incorrect"))["bad_tiles"]
    assert (found["rule"], len(found["repro"]) < 5000) == ("S(1) -> S(1)", True)
    assert "S(0) -> S(0)" in trained.ops["training.bad_tiles.default"]["correct_rules"]


def test_tiles_over_the_limit_name_the_limit(trained):
    assert "[640, 640], and shardbot's limit is 300,000" in trained.ops["training.huge_tiles.default"]["not_checked"]


SHADOWED = """
import torch
from torch.distributed.tensor.experimental import register_sharding
register_sharding(torch.ops.aten.argmax.default)(lambda *args: [])
"""
RAISING_EXAMPLES = SHADOWED + "def examples():\n    raise KeyError('no data')\n"


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("x = 1\n1 / 0\n", 3, "does not import on the tree: ZeroDivisionError: division by zero (my-rules.py:2)"),
        pytest.param("", 2, "registers no sharding rule", marks=pytest.mark.slow),
        pytest.param(
            RAISING_EXAMPLES, 3, "examples() raises KeyError: 'no data' (my-rules.py:6)", marks=pytest.mark.slow
        ),
        pytest.param(SHADOWED, 3, "DTensor never uses the loaded rule of aten.argmax.default", marks=pytest.mark.slow),
    ],
)
def test_a_file_that_cannot_be_checked_says_why(tmp_path, source, status, said):
    (file := tmp_path / "my-rules.py").write_text(source)
    ran = shardbot("validate", "--load", file, *QUICKLY)
    assert said in " ".join((ran.stdout + ran.stderr).split())
    assert ran.status == status


def test_a_file_is_imported_under_the_name_that_python_would_give_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src/mylib").mkdir(parents=True)
    for name in ("src/mylib/__init__.py", "src/mylib/rules.py", "alone.py"):
        (tmp_path / name).touch()
    expected = {
        "alone.py": ("alone", ""),
        "src/mylib/rules.py": ("mylib.rules", "src"),
        "src/mylib/": ("mylib", "src"),
        "installed.rules": ("installed.rules", ""),
    }
    for typed, (module, folder) in expected.items():
        assert (importing(typed).module, importing(typed).folders[0]) == (module, str(tmp_path / folder))
    with pytest.raises(UsageError, match="neither a Python file nor"):
        importing("absent.py")


@pytest.mark.parametrize(
    "typed", ["norm", "mylib.norm", "mylib::norm", "torch.ops.mylib.norm.default", "mylib.*", "f.py"]
)
def test_a_librarys_op_goes_by_any_of_its_names(typed):
    library = Library(
        ops=["mylib.norm.default", "mylib.other.default"], rules={"mylib.norm.default": SourceLine("f", 1)}
    )
    assert list(own_ops(typed, "f.py", library)) == ["mylib.norm.default"]
    assert list(own_ops("other", "f.py", library)) == ["mylib.other.default"]
