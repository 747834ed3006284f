"""`shardbot parity`, on real ranks. Most runs fork from this process, which spares each an import of torch."""

import atexit
import gc
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from shardbot_validator.checks.apart import in_a_fork, start_afresh
from shardbot_validator.protocol.traced import MAX_TRACED_ELEMENTS, Launch
from shardbot_validator.tracing.parity.runs import compare_with_one_rank

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

MISTAKES = Path(__file__).with_name("mistakes.py")
SHARE, DOUBLE, HALF = "one rank's share only", "factor of 2, the number", "factor of 1/2"
PLACED = {
    "fused_projection": ("down (Linear)", "output in step 1", "Its input, made in Net, is already off"),
    "forward_not_reduced": ("head (Linear)", "output in step 1", f"which down (Linear) gave, is already {SHARE}"),
    "result_not_reduced": ("down (Linear)", "output in step 1", SHARE),
    "backward_not_reduced": ("norm.bias", "gradient in step 1", SHARE),
    "gathered_backwards": ("down (Linear)", "output in step 1", "permuted along dim 2"),
    "share_called_an_average": ("dropout (Dropout)", "output in step 1", HALF),
    "local_gradient": ("gate", "gradient in step 1", SHARE),
    "replicas_seeded_apart": ("head.weight", "initial value", "different between ranks"),
    "shards_seeded_alike": ("up.weight", "initial value", "the same piece on every rank"),
    "shards_for_their_own_fan_in": ("extra.weight", "initial value", "1.4 times as large"),
    "dropout_seeded_apart": ("dropout (Dropout)", "output in step 1", "need the same seed"),
    "replicas_get_other_data": ("up (Linear)", "input in step 1", "declared Replicate"),
    "every_rank_gets_the_first_part": ("Net", "input in step 1", "the same piece on every rank"),
    "loss_summed_then_averaged": ("head.bias", "gradient in step 1", HALF),
    "clipped_by_the_local_norm": ("head.bias", "gradient in step 1", "It was right after backward"),
    "sequence_parallel_norm": ("norm.bias", "gradient in step 1", "Each rank had its share after backward"),
    "accumulated_without_a_sync": ("head.bias", "gradient in step 1", SHARE),
    "batch_statistics": ("norm (BatchNorm1d)", "output in step 1", "No input of it departs"),
    "rate_scaled": ("norm.weight", "updated value in step 1", "Its learning rate is 0.02, and 0.01 on one rank"),
    "updated_by_hand": ("norm.weight", "updated value in step 1", DOUBLE),
    "mixed_precision_on_several_ranks_only": ("head.bias", "gradient in step 1", HALF),
    "experts_numbered_from_zero": ("Experts", "output in step 1", "off by"),
    "no_module": ("parameter 1", "gradient in step 1", DOUBLE),
    "a_loader_that_never_ends": ("head.bias", "gradient in step 4", "The loss already differs"),
    "padded_vocabulary": ("0.weight", "gradient in step 1", "The loss already differs"),
    "uneven_logits_and_tied_weights": ("0.weight", "gradient in step 1", "off by"),
    "positions_of_a_zigzag": ("Positioned", "input 1 in step 1", "the same piece on every rank"),
    "labels_shifted_in_each_piece": ("WithItsLoss", "input labels in step 1", "permuted along dim 1"),
    "routed_in_bfloat16": ("net.dropout (Dropout)", "output in step 1", DOUBLE),
    "diluted_in_bfloat16": ("down (Linear)", "output in step 1", DOUBLE),
    "pipeline": ("3.0.bias", "gradient in step 1", "factor of 2"),
    "sharded_optimizer_by_hand": ("norm.weight", "updated value in step 1", "of the update"),
    "only_a_backward": ("2.bias", "gradient in step 1", SHARE),
    "bias_on_every_rank_in_inference": ("down (Linear)", "output in step 1", "different between ranks"),
    "hidden_by_a_linear_loss": ("dropout (Dropout)", "output in step 1", "Its input, made in Net, is already so"),
}
NOT_COMPARABLE = {
    "a_batch_for_each_rank": ("Net gets other data at mistakes.py:", "Make one global batch"),
    "dropout_on_pieces": ("dropout (Dropout) draws other random numbers", "Set dropout to 0"),
    "shards_drawn_apart": ("up.weight starts from other random numbers", "from one seed and then shard it"),
    "never_the_same_twice": ("initial weights differ from run to run", "Seed each generator"),
    "lost_in_bfloat16": ("the output of down (Linear) differs, to no visible effect", "Compare in float32"),
    "a_share_in_inference": ("no output of the model was compared", "each rank has a share of it"),
    "needs_two_ranks": ("the run on one rank fails: the script raises", "WORLD_SIZE=1"),
}
IN_CI = {
    "fused_projection",
    "forward_not_reduced",
    "shards_seeded_alike",
    "accumulated_without_a_sync",
    "rate_scaled",
    "a_batch_for_each_rank",
    "never_the_same_twice",
}


