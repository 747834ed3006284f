"""Writes up cases that are incorrect or have lost their rule: the smallest form of each, its evidence, its repro."""

import itertools
import re
from typing import Any

import torch

from shardbot_validator.cases import planning
from shardbot_validator.cases.layouts import BROADCASTS
from shardbot_validator.cases.ops.calls import literal
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.pieces import local_shapes
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.reference import expected_outputs
from shardbot_validator.checks import comparison
from shardbot_validator.checks.comparison import WRONG_VALUES, differing, tolerance
from shardbot_validator.checks.judging import Judgement, judge
from shardbot_validator.checks.observed_decision import observe_decision
from shardbot_validator.checks.ranks import Ranks, Threads, ranks_for
from shardbot_validator.checks.regression_test import write_test
from shardbot_validator.checks.repro import write_repro
from shardbot_validator.checks.shrinking import shrink
from shardbot_validator.internals.ops import returns
from shardbot_validator.protocol.placement import label
from shardbot_validator.protocol.report.findings import Counterexample, Decision, Operand
from shardbot_validator.protocol.results import COMMUNICATES, RAISES, Cases, CaseStatus, Symptom, Witness
from shardbot_validator.protocol.rules import Rule, side_text
from shardbot_validator.protocol.scope import Device
from shardbot_validator.server.crashes import may_try

_SHOWN_ELEMENTS = 64
_COMPARED_AT_A_GLANCE = 12
_SHOWN_DIFFERENCES = 4


def _type(value: Any) -> str:
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}" if torch.is_tensor(value) else str(value)


def _rounded(item: Any) -> Any:
    return (
        list(map(_rounded, item))
        if isinstance(item, list)
        else float(f"{item:.6g}")
        if isinstance(item, float)
        else item
    )


def _shown(value: Any) -> str:
    if not torch.is_tensor(value):
        return str(value)
    if value.numel() > _SHOWN_ELEMENTS:
        return f"{_type(value)}, starting {literal(_rounded(value.flatten()[:8].tolist()))}"
    return literal(_rounded(value.tolist()))


def evidence(expected: Any, actual: Any) -> tuple[str, str]:
    """Both values, so that the difference can be seen."""
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return f"{_type(expected)} {_shown(expected)}", f"{_type(actual)} {_shown(actual)}"
    mask = differing(expected, actual)
    if mask is None or expected.numel() <= _COMPARED_AT_A_GLANCE:
        return _shown(expected), _shown(actual)
    places = mask.nonzero().tolist()
    more = f" and {len(places) - _SHOWN_DIFFERENCES} more" if places[_SHOWN_DIFFERENCES:] else ""
    shown = (
        ", ".join(f"{_shown(t[tuple(at)])} at {at}" for at in places[:_SHOWN_DIFFERENCES]) for t in (expected, actual)
    )
    return next(shown) + more, next(shown) + more


def _contradiction(case: Case, judgement: Judgement) -> tuple[str, str]:
    """Where the values were not compared: the two things that differ, and no more."""
    expected, held = judgement.expected, judgement.held
    match judgement.problem:
        case comparison.WRONG_SHAPE:
            actual = next(own.claims[0] for own in held if own.claims[0] != expected.shape)
            return f"shape {list(expected.shape)}", f"shape {list(actual)}"
        case comparison.WRONG_DTYPE:
            claimed, local = ({own.claims[1] for own in held} - {expected.dtype}), {own.local.dtype for own in held}
            actual = str(claimed.pop()) if claimed else f"a local tensor of {(local - {expected.dtype}).pop()}"
            return str(expected.dtype), actual
        case comparison.STALE_SPEC:
            shape, dtype = next(own.claims[2:] for own in held if own.claims[2:] != own.claims[:2])
            return f"a spec of {_type(expected)}", f"a spec of {str(dtype).removeprefix('torch.')}{list(shape)}"
        case comparison.WRONG_PIECE:
            shapes = zip(held, local_shapes(expected.shape, held[0].placements, case.mesh.shape), strict=True)
            rank, own, shape = next((at, own, want) for at, (own, want) in enumerate(shapes) if own.local.shape != want)
            return f"local shape {list(shape)}", f"local shape {list(own.local.shape)} on rank {rank}"
        case comparison.NO_SUCH_DIM:
            return f"a placement that fits shape {list(expected.shape)}", label(held[0].placements)
        case comparison.RANKS_DISAGREE:
            return "the same on every rank", ", ".join(label(own.placements) for own in held)
        case comparison.WRONG_COUNT:
            return "as many outputs as the plain call's", f"{len(judgement.ran.held[0])} outputs"
        case comparison.NO_OUTPUT:
            return _type(expected), "None"
    return "", ""


def _example(case: Case, judgement: Judgement, decision: Decision | None = None) -> Counterexample:
    program, compared = case.program, judgement.actual is not None
    inputs = [
        Operand(
            name=name,
            shape=list(whole.shape),
            dtype=str(whole.dtype).removeprefix("torch."),
            placement=label(placements),
            value=_shown(whole) + (f", {program.layouts[name]}" if name in program.layouts else ""),
            pieces=[_shown(piece) for piece in pieces],
        )
        for (name, whole), placements, pieces in zip(program.inputs.items(), case.placements, case.pieces, strict=True)
    ]
    expected, actual = evidence(judgement.expected, judgement.actual) if compared else _contradiction(case, judgement)
    return Counterexample(
        call="; ".join(line.strip().removeprefix("return ") for line in program.distributed.lines).replace(":;", ":"),
        mesh=list(case.mesh.shape),
        inputs=inputs,
        expected=expected,
        actual=actual,
        actual_pieces=[(_shown if compared else _type)(own.local) for own in judgement.held],
        size=case.size,
        lines="\n".join(program.distributed.lines).splitlines(),
        decision=decision,
    )


