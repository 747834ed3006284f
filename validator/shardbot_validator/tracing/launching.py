"""Runs a script on each rank as torchrun would, watched. The ranks are forks, so torch is imported once."""

import atexit
import contextlib
import faulthandler
import gc
import io
import mmap
import os
import random
import re
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from shardbot_validator.internals.library import is_in_torch
from shardbot_validator.library.importing import where_it_raised
from shardbot_validator.protocol.traced import Launch
from shardbot_validator.server.forking import die_with_parent
from shardbot_validator.tracing.lines import OURS

_SECONDS_AFTER_A_FAILURE = 5
_SECONDS_AFTER_A_STOP = 10
_SECONDS_TO_EXIT = 30
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Rank:
    """What a watcher gets from the launcher, inside a rank."""

    number: int
    folder: Path
    pulse: mmap.mmap

    def beat(self) -> None:
        """Shows that the script does not hang."""
        self.pulse[0] = 1

    def stop(self) -> NoReturn:
        """Ends the script here. The process stays until it is killed, as other ranks may still be reading from it."""
        sys.stdout.flush()
        (self.folder / "stopped").touch()
        write_whole(self.folder / "ended", "")
        while True:
            signal.pause()


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of the script."""

    launch: Launch
    folder: Path
    world_size: int
    watch: Callable[[Rank], contextlib.AbstractContextManager[None]]
    afterwards: Callable[[Rank], None] = lambda rank: None
    """Runs in each rank once the script is over, while its ops and rules still exist."""
    is_silent: bool = False

    def file(self, rank: int, name: str) -> Path:
        return self.folder / str(rank) / name


def write_whole(file: Path, text: str) -> None:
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
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith((OURS, "<frozen runpy"))]
    sys.stderr.write("".join(shown.format()))


def _exit() -> None:
    """What a script may count on as the interpreter ends. Taking torch apart too would cost each rank a second."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for file in (sys.stdout, sys.stderr, *(own for own in gc.get_objects() if issubclass(type(own), io.IOBase))):
        with contextlib.suppress(Exception):  # It is closed already.
            file.flush()


def _be_a_rank(job: Job, rank: Rank, port: int) -> None:
    die_with_parent()
    os.environ.update(_environment(rank.number, job.world_size, port))
    # Where the script sets no seed, ranks draw different numbers as under torchrun, and each the same in every run.
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0x5EED0000 + rank.number)
    for stream in (1, 2) if job.is_silent else ():
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    faulthandler.register(signal.SIGUSR1, stack := (rank.folder / "stack").open("w"), all_threads=False)
    sys.argv, own_process = list(job.launch.script), os.getpid()
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    kept: Any = stack  # The script's globals: an op lives only as long as its `Library`.
    failure = ""
    try:
        with job.watch(rank):
            kept = [kept, runpy.run_path(sys.argv[0], run_name="__main__")]
    except SystemExit as error:
        if os.getpid() != own_process:
            raise
        kept, failure = [kept, error], f"exits with {error.code!r}" if error.code else ""
    except BaseException as error:
        _print_as_without_us(error)
        kept, failure = [kept, error], f"raises {where_it_raised(error)}"
    sys.stdout.flush()
    if os.getpid() == own_process:
        write_whole(rank.folder / "ended", failure)
        job.afterwards(rank)
    _exit()


class Ranks:
    def __init__(self, job: Job, processes: list[int], pulse: mmap.mmap) -> None:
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
        own = (f" at {Path(f).name}:{line}" for f, line in frames if not (is_in_torch(f) or f.startswith((OURS, "<"))))
        return f"rank {rank} waits{next(own, '')}"

    def _is_stopped(self, rank: int) -> bool:
        return self._job.file(rank, "stopped").exists()

    def _until_they_end(self) -> str | None:
        last_op = last_without_a_failure = time.monotonic()
        while len(self.ended) < self._job.world_size:
            time.sleep(_POLL_SECONDS)
            self.poll()
            now = time.monotonic()
            if self._pulse[0]:
                self._pulse[0], last_op = 0, now
            if not any(self.ended.values()):
                last_without_a_failure = now
                if now - last_op > _SECONDS_AFTER_A_STOP and any(map(self._is_stopped, self.ended)):
                    break  # The others wait for that rank, as a pipeline's later stages do.
                if now - last_op > self._job.launch.timeout:
                    waiting = [self._where(rank) for rank in self.alive if rank not in self.ended]
                    return f"the script hangs, with no op for {self._job.launch.timeout} s: {'; '.join(waiting[:4])}"
            elif now - last_without_a_failure > _SECONDS_AFTER_A_FAILURE:
                break
        return next((f"on rank {rank}, the script {how}" for rank, how in self.ended.items() if how), None)

    def _kill(self, ranks: list[int]) -> None:
        for rank in ranks:
            os.kill(self.alive[rank], signal.SIGKILL)
            os.waitpid(self.alive.pop(rank), 0)

    def wait(self) -> str | None:
        """Why the script did not run to its end on every rank, or None. Only ranks that got there are left alive."""
        failure = self._until_they_end()
        self._kill([rank for rank in self.alive if rank not in self.ended or self._is_stopped(rank)])
        return failure

    def poll_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            time.sleep(_POLL_SECONDS)
            self.poll()

    def let_them_exit(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        self.poll_while(lambda: bool(self.alive) and time.monotonic() < deadline)
        self._kill(list(self.alive))


def start(job: Job) -> Ranks:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pulse, processes = mmap.mmap(-1, 1), []
    for number in range(job.world_size):
        (folder := job.folder / str(number)).mkdir(parents=True)
        if (process := os.fork()) == 0:
            try:
                _be_a_rank(job, Rank(number, folder, pulse), port)
                os._exit(0)
            except SystemExit as error:  # In a process that the script forked.
                _exit()
                os._exit(error.code if isinstance(error.code, int) else error.code is not None)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        processes.append(process)
    return Ranks(job, processes, pulse)
