"""Runs a case through real DTensor dispatch, and says how it came out beside its plain twin."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.cases.pieces import join
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.reference import expected_outputs
from shardbot_validator.checks import excuses
from shardbot_validator.checks.comparison import NO_OUTPUT, WRONG_COUNT, WRONG_VALUES, differing, spec_problem
from shardbot_validator.checks.on_a_gpu import NotForTheGpu, for_the_gpu
from shardbot_validator.checks.rank import Failure, Held
from shardbot_validator.checks.ranks import Ran, Ranks, Threads
from shardbot_validator.protocol.placement import Mesh, R, label
from shardbot_validator.protocol.report.findings import Excuse, Needs
from shardbot_validator.protocol.results import CaseStatus, ErrorKind
from shardbot_validator.protocol.rules import Rule


@dataclass(frozen=True)
class Judgement:
    status: CaseStatus
    ran: Ran
    outputs: str = "?"
    problem: str = ""
    """What is incorrect, or the error's text."""
    error: ErrorKind | None = None
    compared: bool = False
    output: int = 0
    """Which output is incorrect. The fields below are about that one."""
    held: list[Held] = field(default_factory=list)
    expected: Any = None
    actual: Any = None
    needs: Needs | None = None
    excuse: Excuse | None = None

    @property
    def rule(self) -> str:
        return str(Rule.between(self.ran.labels, self.outputs))

    @property
    def fingerprint(self) -> str:
        held = [(getattr(own.local, "tolist", lambda: None)(), own.claims) for own in self.held]
        return f"{zlib.crc32(repr((self.rule, self.problem, self.output, held)).encode()):x}" if self.held else ""


def _failed(failure: Failure, so_far: Judgement) -> Judgement:
    status: CaseStatus = "no result" if failure.kind in ("ours", "no kernel") else "refuses"
    return replace(so_far, status=status, problem=failure.text, error=failure.kind, compared=False)


def _wholes(case: Case, ranks: list[Held], pieces: list[Any]) -> list[Any]:
    """The whole tensor as each rank, or each replica, has it."""
    if not ranks[0].placements:
        return pieces
    if not ranks[0].can_join:
        return [held.gathered for held in ranks]
    try:
        return join(pieces, ranks[0].placements, case.mesh.shape)
    except RuntimeError as error:  # No such reduction for the dtype.
        return [Failure(f"RuntimeError: {error}"[:200])]


def _judge_output(case: Case, index: int, expected: list[Any], ranks: list[Held], right: Judgement) -> Judgement:
    """`expected` and `ranks` have an entry for each rank of one copy of the mesh."""
    judged = case.program.judged[index] if case.program.judged else "values"
    if judged == "nothing" or expected[0] is None:
        return right

    def wrong(problem: str, want: Any, actual: Any = None) -> Judgement:
        return replace(
            right, status="incorrect", problem=problem, output=index, held=ranks, expected=want, actual=actual
        )

    if any(held.local is None for held in ranks):
        return wrong(NO_OUTPUT, expected[0])
    wanted = list(map(torch.as_tensor, expected))
    if ranks[0].placements and (problem := spec_problem(wanted[0], ranks, case.mesh.shape)):
        return wrong(problem, wanted[0])
    if judged == "shape" or (ranks[0].placements and not wanted[0].numel()):
        return right
    pieces = [torch.as_tensor(held.local) for held in ranks]
    for want, actual in zip(wanted, _wholes(case, ranks, pieces), strict=False):
        if isinstance(actual, Failure):
            return _failed(actual, right)
        if actual.shape != want.shape or actual.dtype != want.dtype:
            return wrong(WRONG_VALUES, want, actual)
        mask = differing(want, actual, pieces)
        if mask is not None and (mask := mask & ~excuses.where_the_plain_op_overflows(case, index, want)).any():
            return replace(
                wrong(WRONG_VALUES, want, actual), needs=excuses.what_it_needs(case, index, want, mask, pieces)
            )
    return right