def _is_on_a_warm_cache(case: Case) -> bool:
    if not isinstance(case, OpCase):
        return False
    variant = case.program.variant
    return bool(variant.before or variant.warm_up) and not variant.write_through


def _with_an_input(layout: str) -> str:
    return f", with an input {layout}" if layout in BROADCASTS else f", with a {layout.replace('_', '-')} input"


def _described(case: Case, judgement: Judgement, outputs: int) -> tuple[str, str]:
    """The gist, and the detail that starts with it."""
    gist, setting = judgement.problem, ""
    if isinstance(case, OpCase):
        variant, mutated = case.program.variant, case.program.mutated
        if variant.write_through:
            gist = "a write through the view does not reach its base"
        elif _is_on_a_warm_cache(case):
            gist += " on a warm sharding cache"
        elif variant.producer:
            setting = " after another op"
        elif mutated and judgement.output >= outputs - len(mutated):
            setting = " in a mutated argument"
    setting += "".join(map(_with_an_input, set(case.program.layouts.values())))
    setting += {"whole": "", "named": "", "flattened": ", on a flattened mesh"}.get(case.mesh.kind, ", on a sub-mesh")
    return gist, gist + setting + (f" (output {judgement.output})" if outputs > 1 else "")


def _rule(case: Case, judgement: Judgement, decision: Decision | None) -> str:
    """A write through a view is judged on the view's base, whose placement is not what the op gave."""
    if decision and isinstance(case, OpCase) and case.program.variant.write_through:
        return str(Rule.between(judgement.ran.labels, side_text(Rule.parse(decision.ran).outputs)))
    return judgement.rule


def witness(case: Case, judgement: Judgement, device: Device, ranks: Ranks | None = None) -> Witness:
    """Of an incorrect case. With `ranks`, the case runs once more, to show DTensor's decision."""
    is_op = isinstance(case, OpCase)
    decision = observe_decision(case, ranks) if isinstance(case, OpCase) and isinstance(ranks, Threads) else None
    rule = _rule(case, judgement, decision)
    outputs = len(expected_outputs(case.program, device if is_op else "cpu"))
    if isinstance(case, OpCase):
        is_nested = any("List" in str(result.type) for result in returns(case.program.call.op))
    else:
        is_nested = bool(re.match(r"\s*return (\[|\*|f\()", case.program.body[-1]))
    relative, absolute = tolerance(judgement.expected) if judgement.problem == WRONG_VALUES else (0, 0)
    symptom = Symptom(
        problem=judgement.problem,
        output=judgement.output,
        is_one_of_several=outputs > 1 or is_nested,
        relative_tolerance=relative,
        absolute_tolerance=absolute,
    )
    gist, detail = _described(case, judgement, outputs)
    return Witness(
        case=planning.store(case.subject, [case], device),
        symptom=symptom,
        rule=rule,
        detail=detail,
        gist=gist,
        is_on_a_warm_cache=_is_on_a_warm_cache(case),
        needs=judgement.needs,
        excuse=judgement.excuse,
        rarity=case.rarity,
        example=_example(case, judgement, decision),
        repro=write_repro(case, symptom, f"{case.subject}, {rule}: {detail}.", device),
        test=write_test(case, symptom, device, is_a_dtensor=any(own.placements for own in judgement.held)),
    )


def _witness_of_a_loss(case: Case, judgement: Judgement, device: Device) -> Witness:
    symptom = Symptom(problem=RAISES if judgement.status == "refuses" else COMMUNICATES)
    title = f"{case.subject} now {symptom.problem}, given {', '.join(judgement.ran.labels)}."
    return Witness(
        case=planning.store(case.subject, [case], device),
        symptom=symptom,
        rule=judgement.rule,
        detail=symptom.problem,
        gist=symptom.problem,
        is_on_a_warm_cache=_is_on_a_warm_cache(case),
        needs=None,
        excuse=None,
        rarity=case.rarity,
        example=_example(case, judgement),
        repro=write_repro(case, symptom, title, device),
    )


def write_up(batch: list[tuple[Cases, int]], speed_ups: bool, status: CaseStatus = "incorrect") -> list[list[Witness]]:
    written: list[list[Witness]] = []
    for _, of_one_subject in itertools.groupby(batch, key=lambda entry: entry[0].subject):
        own = list(of_one_subject)
        with ranks_for(own[0][0], speed_ups=speed_ups) as ranks:
            for stored, tries in own:
                [case] = planning.load(stored)
                if (judgement := judge(case, ranks)).status != status:
                    written.append([])
                    continue
                may_shrink = may_try(f"shrinking {stored.cases[0]['id']}")
                smallest = shrink(case, judgement, ranks, tries if may_shrink else 0)
                forms = [smallest] if smallest[0] is case else [smallest, (case, judgement)]
                if status == "incorrect":
                    written.append([witness(*form, stored.device, ranks) for form in forms])
                else:
                    written.append([_witness_of_a_loss(*form, stored.device) for form in forms])
    return written
