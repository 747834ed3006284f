"""Runs a script on each rank as torchrun would, watched, and writes what that showed.

The ranks are forks of this process, so torch is imported once. The first rank makes the analysis, since only a process
that ran the script has its ops and rules; where it did not survive, this one does.
"""

import ctypes
import faulthandler
import json
import mmap
import os
import re
import runpy
import signal
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardbot_validator.checks.apart import ForkFailed
from shardbot_validator.internals.library import is_in_torch
from shardbot_validator.library.importing import where_it_raised
from shardbot_validator.protocol.results import Traced
from shardbot_validator.server.forking import die_with_parent
from shardbot_validator.tracing.analysis import analyse
from shardbot_validator.tracing.recording import Recorder

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_AFTER_A_FAILURE = 5
_SECONDS_TO_EXIT = 30
_POLL_SECONDS = 0.05
_OURS = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class _Job:
    folder: Path
    world_size: int
    max_elements: int
    timeout: int
    command: list[str]
    start: Path

    def file(self, rank: int, name: str) -> Path:
        return self.folder / str(rank) / name

    def write_result(self) -> None:
        try:
            result = analyse(self.folder, self.start)
        except ForkFailed as failure:
            traceback.print_exc()
            result = Traced(failure=f"the ranks' results could not be compared: {failure}")
        _write(self.folder / "result.json", json.dumps(result, default=vars))


def _write(file: Path, text: str) -> None:
    """Whole or not at all, since another process waits for it."""
    (draft := file.with_suffix(".part")).write_text(text, errors="replace")
    draft.replace(file)


def _environment(rank: int, size: int, port: int) -> dict[str, str]:
    numbers = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), 0),
        **{"GROUP_WORLD_SIZE": 1, "MASTER_PORT": port},
    }
    names = {"MASTER_ADDR": "127.0.0.1", "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
    return names | {name: str(number) for name, number in numbers.items()}


def _print_as_without_us(error: BaseException) -> None:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith((_OURS, "<frozen runpy"))]
    sys.stderr.write("".join(shown.format()))


def _be_a_rank(job: _Job, rank: int, port: int, pulse: mmap.mmap, may_analyse: int) -> None:
    """Returns for the interpreter to end as it would after the script, with its exit handlers."""

    def beat() -> None:
        pulse[0] = 1

    die_with_parent()
    os.environ.update(_environment(rank, job.world_size, port))
    torch.default_generator.seed()  # Or ranks that set no seed would draw the same numbers.
    np.random.seed()
    faulthandler.register(signal.SIGUSR1, stack := job.file(rank, "stack").open("w"), all_threads=False)
    sys.argv, own_process = job.command, os.getpid()
    sys.path.insert(0, str(Path(job.command[0]).resolve().parent))
    kept: Any = stack  # The script's globals: an op lives only as long as its `Library`.
    failure = ""
    try:
        with Recorder(job.folder / str(rank), job.max_elements).watching(beat):
            kept = [kept, runpy.run_path(job.command[0], run_name="__main__")]
    except SystemExit as error:
        if os.getpid() != own_process:
            raise
        kept, failure = [kept, error], f"exits with {error.code!r}" if error.code else ""
    except BaseException as error:
        _print_as_without_us(error)
        kept, failure = [kept, error], f"raises {where_it_raised(error)}"
    sys.stdout.flush()
    if os.getpid() == own_process:
        _write(job.file(rank, "ended"), failure)
        if rank == 0 and os.read(may_analyse, 1):
            job.write_result()


class _Ranks:
    def __init__(self, job: _Job, processes: list[int], pulse: mmap.mmap) -> None:
        self._job, self._pulse = job, pulse
        self.alive = dict(enumerate(processes))
        self.ended: dict[int, str] = {}
        """With its failure or an empty text, in the order in which they did."""

    def poll(self) -> None:
        exits = {rank: os.waitpid(process, os.WNOHANG) for rank, process in self.alive.items()}
        files = {rank: self._job.file(rank, "ended") for rank in exits if rank not in self.ended}
        said = sorted((file.stat().st_mtime_ns, rank) for rank, file in files.items() if file.exists())
        for rank, (process, status) in exits.items():
            if process:
                del self.alive[rank]
                code = os.waitstatus_to_exitcode(status)
                how = f"is killed by {signal.Signals(-code).name}" if code < 0 else f"exits with {code}" if code else ""
                if rank in files and not files[rank].exists():
                    self.ended[rank] = how
        self.ended |= {rank: files[rank].read_text() for _, rank in said}

    def _where(self, rank: int) -> str:
        os.kill(self.alive[rank], signal.SIGUSR1)
        time.sleep(10 * _POLL_SECONDS)
        frames = re.findall(r'File "(.+)", line (\d+)', self._job.file(rank, "stack").read_text())
        own = (f" at {Path(f).name}:{line}" for f, line in frames if not (is_in_torch(f) or f.startswith((_OURS, "<"))))
        return f"rank {rank} waits{next(own, '')}"

    def wait(self) -> str | None:
        """Why the script did not run to its end on every rank, or None."""
        last_op = last_without_a_failure = time.monotonic()
        while len(self.ended) < self._job.world_size:
            time.sleep(_POLL_SECONDS)
            self.poll()
            now = time.monotonic()
            if self._pulse[0]:
                self._pulse[0], last_op = 0, now
            if not any(self.ended.values()):
                last_without_a_failure = now
                if now - last_op > self._job.timeout:
                    waiting = [self._where(rank) for rank in self.alive if rank not in self.ended]
                    return f"the script hangs, with no op for {self._job.timeout} s: {'; '.join(waiting[:4])}"
            elif now - last_without_a_failure > _SECONDS_AFTER_A_FAILURE:
                break
        return next((f"on rank {rank}, the script {how}" for rank, how in self.ended.items() if how), None)

    def stop_the_unfinished(self) -> None:
        for rank in self.alive.keys() - self.ended.keys():
            os.kill(self.alive[rank], signal.SIGKILL)
            os.waitpid(self.alive.pop(rank), 0)


def _supervise(job: _Job, ranks: _Ranks, may_analyse: int) -> None:
    _write(job.folder / "failure", ranks.wait() or "")
    ranks.stop_the_unfinished()
    result = job.folder / "result.json"
    os.write(may_analyse, b"1")
    while 0 in ranks.alive and not result.exists():
        time.sleep(_POLL_SECONDS)
        ranks.poll()
    if not result.exists():
        job.write_result()
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while ranks.alive and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        ranks.poll()


def main() -> None:
    """It stays until it is killed, so that whatever the script left running can be found below it."""
    folder, world_size, max_elements, timeout, *command = sys.argv[1:]
    job = _Job(Path(folder), int(world_size), int(max_elements), int(timeout), command, Path.cwd())
    die_with_parent()
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with torch.compiler.set_stance("force_eager"):  # Imports Dynamo once for all ranks.
        pulse, (reader, writer), processes = mmap.mmap(-1, 1), os.pipe(), []
    for rank in range(job.world_size):
        (job.folder / str(rank)).mkdir()
        if (process := os.fork()) == 0:
            return _be_a_rank(job, rank, port, pulse, reader)
        processes.append(process)
    _supervise(job, _Ranks(job, processes, pulse), writer)
    _write(job.folder / "done", "")
    return signal.pause()


if __name__ == "__main__":
    main()
