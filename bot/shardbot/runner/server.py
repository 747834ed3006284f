"""The bot's end of the validator's fork server: one process per tree, whose replies are untrusted."""

import base64
import contextlib
import functools
import itertools
import json
import logging
import os
import pickle
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import IO, Any, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from shardbot.errors import Cancelled
from shardbot.runner.host import Host
from shardbot.trees.overlay import VALIDATOR, Tree
from shardbot_validator.server import WALL_PER_CPU_SECOND
from shardbot_validator.tasks import Task

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_CRASHES = 6
MAX_REPLY_BYTES = 64 << 20
MAX_ERROR_CHARACTERS = 1000
_ENV = {
    "PYTHONDONTWRITEBYTECODE": "1",  # The tree's folders are links into the installed torch.
    "PYTHONHASHSEED": "0",
    "PYTHONWARNINGS": "ignore",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking for a GPU must not start CUDA, which would forbid forking.
}


class TaskFailed(Exception):
    """A task raised, crashed or went over a limit. The message comes from the tree's code: it is only text."""

    def __init__(self, reason: str, doing: str = "") -> None:
        super().__init__(reason[:MAX_ERROR_CHARACTERS])
        self.doing = doing
        """What the task last said that it was running."""


class ServerEnded(TaskFailed):
    """The whole server is gone, as when the sandbox stops it. That says nothing about the task that was waiting."""


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def parse(kind: type[T], reply: object) -> T:
    try:
        return _adapter(kind).validate_python(reply)  # type: ignore[no-any-return,arg-type]
    except ValidationError as error:
        raise TaskFailed(f"the validator's reply is malformed: {error.errors()[0]['msg']}") from error


def reply_type(task: Task[T]) -> type[T]:
    return get_args(type(task).__orig_bases__[0])[0]  # type: ignore[attr-defined,no-any-return]


class Server:
    """Runs `shardbot_validator` functions in a tree. Any number of threads may call it at once."""

    def __init__(self, process: subprocess.Popen[bytes], tree: Tree, host: Host) -> None:
        assert process.stdin and process.stdout and process.stderr
        self.tree = tree
        self._stdin = process.stdin
        self._cancelled = host.cancelled
        self._ids = itertools.count()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self._writing = threading.Lock()
        self._printed: deque[str] = deque(maxlen=3)
        self._ended = threading.Event()
        threading.Thread(target=self._read_replies, args=(process.stdout,), daemon=True).start()
        threading.Thread(target=self._read_printed, args=(process.stderr,), daemon=True).start()

    def run(self, task: Task[T], *, cpu_seconds: int = 120, memory_mib: int = 4096) -> T:
        number = next(self._ids)
        reply = self._waiting[number] = Future()
        limits = {"fork": not task.in_server, "cpu_seconds": cpu_seconds, "memory_bytes": memory_mib << 20}
        request = {"id": number, "task": f"shardbot_validator.{task.handler}", "arguments": vars(task), **limits}
        # A stuck server stops reading, and a blocked write could not be cancelled.
        threading.Thread(
            target=self._write, args=(base64.b64encode(pickle.dumps(request)) + b"\n",), daemon=True
        ).start()
        deadline = time.monotonic() + cpu_seconds * WALL_PER_CPU_SECOND + 30
        while not wait([reply], timeout=0.1).done:
            if self._cancelled.is_set():
                raise Cancelled
            if self._ended.is_set() and not reply.done():
                raise ServerEnded(f"the validator ended early: {' '.join(self._printed) or 'it printed nothing'}")
            if time.monotonic() > deadline:
                self._ended.set()
                raise TaskFailed(f"timed out at {cpu_seconds * WALL_PER_CPU_SECOND} s")
        if "result" not in (answer := reply.result()):
            reason = str(answer.get("error")).replace(f"{self.tree.root}/", "")
            raise TaskFailed(reason, str(answer.get("doing", "")))
        return parse(reply_type(task), answer["result"])

    def _write(self, line: bytes) -> None:
        with self._writing, contextlib.suppress(OSError, ValueError):
            self._stdin.write(line)
            self._stdin.flush()

    def _read_replies(self, stream: IO[bytes]) -> None:
        try:
            with stream:
                while line := stream.readline(MAX_REPLY_BYTES):
                    reply = json.loads(line)
                    self._waiting.pop(reply["id"]).set_result(reply)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._printed.append("its reply was malformed or too large")
        finally:
            self._ended.set()

    def _read_printed(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(MAX_ERROR_CHARACTERS):
                self._printed.append(line.decode(errors="replace").strip())
                log.debug("validator: %r", self._printed[-1])

    def hang_up(self) -> None:
        """Let the server end and reap its children, so that none is orphaned."""
        if self._writing.acquire(timeout=0.2):
            with contextlib.suppress(OSError):
                self._stdin.close()
            self._writing.release()
            self._ended.wait(0.5)


@contextlib.contextmanager
def start_server(tree: Tree, host: Host, *, gpu: bool = False) -> Iterator[Server]:
    """The GPU is hidden unless asked for: once torch has seen one, a fork can use neither CUDA nor autograd."""
    build = tree.build
    command = [build.python, "-P", "-m", "shardbot_validator.server"]
    env = _ENV | {"PYTHONPATH": os.pathsep.join(filter(None, [str(tree.root), os.environ.get("PYTHONPATH")]))}
    env |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    with host.launcher(command, env=env, readable=[tree.root, VALIDATOR, build.torch, *build.folders]) as process:
        engine = Server(process, tree, host)
        try:
            yield engine
        finally:
            engine.hang_up()


def surviving_crashes(attempt: Callable[[list[str]], T]) -> T:
    """Repeats a task that crashes, passing it the what its earlier attempts were running: the calls to leave out."""
    crashing: list[str] = []
    while True:
        try:
            return attempt(crashing)
        except TaskFailed as failure:
            log.info("a task failed at %r: %r", failure.doing, str(failure))
            if not (str(failure).startswith("crashed") and failure.doing) or len(crashing) == MAX_CRASHES:
                raise
            crashing.append(failure.doing)
