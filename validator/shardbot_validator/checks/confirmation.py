"""Runs repro scripts on real processes over gloo. Nothing blocks that has not failed here."""

import math
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from shardbot_validator.results import Confirmation
from shardbot_validator.server import die_with_parent
from shardbot_validator.startup import clear_caches

_SECONDS = 90
_SECONDS_AFTER_AN_ERROR = 1


def _rank(rank: int, scripts: list[dict[str, Any]], store: str, parent: Connection) -> None:
    die_with_parent()
    shape, device = scripts[0]["MESH"], scripts[0]["DEVICE"]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=math.prod(shape))
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.backends.cudnn.allow_tf32 = False
    mesh = init_device_mesh(device, shape)
    parent.send("ready")
    for script in scripts:
        parent.recv()
        clear_caches()
        try:
            parent.send("mismatch" if script["mismatch"](mesh) else "right")
        except Exception:
            parent.send("raises")
    parent.recv()
    os._exit(0)


def _answers(ranks: list[Connection]) -> list[str]:
    answers: dict[Any, str] = {}
    deadline = time.monotonic() + _SECONDS
    while (silent := [rank for rank in ranks if rank not in answers]) and time.monotonic() < deadline:
        for rank in cast(list[Connection], wait(silent, deadline - time.monotonic())):
            try:
                answers[rank] = rank.recv()
            except (EOFError, OSError):
                answers[rank] = "raises"
            if answers[rank] == "raises":
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_AN_ERROR)
    return [answers.get(rank, "unknown") for rank in ranks]


def _run_until_in_doubt(scripts: list[dict[str, Any]]) -> Iterator[Confirmation]:
    """One group of ranks serves script after script, until an error may have left a collective half done."""
    context = multiprocessing.get_context("fork")
    processes, ranks = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(math.prod(scripts[0]["MESH"])):
                ours, theirs = context.Pipe()
                processes.append(context.Process(target=_rank, args=(rank, scripts, f"{folder}/store", theirs)))
                processes[-1].start()
                theirs.close()
                ranks.append(ours)
            if set(_answers(ranks)) != {"ready"}:
                for _ in scripts:
                    yield "unknown"
                return
            for _ in scripts:
                for connection in ranks:
                    connection.send(None)
                answers = _answers(ranks)
                if "raises" in answers or "unknown" in answers:
                    yield "raises" if "raises" in answers else "unknown"
                    return
                yield "mismatch" if "mismatch" in answers else "right"
        finally:
            for process in processes:
                process.kill()
                process.join()


def confirm(repros: list[str]) -> list[Confirmation]:
    groups = defaultdict(list)
    for index, source in enumerate(repros):
        script: dict[str, Any] = {"__name__": "repro"}
        exec(source, script)
        groups[script["MESH"], script["DEVICE"]].append((index, script))
    answers: dict[int, Confirmation] = {}
    for group in groups.values():
        while left := [(index, script) for index, script in group if index not in answers]:
            finished = list(_run_until_in_doubt([script for _, script in left]))
            answers |= dict(zip((index for index, _ in left), finished, strict=False))
    return [answers[index] for index in range(len(repros))]