def _judge(case: Case, ran: Ran, device: str) -> Judgement:
    right = Judgement("communicates" if ran.communicated else "correct", ran)
    if ran.failure:
        return _failed(ran.failure, right)
    if not ran.held:
        return right
    labels = [
        label(held.placements or (R,)) for held in ran.held[0][: case.program.in_rule[1]] if held.local is not None
    ]
    many = len(labels) > 4 and len(set(labels)) == 1  # A list of pieces: its length is not part of the rule.
    right = replace(right, outputs=f"{labels[0]}, ..." if many else ", ".join(labels) or "()", compared=True)
    expected = [expected_outputs(case.program, device, position) for position in range(case.mesh.size)]
    if any(len(held) != len(expected[0]) for held in ran.held):
        return replace(right, status="incorrect", problem=WRONG_COUNT)
    on_edge_values = None
    for index in range(len(expected[0])):
        for copy in case.mesh.copies:
            own = _judge_output(case, index, [e[index] for e in expected], [ran.held[at][index] for at in copy], right)
            if own is not right and own.needs is None:
                return own
            on_edge_values = on_edge_values or (own if own.needs else None)
    return on_edge_values or right


def _in_float64(case: OpCase, ranks: Ranks) -> Judgement | None:
    """None if the op has no float64 kernel, or an argument pins the dtype."""
    wide = excuses.widened(case.program)
    try:
        expected_outputs(wide, ranks.device)
    except Exception:
        return None
    return _judge(replace(case, program=wide), ranks.run(replace(case, program=wide)), ranks.device)


def _is_right(judgement: Judgement | None, like: Judgement) -> bool:
    return bool(judgement and judgement.status in ("correct", "communicates") and judgement.outputs == like.outputs)


def _excuse(case: OpCase, ranks: Ranks, wrong: Judgement) -> Excuse | None:
    if excuses.is_beyond_reach(case):
        return "no public function or autograd makes this call"
    if (
        wrong.problem == WRONG_VALUES
        and isinstance(ranks, Threads)
        and excuses.depends_on_layout(case.program, ranks.device)
    ):
        dense = replace(case, program=replace(case.program, layouts={}))
        if _is_right(_judge(dense, ranks.run(dense, excuses.with_contiguous_kernels), ranks.device), wrong):
            return "the plain kernel disagrees with itself"
    if case.mesh.kind == "flattened":  # No rule can see that a mesh was flattened.
        unflattened = replace(case, mesh=Mesh(case.mesh.shape))
        if _is_right(_judge(unflattened, ranks.run(unflattened), ranks.device), wrong):
            return "the fault is in redistribution on a flattened mesh, not in the op"
    return None


def judge(case: Case, ranks: Ranks) -> Judgement:
    device = ranks.device if isinstance(case, OpCase) else "cpu"
    try:
        if isinstance(case, OpCase) and device == "cuda":
            case = replace(case, program=for_the_gpu(case.program))
        expected_outputs(case.program, device)
    except Exception as error:
        lacks_kernel = isinstance(error, NotImplementedError | NotForTheGpu)
        problem = "the plain op has no kernel here" if lacks_kernel else f"the plain twin raises {type(error).__name__}"
        failure = Failure(f"{problem}: {error}"[:200], "no kernel" if lacks_kernel else "ours")
        return _failed(failure, Judgement("no result", Ran(case.labels)))
    judgement = _judge(case, ranks.run(case), device)
    if judgement.status != "incorrect" or not isinstance(case, OpCase):
        return judgement
    is_rounded = any(tensor.is_floating_point() for tensor in case.program.call.tensors)
    if (
        judgement.problem == WRONG_VALUES
        and is_rounded
        and not excuses.overflowed(judgement.expected, judgement.actual)
    ):
        precise = _in_float64(case, ranks)
        if precise and _is_right(precise, judgement):
            return replace(precise, ran=judgement.ran)
    return replace(judgement, excuse=_excuse(case, ranks, judgement))
