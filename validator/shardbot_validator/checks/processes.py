"""Real ranks: forked processes joined by gloo, which answer one request after another."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from types import TracebackType
from typing import Any, cast

import torch.distributed as dist

from shardbot_validator.protocol.tasks import Explained
from shardbot_validator.server.forking import die_with_parent
from shardbot_validator.server.patience import Patience

_SECONDS = 30
_SECONDS_TO_COMPILE = 180
_MOST_SILENCES = 3
_SECONDS_AFTER_AN_ERROR = 5


class RanksFailed(Explained):
    kind = "stalled"


class Silent:
    """In place of the answer of a rank that died, or never answered."""


def _serve(rank: int, size: int, store: str, parent: Connection, answer: Callable[[Any], Any]) -> None:
    die_with_parent()
    try:
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
        parent.send_bytes(pickle.dumps(None))
        while True:
            # Plain pickle, since multiprocessing's own would put each tensor in shared memory.
            parent.send_bytes(pickle.dumps(answer(pickle.loads(parent.recv_bytes()))))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


class RankProcesses:
    """One group serves many requests. It starts anew after an error that may have left a collective half done."""

    def __init__(self, size: int, answer: Callable[[Any], Any], is_error: Callable[[Any], bool]) -> None:
        self._size, self._answer, self._is_error = size, answer, is_error
        self._processes: list[Any] = []
        self._ranks: list[Connection] = []
        self._folder = tempfile.TemporaryDirectory()
        self._starts = self._silences = 0

    def __enter__(self) -> "RankProcesses":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stop()
        self._folder.cleanup()

    def _start(self) -> None:
        context, self._starts = multiprocessing.get_context("fork"), self._starts + 1
        store = f"{self._folder.name}/{self._starts}"
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = (rank, self._size, store, theirs, self._answer)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._ranks.append(ours)
        if any(answer is Silent for answer in self._answers(_SECONDS)):
            self._stop()
            raise RanksFailed(f"{self._size} real ranks did not start over gloo")

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes, self._ranks = [], []

    def _answers(self, seconds: int) -> list[Any]:
        answers: dict[Connection, Any] = {}
        pids = [process.pid for process in self._processes]
        patience = Patience(seconds, pids)
        while (waiting := [rank for rank in self._ranks if rank not in answers]) and (left := patience.left) > 0:
            for rank in cast(list[Connection], wait(waiting, left)):
                try:
                    answers[rank] = pickle.loads(rank.recv_bytes())
                except (EOFError, OSError):
                    answers[rank] = Silent
                if answers[rank] is Silent or self._is_error(answers[rank]):
                    patience = Patience(min(patience.left, _SECONDS_AFTER_AN_ERROR), pids)
        return [answers.get(rank, Silent) for rank in self._ranks]

    def _ask_once(self, request: object, seconds: int) -> list[Any]:
        if self._silences == _MOST_SILENCES:
            raise RanksFailed("real ranks keep dying or giving no answer")
        if not self._processes:
            self._start()
        for rank in self._ranks:
            with contextlib.suppress(OSError):  # One that has died is silent.
                rank.send_bytes(pickle.dumps(request))
        answers = self._answers(seconds)
        errors = [answer is Silent or self._is_error(answer) for answer in answers]
        if any(errors) and (not all(errors) or any(answer is Silent for answer in answers)):
            self._stop()
        self._silences += all(answer is Silent for answer in answers)
        return answers

    def ask(self, request: object, *, compiles: bool = False) -> list[Any]:
        """Each rank's answer, or `Silent`. Silence that no rank's error explains is put to new ranks once more."""
        seconds = _SECONDS_TO_COMPILE if compiles else _SECONDS
        answers = self._ask_once(request, seconds)
        given = [answer for answer in answers if answer is not Silent]
        is_lost = len(given) < len(answers) and not any(map(self._is_error, given))
        return self._ask_once(request, seconds) if is_lost else answers
