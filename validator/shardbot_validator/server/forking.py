"""A fork server: import torch once, then run each task in a child of its own, under limits.

It reads one request per line and writes one reply per line, in the order that tasks end. Requests come from the bot,
which is trusted, so they are pickled. Replies come from a tree's code, so they are JSON: `{"id", "result"}` or
`{"id", "failure"}`.
"""

import base64
import contextlib
import ctypes
import gc
import json
import mmap
import os
import pickle
import pkgutil
import resource
import selectors
import signal
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from shardbot_validator.protocol.tasks import Explained, Request, TaskFailure
from shardbot_validator.server.crashes import Trail
from shardbot_validator.server.patience import Patience

PR_SET_PDEATHSIG = 1
_REQUESTS, _REPLIES = 201, 202
"""Fixed, so that a server which is forked from another lets go of that one's."""


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass
class _Child:
    request: Request
    pid: int
    trail: Trail
    patience: Patience
    output: bytearray = field(default_factory=bytearray)
    killed_for: TaskFailure | None = None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def enforce_limits(self) -> None:
        # Resident memory is polled because CUDA reserves far more address space than RLIMIT_AS could allow.
        resident = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        if resident > self.request.memory_mib << 20:
            self.killed_for = TaskFailure("out of memory", f"used more than {self.request.memory_mib} MiB of memory")
        elif self.patience.left < 0:
            self.killed_for = TaskFailure("stalled", f"timed out at {self.request.wall_seconds} s")
        if self.killed_for:
            self.kill()

    def _failure(self, status: int) -> TaskFailure:
        if status == -signal.SIGXCPU:
            return TaskFailure("out of CPU", f"timed out at {self.request.cpu_seconds} CPU s")
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return TaskFailure("crashed", f"crashed with {how}", self.trail.last_call)

    def reply(self) -> bytes:
        self.kill()
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self.output.endswith(b"\n"):
            return bytes(self.output)
        return _reply(self.request, failure=self.killed_for or self._failure(status))


def _reply(request: Request, **outcome: object) -> bytes:
    return json.dumps({"id": request.id, **outcome}, default=vars).encode() + b"\n"


def _run(request: Request) -> bytes:
    try:
        return _reply(request, result=pkgutil.resolve_name(request.handler)(**request.arguments))
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, Explained):
            return _reply(request, failure=TaskFailure(error.kind, str(error)))
        return _reply(request, failure=TaskFailure("raised", f"{type(error).__name__}: {error}"))


def _fork(request: Request) -> tuple[int, _Child]:
    trail, (reader, writer) = Trail(request.crashed), os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            die_with_parent()
            trail.follow()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(ValueError):  # A sandbox's lower limit stands.
                resource.setrlimit(resource.RLIMIT_CPU, (request.cpu_seconds, request.cpu_seconds + 5))
            with open(writer, "wb", closefd=False) as pipe:
                pipe.write(_run(request))
        finally:
            os._exit(0)
    with contextlib.suppress(OSError):  # Both sides set it, since either may run first.
        os.setpgid(pid, pid)
    os.close(writer)
    return reader, _Child(request, pid, trail, Patience(request.wall_seconds, [pid]))


def serve() -> None:
    # Whatever a tree prints or reads must stay out of the protocol.
    requests, replies = (
        os.dup2(0, _REQUESTS, inheritable=False),
        os.fdopen(os.dup2(1, _REPLIES, inheritable=False), "wb"),
    )
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    children: dict[int, _Child] = {}
    selector = selectors.PollSelector()
    selector.register(requests, selectors.EVENT_READ)
    unread = b""
    while True:
        for key, _ in selector.select(timeout=0.1 if children else None):
            data = os.read(key.fd, 1 << 20)
            if key.fd != requests:
                children[key.fd].output += data
                if not data or data.endswith(b"\n"):
                    selector.unregister(key.fd)
                    os.close(key.fd)
                    replies.write(children.pop(key.fd).reply())
                continue
            if not data:
                for child in children.values():
                    child.reply()
                os._exit(0)  # Unloading torch takes a second and gains nothing.
            *lines, unread = (unread + data).split(b"\n")
            for request in (pickle.loads(base64.b64decode(line)) for line in lines):
                if request.in_a_fork:
                    replies.flush()
                    reader, child = _fork(request)
                    children[reader] = child
                    selector.register(reader, selectors.EVENT_READ)
                else:
                    gc.disable()
                    replies.write(_run(request))
                    gc.freeze()  # Or each child's collector would touch, and so copy, every page.
                    gc.enable()
        replies.flush()
        for child in children.values():
            child.enforce_limits()
