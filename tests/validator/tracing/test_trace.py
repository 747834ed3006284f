"""`shardbot trace`, on real ranks."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.command import Ran, run_repro

HERE = Path(__file__).parent


def trace(tmp_path, *arguments):
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "shardbot", "trace", "--json", report, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return Ran(done.returncode, done.stdout, done.stderr, json.loads(report.read_text()) if report.exists() else {})


def line_of(finding):
    return Path(finding["source"]["path"]).read_text().splitlines()[finding["source"]["line"] - 1]


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtypes", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_a_planted_rule_is_the_only_finding_in_a_transformer(tmp_path, ranks, dtypes):
    ran = trace(tmp_path, "--world-size", ranks, HERE / "transformer.py", "--plant", "--dtypes", dtypes)
    [found] = ran.findings()
    assert (ran.status, found["op"], found["kind"]) == (1, "aten._softmax_backward_data.default", "incorrect")
    assert ".softmax(-1)" in line_of(found)
    assert sum(op["correct"] for op in ran.ops.values()) > 100
    assert ran.ops["aten._fused_adamw_.default" if dtypes == "bfloat16" else "aten._foreach_lerp_.Scalar"]["correct"]
    assert len(found["repro"]) < 4000
    assert "def shards_the_softmax_dim" in found["repro"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_right_transformer_passes(tmp_path, ranks):
    ran = trace(tmp_path, "--world-size", ranks, HERE / "transformer.py")
    assert (ran.status, ran.findings()) == (0, [])


@pytest.fixture(scope="module")
def hazards(tmp_path_factory):
    return trace(tmp_path_factory.mktemp("trace"), "--max-elements", 300_000, HERE / "hazards.py", "--json", "mine")


def test_wrong_ops_come_in_the_order_of_the_run_and_rounding_is_none(hazards):
    first, second, *_ = hazards.findings()
    assert (first["op"], first["rule"]) == ("hazards.scale_backward.default", "S(0) -> S(0)")
    assert (second["op"], hazards.status) == ("hazards.centre.default", 1)
    assert ("The first" in line_of(first), "The second" in line_of(second)) == (True, True)
    assert hazards.ops["aten.sum.default"]["correct"] >= 6
    assert hazards.ops["aten.cos.default"]["correct"] == 1  # It was compiled.


def test_a_lost_write_differing_replicas_and_a_later_batch_are_findings(hazards):
    _, _, lost, replicas, later = hazards.findings()
    assert [line_of(found).split("# ")[1] for found in (lost, replicas, later)] == [
        "The third.",
        "The fourth.",
        "The fifth.",
    ]
    assert (lost["op"], lost["rule"]) == ("aten.zero_.default", "S(0) -> R")
    assert lost["detail"].startswith("a lost write: aten.select.int at hazards.py:")
    assert (replicas["op"], replicas["detail"].split(":")[0]) == ("aten.exp.default", "replicas that differ")
    assert hazards.ops[later["op"]]["correct"] == 39


def test_a_repro_holds_the_scripts_own_op_and_nothing_else_of_it(hazards):
    repro = hazards.findings()[1]["repro"]
    assert all(text in repro for text in ("def centre", "centre.register_fake", "ROWS =", "def by_rows_too"))
    assert not any(text in repro for text in ("def scale", "manual_seed", "shardbot"))


def test_a_repro_shows_the_fault_with_torch_alone(hazards):
    status, printed = run_repro(hazards.findings()[0])
    assert (status, "MISMATCH" in printed) == (1, True)


def test_what_was_not_compared_is_listed(hazards):
    reasons = {op: row["not_checked"] for op, row in hazards.ops.items()}
    assert reasons["aten.sin.default"] == "a tensor has more than 300,000 elements"
    assert reasons["aten.tanh.default"] == "not every rank of its mesh made the call"
    assert "random" in reasons["aten.bernoulli_.float"]
    assert "loss_parallel" in reasons["aten.nll_loss_backward.default"]
    assert "already differs between ranks" in reasons["aten.log1p.default"]
    assert any(re.search(r"in step: .*aten.sign.default \(2\)", note) for note in hazards.report["notes"])
    assert any(re.search(r"allowance for repeats: .*aten.detach.default \(\d+\)", n) for n in hazards.report["notes"])


def test_an_error_is_told_beside_the_findings_and_no_process_is_left(hazards):
    assert "on rank 1, the script raises ValueError: ['--json', 'mine'] (hazards.py:" in hazards.report["notes"][0]
    left = [int(pid) for pid in re.findall(r"left behind (\d+)", hazards.stdout)]
    assert len(left) == 2
    assert not [pid for pid in left if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def test_a_script_that_hangs_is_ended_and_says_where(tmp_path):
    (script := tmp_path / "hangs.py").write_text(
        "import os, time\nif os.environ['RANK'] == '1':\n    time.sleep(600)\n"
    )
    ran = trace(tmp_path, "--timeout", 5, script)
    assert ran.status == 3
    assert ran.report["undecided_because"] == "the script hangs, with no op for 5 s: rank 1 waits at hangs.py:3"


def test_closing_the_terminal_leaves_no_process_and_no_notes(tmp_path):
    (script := tmp_path / "waits.py").write_text("import os, time\nos.write(1, b'started\\n')\ntime.sleep(600)\n")
    (scratch := tmp_path / "scratch").mkdir()
    command = ["env", "--default-signal=HUP", f"TMPDIR={scratch}", sys.executable, "-m", "shardbot", "trace", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
        below = psutil.Process(process.pid).children(recursive=True)
        assert list(scratch.glob("shardbot-*"))
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 128 + signal.SIGHUP
    assert len(below) == 3
    assert not [own for own in psutil.wait_procs(below, 2)[1] if own.status() != "zombie"]
    assert not list(scratch.glob("shardbot-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import torch\ntorch.ones(2).sum()", "no op ran on a DTensor"),
        ("import os\nos.kill(os.getpid(), 9)", "the script is killed by SIGKILL"),
        ("import sys\nsys.exit(4)", "the script exits with 4"),
    ],
)
def test_checking_nothing_is_no_pass(tmp_path, source, why):
    (script := tmp_path / "script.py").write_text(source)
    ran = trace(tmp_path, script)
    assert ran.status == 3
    assert why in ran.report["undecided_because"]


def test_a_missing_script_is_wrong_usage(tmp_path):
    ran = trace(tmp_path, tmp_path / "absent.py")
    assert (ran.status, "absent.py" in ran.stderr) == (2, True)