def each_of(names):
    return [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in names]


def compared(folder, *arguments):
    script = [str(MISTAKES), *arguments]
    launch = Launch(
        command="parity", script=script, world_size=2, max_elements=MAX_TRACED_ELEMENTS, timeout=300, steps=5
    )

    def apart():
        start_afresh()
        atexit._clear()  # Or each rank would clean up after pytest.
        gc.freeze()
        return compare_with_one_rank(launch, folder)

    folder.mkdir()
    for module in ("_dynamo", "distributed.fsdp", "distributed.optim", "distributed.pipelining"):
        importlib.import_module(f"torch.{module}")  # Once for all runs.
    return in_a_fork(apart, 900)


@pytest.mark.parametrize("name", each_of(PLACED))
def test_a_mistake_is_placed_and_the_run_passes_without_it(tmp_path, name):
    right, wrong = (compared(tmp_path / variant, name, variant) for variant in ("right", "wrong"))
    assert (right.faults, right.why_undecided) == ([], None)
    op, tensor, how = PLACED[name]
    first = wrong.faults[0]
    assert (first.op, first.rule, Path(first.source.path).name) == (op, tensor, MISTAKES.name)
    assert how in first.detail


@pytest.mark.parametrize("name", each_of(NOT_COMPARABLE))
def test_runs_that_cannot_be_compared_say_how_to_mend_that(tmp_path, name):
    traced = compared(tmp_path / "run", name, "right")
    assert not traced.faults
    assert all(text in traced.why_undecided for text in NOT_COMPARABLE[name])


def test_replicas_that_drift_are_a_fault_whatever_the_data(tmp_path):
    [fault] = compared(tmp_path / "run", "a_batch_for_each_rank", "wrong").faults
    assert (fault.op, fault.rule) == ("norm.weight", "updated value in step 1")


def parity(tmp_path, *arguments):
    files = [word for kind in ("json", "markdown", "html") for word in (f"--{kind}", tmp_path / kind)]
    command = [sys.executable, "-m", "shardbot", "parity", *files, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done, json.loads((tmp_path / "json").read_text())


def test_the_command_names_the_first_departure_in_every_view(tmp_path):
    done, report = parity(tmp_path, "--steps", "1", MISTAKES, "loss_summed_then_averaged", "wrong")
    assert (done.returncode, report["verdict"], report["run"]["command"]) == (1, "fail", "parity")
    assert [finding["op"] for finding in report["findings"]] == ["head.bias", "head.weight", "down.bias", "down.weight"]
    assert ".backward()" in MISTAKES.read_text().splitlines()[report["findings"][0]["source"]["line"] - 1]
    assert done.stdout.splitlines()[-1].startswith(
        "The first to depart from one rank is head.bias: its gradient in step 1"
    )
    for view in (done.stdout, (tmp_path / "markdown").read_text(), (tmp_path / "html").read_text()):
        assert "The first to depart from one rank" in view
        assert "one over the number of ranks" in view


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transformer_under_fsdp_and_tensor_parallel_agrees(tmp_path, dtype):
    script = MISTAKES.parents[1] / "transformer.py"
    done, report = parity(tmp_path, "--world-size", "4", script, "--dropout", "0", "--dtypes", dtype)
    assert (done.returncode, report["findings"]) == (0, [])
    assert report["effort"]["cases"] > 200
