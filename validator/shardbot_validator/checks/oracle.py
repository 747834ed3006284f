"""Finds missing rules: run the plain op on each rank's pieces once, then see which output placements fit."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from shardbot_validator.cases.ops.case import OpCase, load_op_cases
from shardbot_validator.cases.ops.choices import Choice, has_partial, options_for
from shardbot_validator.cases.ops.programs import OpProgram
from shardbot_validator.cases.pieces import Shares, join, local_shapes
from shardbot_validator.cases.reference import expected_outputs, run_plain
from shardbot_validator.checks.comparison import differing
from shardbot_validator.names import is_backward
from shardbot_validator.placement import Mesh, Placement, R
from shardbot_validator.results import Cases
from shardbot_validator.scope import Scope

_HOSTILE_SPLITS = 3


def _fits(expected: Any, pieces: list[Any], placement: Placement) -> bool:
    mesh = (len(pieces),)
    if [tuple(piece.shape) for piece in pieces] != local_shapes(expected.shape, (placement,), mesh):
        return False
    return all(differing(expected, whole, pieces) is None for whole in join(pieces, (placement,), mesh))


def _narrow(case: OpCase, candidates: list[list[Placement]] | None, device: str) -> list[list[Placement]]:
    """For each output, those of its candidate placements that fit this case. Empty once some output has none."""
    expected = expected_outputs(case.program, device)
    try:
        ranks = [
            run_plain(case.program, [pieces[rank].to(device, copy=True).contiguous() for pieces in case.pieces])
            for rank in range(case.mesh.size)
        ]
        outputs = [[piece.cpu() for piece in pieces] for pieces in zip(*ranks, strict=True)]
        candidates = candidates or [options_for(output) for output in expected]
        narrowed = [
            [placement for placement in own if placement in options_for(whole) and _fits(whole, pieces, placement)]
            for own, whole, pieces in zip(candidates, expected, outputs, strict=True)
        ]
    except Exception:  # The op refuses the pieces, so no rule holds.
        return []
    return narrowed if all(narrowed) else []


def _can_judge(program: OpProgram, device: str) -> bool:
    tensors = [*program.call.tensors, *expected_outputs(program, device)]
    if program.mutated or set(program.judged) != {"values"} or not all(map(torch.is_tensor, tensors)):
        return False
    if any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in tensors):
        return False
    return all(tensor.numel() and bool(tensor.isfinite().all()) for tensor in tensors)


def _is_witness(program: OpProgram, choice: Choice, device: str) -> bool:
    """Whether a rule that holds here holds by more than luck."""
    placed = [tensor for tensor, placement in zip(program.call.tensors, choice, strict=True) if placement != R]
    outputs = expected_outputs(program, device)
    varied = all(bool((out != out.flatten()[0]).any() if out.numel() > 1 else out != 0) for out in outputs)
    return varied and all(tensor.numel() > 1 and 1 not in tensor.shape for tensor in placed)


def _is_safe(program: OpProgram, choice: Choice) -> bool:
    """Kernels that trust their indices and sizes could read out of bounds on pieces that do not belong together."""
    placed = [
        (tensor, placement) for tensor, placement in zip(program.call.tensors, choice, strict=True) if placement != R
    ]
    if is_backward(str(program.call.op)) and any(placement.is_shard for _, placement in placed):
        return False
    has_floats = any(tensor.is_floating_point() for tensor in program.call.tensors)
    return not (
        has_floats and any(placement.is_partial and not tensor.is_floating_point() for tensor, placement in placed)
    )


def missing_rules(plan: Cases, without_a_rule: list[str], scope: Scope) -> dict[str, str]:
    cases, mesh, device = list(load_op_cases(plan)), Mesh((scope.world_size or 2,)), plan.device
    lacking_ids = set(without_a_rule)
    programs = dict.fromkeys(case.program for case in cases if case.program.variant.is_bare)
    options = {p: [options_for(t, mesh.size) for t in p.call.tensors] for p in programs if _can_judge(p, device)}
    lacking: dict[Choice, list[OpProgram]] = defaultdict(list)
    for case, stored in zip(cases, plan.cases, strict=True):
        if case.mesh == mesh and stored["id"] in lacking_ids:
            lacking[tuple(placement for (placement,) in case.placements)].append(case.program)
    found = {}
    for choice, communicating in lacking.items():
        applies = [
            program
            for program, own in options.items()
            if len(own) == len(choice) and all(map(list.__contains__, own, choice)) and _is_safe(program, choice)
        ]
        witnesses = [program for program in applies if _is_witness(program, choice, device)]
        if set(choice) == {R} or set(witnesses).isdisjoint(communicating):
            continue
        splits: list[tuple[Shares, int]] = [("hostile", 0)]
        if has_partial(choice):
            splits += [*(("hostile", seed) for seed in range(1, _HOSTILE_SPLITS)), ("gentle", 0)]
        candidates, placements = None, tuple((placement,) for placement in choice)
        for index, (shares, seed) in enumerate(splits):
            for program in witnesses[:8] if index else applies:
                if candidates != []:
                    case = replace(
                        cases[0], program=program, mesh=mesh, placements=placements, shares=shares, seed=seed
                    )
                    candidates = _narrow(case, candidates, device)
        if candidates:
            found[f"{', '.join(map(str, choice))} -> {', '.join(str(own[0]) for own in candidates)}"] = ""
    return found
