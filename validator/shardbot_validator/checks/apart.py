"""Runs the engine in forks of a user's process, which has their ops and rules and must not be patched."""

import os
import pickle
import signal
import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from shardbot_validator.internals.running import forget_process_groups, leave_all_modes
from shardbot_validator.server.forking import die_with_parent

T = TypeVar("T")


class ForkFailed(RuntimeError):
    """It raised, crashed or ran out of time, which says nothing about a rule."""


def in_a_fork(work: Callable[[], T], seconds: int) -> T:
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About the parent's threads, which the fork never needs.
        child = os.fork()
    if child == 0:
        try:
            die_with_parent()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            try:
                reply = pickle.dumps((work(), None))
            except Exception as error:
                reply = pickle.dumps((None, (f"{type(error).__name__}: {error}", traceback.format_exc())))
            with os.fdopen(writer, "wb") as pipe:
                pipe.write(reply)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with os.fdopen(reader, "rb") as pipe:
            result, raised = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        result, raised = None, (f"it crashed, or took more than {seconds} s", "")
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if raised:
        failure = ForkFailed(raised[0])
        failure.add_note(raised[1])
        raise failure
    return result  # type: ignore[no-any-return]


def start_afresh() -> None:
    """Makes a fork like a validator's server: one thread, no process group, and none of the caller's settings."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # What goes wrong comes back as a result.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    leave_all_modes()
    forget_process_groups()
    torch.set_grad_enabled(True)
