"""Finds missing rules: run the plain op on each rank's pieces once, then see which output placements fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardbot_validator.cases.calls import leaves
from shardbot_validator.cases.placements import join, local_shapes
from shardbot_validator.cases.plan import Choice, options_for
from shardbot_validator.cases.programs import Case, Program
from shardbot_validator.cases.reference import reference
from shardbot_validator.checks.comparison import differing
from shardbot_validator.names import is_backward

_HOSTILE_SPLITS = 3


def _fits(expected: Any, pieces: list[Any], placement: str) -> bool:
    mesh = (len(pieces),)
    if [tuple(piece.shape) for piece in pieces] != local_shapes(expected.shape, (placement,), mesh):
        return False
    return all(differing(expected, whole, pieces) is None for whole in join(pieces, (placement,), mesh))


def _narrow(case: Case, candidates: list[list[str]] | None, device: str) -> list[list[str]]:
    """For each output, those of its candidate placements that fit this case. Empty once some output has none."""
    expected = reference(case.program, device).outputs
    try:
        ranks = [
            list(leaves(case.program.run([pieces[rank].to(device, copy=True).contiguous() for pieces in case.pieces])))
            for rank in range(case.mesh[0])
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


def _can_judge(program: Program, device: str) -> bool:
    expected = reference(program, device)
    tensors = [*program.call.tensors, *expected.outputs]
    if program.mutated or not all(expected.has_values) or not all(map(torch.is_tensor, tensors)):
        return False
    if any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in tensors):
        return False
    return all(tensor.numel() and bool(tensor.isfinite().all()) for tensor in tensors)


def _is_witness(program: Program, choice: Choice, device: str) -> bool:
    """Whether a rule that holds here holds by more than luck."""
    placed = [tensor for tensor, text in zip(program.call.tensors, choice, strict=True) if text != "R"]
    outputs = reference(program, device).outputs
    varied = all(bool((out != out.flatten()[0]).any() if out.numel() > 1 else out != 0) for out in outputs)
    return varied and all(tensor.numel() > 1 and 1 not in tensor.shape for tensor in placed)


def _is_safe(program: Program, choice: Choice) -> bool:
    """Kernels that trust their indices and sizes could read out of bounds on pieces that do not belong together."""
    placed = [(tensor, text) for tensor, text in zip(program.call.tensors, choice, strict=True) if text != "R"]
    if is_backward(str(program.call.op)) and any(text.startswith("S") for _, text in placed):
        return False
    has_floats = any(tensor.is_floating_point() for tensor in program.call.tensors)
    return not (has_floats and any(text.startswith("P") and not tensor.is_floating_point() for tensor, text in placed))


def missing_rules(
    programs: Sequence[Program], unruled: Mapping[Choice, list[Program]], ranks: int, device: str
) -> dict[Choice, str]:
    """The output placements of each choice for which one rule holds on every program that it applies to.

    `unruled` has the programs on which each choice made DTensor communicate, or say that it has no rule.
    """
    options = {p: [options_for(t, ranks) for t in p.call.tensors] for p in programs if _can_judge(p, device)}
    found = {}
    for choice, communicating in unruled.items():
        applies = [
            program
            for program, own in options.items()
            if len(own) == len(choice) and all(map(list.__contains__, own, choice)) and _is_safe(program, choice)
        ]
        witnesses = [program for program in applies if _is_witness(program, choice, device)]
        if set(choice) == {"R"} or set(witnesses).isdisjoint(communicating):
            continue
        has_partials = any(text.startswith("P") for text in choice)
        splits = [(False, seed) for seed in range(_HOSTILE_SPLITS)] + [(True, 0)] if has_partials else [(False, 0)]
        candidates = None
        cases = (
            Case(program, (ranks,), tuple((text,) for text in choice), gentle, seed)
            for gentle, seed in splits
            for program in (applies if (gentle, seed) == (False, 0) else witnesses[:8])
        )
        for case in cases:
            if not (candidates := _narrow(case, candidates, device)):
                break
        if candidates:
            found[choice] = ", ".join(own[0] for own in candidates)
    return found
