"""Tasks on single incorrect cases: writing them up, and replaying them on another tree."""

from typing import Any

import torch

from shardbot_validator.cases.calls import literal
from shardbot_validator.cases.placements import label
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.reference import program_for, reference
from shardbot_validator.checks.repro import write_repro
from shardbot_validator.checks.shrinking import shrink
from shardbot_validator.checks.simulation import Outcome, Simulator
from shardbot_validator.report.rules import Counterexample, Operand
from shardbot_validator.results import Witness

_SHRUNK_FULLY = 3
_SHOWN_ELEMENTS = 64


def _shown(value: Any, *, with_type: bool = False) -> str:
    if not torch.is_tensor(value):
        return str(value)
    kind = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if with_type:
        return kind

    def rounded(item: Any) -> Any:
        return (
            list(map(rounded, item))
            if isinstance(item, list)
            else float(f"{item:.6g}")
            if isinstance(item, float)
            else item
        )

    if value.numel() > _SHOWN_ELEMENTS:
        return f"{kind}, starting {literal(rounded(value.flatten()[:8].tolist()))}"
    return literal(rounded(value.tolist()))


def _example(case: Case, outcome: Outcome, expected: Any) -> Counterexample:
    program, is_spec = case.program, outcome.actual is None
    inputs = [
        Operand(
            name=name,
            shape=list(whole.shape),
            dtype=str(whole.dtype).removeprefix("torch."),
            placement=label(placements),
            value=_shown(whole),
            pieces=[_shown(piece) for piece in pieces],
        )
        for (name, whole), placements, pieces in zip(program.inputs.items(), case.placements, case.pieces, strict=True)
    ]
    actual = _shown(outcome.actual)
    if is_spec and outcome.held and outcome.held[0].claims:
        shape, dtype, spec_shape, spec_dtype = outcome.held[0].claims
        local = ", ".join(_shown(held.local, with_type=True) for held in outcome.held)
        actual = f"{dtype}{list(shape)}, with spec {spec_dtype}{list(spec_shape)} and local tensors {local}".replace(
            "torch.", ""
        )
    return Counterexample(
        call="; ".join(line.removeprefix("return ") for line in program.preparation + program.body),
        mesh=list(case.mesh),
        inputs=inputs,
        expected=_shown(expected, with_type=is_spec),
        actual=actual,
        actual_pieces=[_shown(held.local) for held in outcome.held],
        size=case.size,
    )


def _repro_device(case: Case, device: str) -> str:
    """A rule is the same on every device, and a repro that needs no GPU runs anywhere."""
    try:
        program_for(case.program.call, "cpu")
    except Exception:
        return device
    return "cpu"


def _witness(case: Case, outcome: Outcome, device: str) -> Witness:
    program, outputs = case.program, reference(case.program, device).outputs
    symptom, setting = outcome.problem, ""
    if program.write_through:
        symptom = "a write through the view does not reach its base"
    elif program.before:
        symptom += " on a warm sharding cache"
    elif program.producer:
        setting = " after another op"
    elif program.mutated and outcome.output >= len(outputs) - len(program.mutated):
        setting = " in a mutated argument"
    detail = symptom + setting + (f" (output {outcome.output})" if len(outputs) > 1 else "")
    title = f"{program.call.op}, {outcome.rule}: {detail}."
    return Witness(
        case=case.to_json(),
        detail=detail,
        symptom=symptom,
        needs=outcome.needs,
        example=_example(case, outcome, outputs[outcome.output]),
        repro=write_repro(case, outcome, outputs, title, _repro_device(case, device)),
    )


def write_up(cases: list[dict[str, Any]], device: str, max_tries: int, every_step: bool) -> list[list[Witness]]:
    """For each case its smallest form, or with `every_step` all its forms from the smallest to the original."""
    simulator, written = Simulator(device), []
    for index, case in enumerate(map(Case.from_json, cases)):
        # The best examples come first, and they are the ones that people read.
        steps = shrink(case, simulator, max_tries if index < _SHRUNK_FULLY else max_tries // 6)
        kept = steps if every_step else steps[:1] + steps[1:][-1:]
        written.append([_witness(step, outcome, device) for step, outcome in kept])
    return written


def replay(cases: list[dict[str, Any]], device: str) -> list[bool]:
    """Whether each case is incorrect on this tree."""
    simulator = Simulator(device)

    def is_incorrect(stored: dict[str, Any]) -> bool:
        try:
            reference((case := Case.from_json(stored)).program, device)
        except Exception:  # This build lacks the op, or its plain op rejects the call.
            return False
        return simulator.run(case).status == "incorrect"

    return [is_incorrect(stored) for stored in cases]
