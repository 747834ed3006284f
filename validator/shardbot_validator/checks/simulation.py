"""Runs a case through real DTensor dispatch on simulated ranks, and says how it came out."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from shardbot_validator.cases.calls import leaves
from shardbot_validator.cases.placements import Placements, describe, join, label, parse
from shardbot_validator.cases.programs import Case
from shardbot_validator.cases.reference import Reference, reference
from shardbot_validator.checks.comparison import Held, differing, spec_problem
from shardbot_validator.checks.fragility import what_it_needs
from shardbot_validator.checks.ranks import World
from shardbot_validator.checks.sharing import share_propagation
from shardbot_validator.report.rules import Needs, Status
from shardbot_validator.results import SOME_RANKS

WRONG_VALUES = "wrong values"


@dataclass(frozen=True)
class Outcome:
    status: Status
    inputs: list[str]
    outputs: str = "?"
    problem: str = ""
    """What is incorrect, or the error of a refusal."""
    output: int = 0
    """Which output is incorrect."""
    needs: Needs | None = None
    compared: bool = True
    held: list[Held] = field(default_factory=list)
    actual: Any = None

    @property
    def rule(self) -> str:
        return f"{', '.join(self.inputs)} -> {self.outputs}"


def _wrap(piece: Any, whole: Any, placements: Placements, mesh: Any) -> Any:
    # Only a dense matrix in column order keeps its layout: some kernels require it.
    keep_layout = whole.ndim == 2 and not whole.is_contiguous() and whole.t().is_contiguous()
    layout = torch.preserve_format if keep_layout else torch.contiguous_format
    stride = whole.stride() if keep_layout else torch.empty(whole.shape, dtype=torch.bool).stride()
    spec = DTensorSpec(mesh, tuple(map(parse, placements)), tensor_meta=TensorMeta(whole.shape, stride, whole.dtype))
    return DTensor(piece.to(mesh.device_type, memory_format=layout, copy=True), spec, requires_grad=False)


def _placements_of(tensor: Any) -> Placements:
    return tuple(map(describe, tensor._spec.placements))


def _held(output: Any) -> Held:
    if not isinstance(output, DTensor):
        return Held(output.cpu() if torch.is_tensor(output) else output)
    spec = output._spec
    local = output._local_tensor
    claims = (output.shape, output.dtype, spec.tensor_meta.shape, spec.tensor_meta.dtype)
    ordered = all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in spec.shard_order or ())
    return Held((local.wait() if hasattr(local, "wait") else local).cpu(), _placements_of(output), claims, ordered)


def _error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:200]


def in_float64(case: Case) -> Case:
    def widen(call: Any) -> Any:
        return call and call.with_tensors(t.double() if t.is_floating_point() else t for t in call.tensors)

    return replace(
        case, program=replace(case.program, call=widen(case.program.call), before=widen(case.program.before))
    )


class Simulator:
    def __init__(self, device: str, *, collectives: bool = True) -> None:
        share_propagation()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self.device = device
        self._collectives = collectives
        self._world = functools.cache(lambda mesh: World(mesh, device))

    def run(self, case: Case) -> Outcome:
        """Raises if the plain op does."""
        outcome = self._run(case)
        if outcome.problem == WRONG_VALUES and any(t.is_floating_point() for t in case.program.call.tensors):
            try:
                precise = self._run(in_float64(case))
            except Exception:  # The op has no float64 kernel, or an argument pins the dtype.
                return outcome
            if precise.status in ("correct", "communicates") and precise.outputs == outcome.outputs:
                return precise
        return outcome

    def _run(self, case: Case) -> Outcome:
        program, world = case.program, self._world(case.mesh)
        expected = reference(program, self.device)
        inputs = list(zip(case.pieces, program.inputs.values(), case.placements, strict=True))
        labels = [label(placements) for placements in case.placements[: len(program.operands)]]

        def on_rank(rank: int, mesh: Any) -> list[Any]:
            _clear_sharding_prop_cache()
            operands = program.prepare([_wrap(pieces[rank], whole, at, mesh) for pieces, whole, at in inputs])
            if program.producer:
                labels[0] = label(_placements_of(operands[0]))
            return list(leaves(program.run(operands)))

        results = world.run(on_rank, collectives=self._collectives)
        status: Status = "communicates" if world.communicated else "correct"
        if world.communicated and not self._collectives:
            return Outcome(status, labels, compared=False)
        if any(isinstance(result, BaseException) for result in results):
            own = (result for rank, result in enumerate(results) if rank not in world.stranded)
            raised = [result for result in own if isinstance(result, BaseException)]
            text = _error_text(raised[0]) if raised else "the ranks wait for each other"
            problem = text if len(raised) == len(results) else f"{SOME_RANKS}: {text}"
            return Outcome("refuses", labels, problem=problem, compared=False)
        return self._judge(case, expected, results, Outcome(status, labels))

    def _judge(self, case: Case, expected: Reference, results: list[list[Any]], right: Outcome) -> Outcome:
        outputs = [[_held(output) for output in ranks] for ranks in zip(*results, strict=False)]
        labels = [label(ranks[0].placements or ("R",)) for ranks in outputs if ranks[0].local is not None]
        many = len(labels) > 4 and len(set(labels)) == 1  # A list of pieces: its length is not part of the rule.
        right = replace(right, outputs=f"{labels[0]}, ..." if many else ", ".join(labels) or "()")
        if any(len(result) != len(expected.outputs) for result in results):
            return replace(right, status="incorrect", problem="wrong number of outputs")
        fragile = None
        for index, (want, ranks) in enumerate(zip(expected.outputs, outputs, strict=True)):
            if want is None:
                continue
            wrong = replace(right, status="incorrect", output=index, held=ranks)
            if any(held.local is None for held in ranks):
                return replace(wrong, problem="a missing output")
            want = torch.as_tensor(want)
            if ranks[0].placements and (problem := spec_problem(want, ranks, case.mesh)):
                return replace(wrong, problem=problem)
            if not expected.has_values[index] or not want.numel():
                continue
            for actual in self._wholes(case, ranks, [result[index] for result in results]):
                if isinstance(actual, BaseException):
                    return replace(right, status="refuses", problem=_error_text(actual), compared=False)
                if actual.shape != want.shape or actual.dtype != want.dtype:
                    return replace(wrong, problem=WRONG_VALUES, actual=actual)
                pieces = [torch.as_tensor(held.local) for held in ranks]
                if (mask := differing(want, actual, pieces)) is not None:
                    needs = what_it_needs(case, index, want, mask, pieces)
                    fragile = replace(wrong, problem=WRONG_VALUES, actual=actual, needs=needs)
                    if needs is None:
                        return fragile
        return fragile or right

    def _wholes(self, case: Case, ranks: list[Held], outputs: list[Any]) -> list[Any]:
        pieces = [torch.as_tensor(held.local) for held in ranks]
        if not ranks[0].placements:
            return pieces
        try:
            if ranks[0].can_join:
                return join(pieces, ranks[0].placements, case.mesh)
        except RuntimeError as error:  # No such reduction for the dtype.
            return [error]
        return self._world(case.mesh).run(lambda rank, _: outputs[rank].full_tensor().cpu())
