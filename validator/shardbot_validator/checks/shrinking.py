"""Shrinks an incorrect case while the same rule fails in the same way."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from shardbot_validator.cases.calls import Call
from shardbot_validator.cases.deriving import with_outs
from shardbot_validator.cases.placements import shard_dim
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.variations import with_size
from shardbot_validator.checks.simulation import Outcome, Simulator
from shardbot_validator.names import is_backward


def _counted(tensor: Any) -> Any:
    """Small whole numbers in the same order, with the same signs and ties."""
    if tensor.dtype != torch.float32:
        return tensor
    sizes, position = tensor.abs().unique(return_inverse=True)
    return ((position + int(0 not in sizes)) * tensor.sign()).where(tensor.isfinite(), tensor)


def _simpler(case: Case, device: str) -> Iterator[Callable[[], Case]]:
    program = case.program

    def changed(change: Callable[[Call], Call]) -> Callable[[], Case]:
        return lambda: replace(
            case,
            program=replace(
                program, call=with_outs(change(program.call), device), before=program.before and change(program.before)
            ),
        )

    def without_last_dim(call: Call) -> Call:
        return call.with_tensors(t[..., 0].contiguous() if t.ndim == ndim else t for t in call.tensors)

    if program.before:
        yield lambda: replace(case, program=replace(program, before=None))
    if len(case.mesh) == 1 and case.mesh != (2,):
        yield lambda: replace(case, mesh=(2,))
    if not is_backward(str(program.call.op)):
        ndim = max(tensor.ndim for tensor in program.call.tensors)
        if ndim > 1 and all(shard_dim(text) != ndim - 1 for placements in case.placements for text in placements):
            yield changed(without_last_dim)
        sizes = sorted({size for tensor in program.call.tensors for size in tensor.shape}, reverse=True)
        is_strided = any(text.startswith("SS") for placements in case.placements for text in placements)
        for old, new in ((old, new) for new in ((4,) if is_strided else (2, 3, 4)) for old in sizes if new < old):
            yield changed(lambda call, old=old, new=new: with_size(call, old, new, random.Random(0)))  # type: ignore[misc]
    if any(
        not torch.equal(_counted(tensor).nan_to_num(), tensor.nan_to_num())
        for tensor in program.call.tensors
        if tensor.dtype == torch.float32
    ):
        yield changed(lambda call: call.with_tensors(map(_counted, call.tensors)))


def shrink(case: Case, simulator: Simulator, max_tries: int) -> list[tuple[Case, Outcome]]:
    """The case and each simpler one found, the simplest first. Empty if the case is not incorrect."""
    first = simulator.run(case)
    if first.status != "incorrect":
        return []
    found, tries, improved = [(case, first)], 0, True
    while improved:
        improved = False
        for make in _simpler(found[-1][0], simulator.device):
            if (tries := tries + 1) > max_tries:
                break
            try:
                outcome = simulator.run(candidate := make())
            except Exception:  # The plain op rejects the smaller call.
                continue
            same = (outcome.status, outcome.rule, outcome.problem) == ("incorrect", first.rule, first.problem)
            if same and outcome.needs in (None, first.needs):
                found.append((candidate, outcome))
                improved = True
                break
    return found[::-1]
