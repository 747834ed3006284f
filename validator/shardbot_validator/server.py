"""A fork server: import torch once, then run each task in a child of its own, under limits.

It reads one request per line and writes one reply per line, in the order that tasks end. Requests come from the bot,
which is trusted, so they are pickled. Replies come from a tree's code, so they are JSON: `{"id", "result"}` or
`{"id", "error"}`.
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
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WALL_PER_CPU_SECOND = 5  # A busy machine must not look like a hang.
PR_SET_PDEATHSIG = 1
_DOING_BYTES = 256
_doing = mmap.mmap(-1, _DOING_BYTES)


def say_what_runs(text: str) -> None:
    """Say what this task is doing. If it dies, the reply carries the last text."""
    _doing[:] = text.encode()[:_DOING_BYTES].ljust(_DOING_BYTES, b"\0")


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass
class _Child:
    request: dict[str, Any]
    pid: int
    doing: mmap.mmap
    deadline: float
    output: bytearray = field(default_factory=bytearray)
    killed_because: str | None = None

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def enforce_limits(self) -> None:
        # Resident memory is polled because CUDA reserves far more address space than RLIMIT_AS could allow.
        resident = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        if resident > self.request["memory_bytes"]:
            self.killed_because = f"used more than {self.request['memory_bytes'] >> 20} MiB of memory"
        elif time.monotonic() > self.deadline:
            self.killed_because = f"timed out at {self.request['cpu_seconds'] * WALL_PER_CPU_SECOND} s"
        if self.killed_because:
            self.kill()

    def reply(self) -> bytes:
        self.kill()
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self.output.endswith(b"\n"):
            return bytes(self.output)
        if self.killed_because:
            error = self.killed_because
        elif status == -signal.SIGXCPU:
            error = f"timed out at {self.request['cpu_seconds']} CPU s"
        else:
            error = f"crashed with {signal.Signals(-status).name if status < 0 else f'exit status {status}'}"
        doing = self.doing[:].rstrip(b"\0").decode(errors="replace")
        return _encode({"id": self.request["id"], "error": error, "doing": doing})


def _encode(reply: dict[str, Any]) -> bytes:
    return json.dumps(reply, default=vars).encode() + b"\n"


def _run(request: dict[str, Any]) -> bytes:
    try:
        return _encode({"id": request["id"], "result": pkgutil.resolve_name(request["task"])(**request["arguments"])})
    except BaseException as error:
        traceback.print_exc()
        return _encode({"id": request["id"], "error": f"{type(error).__name__}: {error}"})


def _fork(request: dict[str, Any]) -> tuple[int, _Child]:
    global _doing
    _doing = mmap.mmap(-1, _DOING_BYTES)
    reader, writer = os.pipe()
    seconds = request["cpu_seconds"]
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            die_with_parent()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with contextlib.suppress(ValueError):  # A sandbox's lower limit stands.
                resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
            with open(writer, "wb", closefd=False) as pipe:
                pipe.write(_run(request))
        finally:
            os._exit(0)
    with contextlib.suppress(OSError):  # Both sides set it, since either may run first.
        os.setpgid(pid, pid)
    os.close(writer)
    return reader, _Child(request, pid, _doing, time.monotonic() + seconds * WALL_PER_CPU_SECOND)


def serve() -> None:
    # Whatever a tree prints or reads must stay out of the protocol.
    requests, replies = os.dup(0), os.fdopen(os.dup(1), "wb")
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
                if request["fork"]:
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


if __name__ == "__main__":
    # Tasks import this module by name; they must see the same `_doing` as the loop.
    pkgutil.resolve_name("shardbot_validator.server:serve")()
