"""Runs repro scripts on real processes over gloo. Nothing blocks that has not failed here."""

import contextlib
import functools
import traceback
from typing import Any

from torch.distributed.device_mesh import init_device_mesh

from shardbot_validator.cases import planning
from shardbot_validator.checks.processes import RankProcesses, Silent
from shardbot_validator.checks.ranks import calls_compile, forget_earlier_calls, prepare_to_compile
from shardbot_validator.checks.repro import checking_function, write_repro
from shardbot_validator.internals.dtensor import restoring_tables
from shardbot_validator.internals.ops import withdraw_kernels
from shardbot_validator.protocol.results import Answer, Cases, Symptom


@functools.cache
def _mesh(flattened: bool, *args: Any, **kwargs: Any) -> Any:
    """Each new mesh would open new connections. Flattening changes a mesh for good, so those are kept apart."""
    return init_device_mesh(*args, **kwargs)


def _on_a_rank(request: tuple[str, str]) -> Answer:
    source, function = request
    script: dict[str, Any] = {"__name__": "repro"}
    exec(source, script)
    script["init_device_mesh"] = functools.partial(_mesh, "_flatten" in source)
    forget_earlier_calls(source)
    try:
        with restoring_tables():
            return "mismatch" if script[function]() else "right"
    except BaseException:  # A checkpoint's error is no Exception.
        traceback.print_exc()
        return "raises"
    finally:
        withdraw_kernels(script.values())


def _together(answers: list[Any]) -> Answer:
    if "raises" in answers:
        return "raises"
    return "none" if Silent in answers else "mismatch" if "mismatch" in answers else "right"


def confirm(faults: list[tuple[Cases, Symptom]]) -> list[Answer]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def group(size: int) -> RankProcesses:
            return stack.enter_context(RankProcesses(size, _on_a_rank, lambda answer: answer == "raises"))

        scripts = []
        for stored, symptom in faults:
            [case] = planning.load(stored)
            scripts.append((case.mesh.world_size, write_repro(case, symptom, "", stored.device), symptom))
        if any(calls_compile(source) for _, source, _ in scripts):
            prepare_to_compile()
        return [
            _together(group(size).ask((source, checking_function(symptom)), compiles=calls_compile(source)))
            for size, source, symptom in scripts
        ]
