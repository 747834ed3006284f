"""The runs that `parity` makes, one after another, so that a script's own ports and files do not clash."""

import sys
from dataclasses import replace
from pathlib import Path

from shardbot_validator.checks.apart import in_a_fork, start_afresh
from shardbot_validator.protocol.traced import Launch, Traced
from shardbot_validator.tracing.launching import Job, start
from shardbot_validator.tracing.parity.judging import Runs, judge
from shardbot_validator.tracing.parity.notes import Step, Store, read_steps
from shardbot_validator.tracing.parity.nudging import Nudger
from shardbot_validator.tracing.parity.watching import Watcher

_SECONDS = 3600
_ON_ONE_RANK = "The script must run with WORLD_SIZE=1 too: take its mesh's shape from the world size."


def compare_with_one_rank(launch: Launch, folder: Path) -> Traced:
    """Raises ForkFailed."""
    (tensors := folder / "tensors").mkdir()
    store, here = Store(tensors, launch.max_elements), Path.cwd()

    def run(name: str, world_size: int, nudger: Nudger | None = None) -> tuple[list[list[Step]], str | None]:
        if not nudger:
            print(f"shardbot: running the script on {name}", file=sys.stderr, flush=True)
        job = Job(
            launch=launch,
            folder=folder / name,
            world_size=world_size,
            watch=lambda rank: Watcher(rank, store, launch.steps, nudger).watching(),
            is_silent=nudger is not None,
        )
        ranks = start(job)
        failure = ranks.wait()
        ranks.let_them_exit()
        return [read_steps(job.folder / str(rank)) for rank in range(world_size)], failure

    def judged(runs: Runs) -> Traced:
        def apart() -> Traced:
            start_afresh()
            return judge(runs, store, here)

        return in_a_fork(apart, _SECONDS)  # This process must start no thread, as it has more ranks to fork.

    ranks, failure = run(f"{launch.world_size} ranks", launch.world_size)
    if failure and not all(ranks):
        return Traced(failure=failure)
    (one,), alone = run("one rank", 1)
    failure = failure or (alone and f"the run on one rank fails: {alone.removeprefix('on rank 0, ')}. {_ON_ONE_RANK}")
    runs = Runs(one, ranks, [])
    traced = judged(runs)
    # Most runs in float32 agree so closely that there is no need to measure their rounding.
    for sign in (1, -1):
        if not (traced.faults or (traced.gap and not failure)):
            break
        (nudged,), nudged_failure = run(f"nudged by {sign}", 1, Nudger(sign, runs.coarser_epsilon))
        if len(nudged) < len(one):
            why = (nudged_failure or "the script makes fewer steps").removeprefix("on rank 0, ")
            return Traced(failure=f"the run's rounding could not be measured: with its last digits changed, {why}")
        runs = replace(runs, nudged=[*runs.nudged, nudged])
        traced = judged(runs)
    return replace(traced, failure=failure)
