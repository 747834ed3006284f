"""The bot's end of the validator's fork server: one process per tree, whose replies are untrusted."""

import base64
import contextlib
import functools
import itertools
import json
import logging
import os
import pickle
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import IO, Any, ClassVar, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from shardbot.errors import Cancelled
from shardbot.runner.host import Host
from shardbot.runner.watchdog import STOPPED
from shardbot.trees.overlay import VALIDATOR, Tree
from shardbot_validator.protocol.report import UndecidedKind
from shardbot_validator.protocol.tasks import FailureKind, Request, Task, TaskFailure

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_CRASHES = 6
MAX_REPLY_BYTES = 64 << 20
MAX_ERROR_CHARACTERS = 1000
_CPU_SECONDS, _MEMORY_MIB = 120, 4096
_SLOWEST_MACHINE = 4
"""The server holds a task to its limits, which leave out waiting for a core. This is for a server that is stuck."""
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

    undecided_kind: ClassVar[UndecidedKind | None] = None

    def __init__(self, reason: str, kind: FailureKind = "raised", last_call: str = "") -> None:
        super().__init__(reason[:MAX_ERROR_CHARACTERS])
        self.kind, self.last_call = kind, last_call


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

    def __init__(self, stdin: IO[bytes], stdout: IO[bytes], stderr: IO[bytes], tree: Tree, host: Host) -> None:
        self.tree = tree
        self._stdin = stdin
        self._cancelled = host.cancelled
        self._ids = itertools.count()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self._writing = threading.Lock()
        self._printed: deque[str] = deque(maxlen=3)
        self._ended = threading.Event()
        threading.Thread(target=self._read_replies, args=(stdout,), daemon=True).start()
        threading.Thread(target=self._read_printed, args=(stderr,), daemon=True).start()

    def _request(self, task: Task[T], cpu_seconds: int, memory_mib: int) -> Request:
        return Request(
            id=next(self._ids),
            handler=f"{VALIDATOR.name}.{task.handler}",
            arguments=vars(task),
            in_a_fork=not task.in_server,
            cpu_seconds=cpu_seconds,
            memory_mib=memory_mib,
        )

    def send(self, task: Task[None]) -> None:
        """Waits for no reply, so it serves while a cancelled review unwinds."""
        request = self._request(task, _CPU_SECONDS, _MEMORY_MIB)
        self._waiting[request.id] = Future()
        self._write(request)

    def run(self, task: Task[T], *, cpu_seconds: int = _CPU_SECONDS, memory_mib: int = _MEMORY_MIB) -> T:
        """A task that dies in a call is repeated without that call, and one that stalls gets a second try."""
        request = self._request(task, cpu_seconds, memory_mib)
        has_stalled = False
        while True:
            try:
                return parse(reply_type(task), self._result_of(replace(request, id=next(self._ids))))
            except TaskFailed as failure:
                log.info("%s failed at %r: %r", task.handler, failure.last_call, str(failure))
                if failure.kind == "stalled" and not (has_stalled or self._ended.is_set()):
                    has_stalled = True
                elif failure.kind == "crashed" and failure.last_call and len(request.crashed) < MAX_CRASHES:
                    request = replace(request, crashed=(*request.crashed, failure.last_call))
                else:
                    raise

    def _result_of(self, request: Request) -> object:
        reply = self._waiting[request.id] = Future()
        # A stuck server stops reading, and a blocked write could not be cancelled.
        threading.Thread(target=self._write, args=(request,), daemon=True).start()
        deadline = time.monotonic() + request.wall_seconds * _SLOWEST_MACHINE + 30
        while not wait([reply], timeout=0.1).done:
            if self._cancelled.is_set():
                raise Cancelled
            if self._ended.is_set() and not reply.done():
                raise ServerEnded(f"the validator ended early: {' '.join(self._printed) or 'it printed nothing'}")
            if time.monotonic() > deadline:
                self._ended.set()
                raise TaskFailed(f"timed out at {request.wall_seconds} s", "stalled")
        if "result" in (answer := reply.result()):
            return answer["result"]
        failure = parse(TaskFailure, answer.get("failure"))
        message = re.sub(rf"({re.escape(str(self.tree.root))}|/proc/self/fd/\d+)/", "", failure.message)
        raise TaskFailed(message, failure.kind, failure.last_call)

    def _write(self, request: Request) -> None:
        line = base64.b64encode(pickle.dumps(request)) + b"\n"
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
                if line.startswith(STOPPED.encode()):  # What came before may be a flood, and would bury the reason.
                    self._printed.clear()
                self._printed.append(line.decode(errors="replace").strip())
                log.debug("validator: %r", self._printed[-1])

    def close(self) -> None:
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
    command = [build.python, "-P", "-m", "shardbot_validator.server", str(tree.root), str(build.torch)]
    env = _ENV | {"PYTHONPATH": os.pathsep.join(filter(None, [str(tree.root), os.environ.get("PYTHONPATH")]))}
    env |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    if host.trusts_the_code and not build.has_bytecode:  # Or each start would compile torch.
        env["PYTHONPYCACHEPREFIX"] = str(host.cache / "bytecode")
    with host.launcher(
        command, env=env, readable=[tree.root, VALIDATOR, *build.torch_folders, *build.folders]
    ) as process:
        assert process.stdin and process.stdout and process.stderr
        with contextlib.closing(Server(process.stdin, process.stdout, process.stderr, tree, host)) as server:
            yield server
