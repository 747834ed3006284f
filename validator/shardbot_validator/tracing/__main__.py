"""The launcher's process. Its one argument is a folder that has `launch.json`, and gets `result.json`."""

import ctypes
import gc
import json
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from shardbot_validator.checks.apart import ForkFailed
from shardbot_validator.protocol.traced import Launch, Traced
from shardbot_validator.server.forking import die_with_parent
from shardbot_validator.tracing.analysis import analyse
from shardbot_validator.tracing.launching import Job, Rank, start, write_whole
from shardbot_validator.tracing.parity.runs import compare_with_one_rank
from shardbot_validator.tracing.recording import Recorder

_PR_SET_CHILD_SUBREAPER = 36


def _or_our_failure(compare: Callable[[], Traced]) -> Traced:
    try:
        return compare()
    except ForkFailed as failure:
        traceback.print_exc()
        return Traced(failure=f"the ranks' results could not be compared: {failure}")


def _trace(launch: Launch, folder: Path) -> Traced:
    """The first rank makes the analysis, since only a process that ran the script has its ops and rules."""
    analysed, here, (may_analyse, allow) = folder / "analysed", Path.cwd(), os.pipe()

    def write_analysis() -> None:
        (draft := folder / "draft").write_bytes(pickle.dumps(_or_our_failure(lambda: analyse(folder, here))))
        draft.replace(analysed)

    def afterwards(rank: Rank) -> None:
        if rank.number == 0 and os.read(may_analyse, 1):
            write_analysis()

    ranks = start(
        Job(
            launch=launch,
            folder=folder,
            world_size=launch.world_size,
            watch=lambda rank: Recorder(rank.folder, launch.max_elements).watching(rank.beat),
            afterwards=afterwards,
        )
    )
    failure = ranks.wait()
    os.write(allow, b"1")
    ranks.poll_while(lambda: 0 in ranks.alive and not analysed.exists())
    if not analysed.exists():  # The first rank did not survive.
        write_analysis()
    ranks.let_them_exit()
    traced: Traced = pickle.loads(analysed.read_bytes())
    return replace(traced, failure=failure or traced.failure)


def main() -> None:
    """It stays until it is killed, so that whatever the script left running can be found below it."""
    folder = Path(sys.argv[1])
    launch = Launch(**json.loads((folder / "launch.json").read_bytes()))
    die_with_parent()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with torch.compiler.set_stance("force_eager"):  # Imports Dynamo once for all ranks.
        gc.freeze()  # A rank that looks for the script's modules or files need not go through torch's objects.
    run = _trace if launch.command == "trace" else compare_with_one_rank
    write_whole(folder / "result.json", json.dumps(_or_our_failure(lambda: run(launch, folder)), default=vars))
    signal.pause()


if __name__ == "__main__":
    main()
