"""Finds out whether one can train through an op: a rule for its forward is of little use if its backward has none."""

import re
from dataclasses import replace

from shardbot_validator.cases import planning
from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.checks.ranks import Ranks, ranks_for
from shardbot_validator.protocol.results import Cases
from shardbot_validator.server.crashes import may_try

_OP = re.compile(r"\b(?:aten|prims)\.\w+\.\w+")


def _with_a_backward_pass(case: OpCase) -> OpCase:
    program = case.program
    body = (
        *(f"{name}.requires_grad_()" for name, tensor in program.inputs.items() if tensor.is_floating_point()),
        f"outputs = tree_leaves({program.call.source(program.inputs)})",
        "outputs = [own for own in outputs if getattr(own, 'requires_grad', False)]",
        "torch.autograd.backward(outputs, [torch.ones_like(own) for own in outputs])",
        "return []",
    )
    return replace(case, program=replace(program, body=body))


def _lacking_rule(case: OpCase, ranks: Ranks) -> str | None:
    failure = ranks.run(_with_a_backward_pass(case)).failure
    named = _OP.search(failure.text) if failure and failure.kind == "no rule" else None
    return named[0] if named and named[0] != case.subject else None


def _of_one_op(stored: Cases, speed_ups: bool) -> str | None:
    cases = [case for case in planning.load(stored) if isinstance(case, OpCase) and case.program.variant.is_bare]
    floating = (case for case in cases if case.program.call.tensors[0].is_floating_point())
    if (case := next(floating, None)) is None or not may_try(f"the backward of {stored.subject}"):
        return None
    with ranks_for(stored, speed_ups=speed_ups) as ranks:
        return _lacking_rule(case, ranks)


def lacking_rules(batch: list[Cases], speed_ups: bool) -> list[str | None]:
    return [_of_one_op(stored, speed_ups) for stored in batch]
