"""What one rank does with a case, simulated or real: place its inputs, run it, and say what it then holds."""

import traceback
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardbot_validator.cases.pieces import can_join
from shardbot_validator.cases.programs import FILE, Case, namespace_for
from shardbot_validator.internals import Moved, dtensor
from shardbot_validator.internals.ops import tree_leaves
from shardbot_validator.internals.threads import CollectiveFailed, Stopped
from shardbot_validator.protocol.placement import PLAIN, Mesh, Placements, label
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.results import ErrorKind
from shardbot_validator.xfails.failures import describe_failure

_PACKAGE_FOLDER = __file__.removesuffix("checks/rank.py")


@dataclass(frozen=True)
class Held:
    """What one rank holds of one output, and what its DTensor claims about it."""

    local: Any
    placements: Placements = ()
    """Empty for a number or a plain tensor."""
    claims: tuple[Any, ...] = ()
    """The DTensor's shape and dtype, then its spec's."""
    is_in_order: bool = True
    """On the case's mesh, and sharded over its dims from first to last."""
    gathered: Any = None
    """Its `full_tensor()`, or the failure of that, where only DTensor can join the pieces."""

    @property
    def can_join(self) -> bool:
        return self.is_in_order and can_join(self.placements)


@dataclass(frozen=True)
class Failure:
    text: str
    kind: ErrorKind = "raises"
    frame: SourceLine | None = None

    @classmethod
    def on_some_ranks(cls, first: "Failure | None" = None) -> "Failure":
        why = first.text if first else "the ranks wait for each other"
        return cls(f"raises on some ranks only, which hangs a real job: {why}", "hangs")

    @classmethod
    def of(cls, error: BaseException, *, is_ours: bool = False) -> "Failure":
        if isinstance(error, Stopped):
            return cls.on_some_ranks()
        text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:200]
        if is_ours or _is_ours(error):
            return cls(f"an error in shardbot's own code: {text}", "ours")
        if "data-dependent" in str(error) and (guard := describe_failure(error)).guard:
            return cls(f"a data-dependent guard: {guard.guard}", "guard", guard.frame)
        return cls(text, "no rule" if type(error) is NotImplementedError else "raises")


def _is_ours(error: BaseException) -> bool:
    if isinstance(error, CollectiveFailed):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = frames[-1].f_code.co_filename if frames else ""
    is_a_typo = innermost == FILE and isinstance(error, NameError)
    is_own = is_a_typo or isinstance(error, Moved) or innermost.startswith(_PACKAGE_FOLDER)
    return is_own or (error.__cause__ is not None and _is_ours(error.__cause__))


def make_setting(mesh: Mesh, rank: int) -> dict[str, Any]:
    """All ranks must call it together."""
    source = "\n".join(mesh.source)
    exec(source, namespace := namespace_for(source) | {"DEVICE": "cpu"})
    return {"mesh": namespace["mesh"], "sibling": namespace.get("sibling"), "rank": mesh.position(rank)}


def _placed_inputs(case: Case, setting: dict[str, Any]) -> list[Any]:
    program, mesh, inputs = case.program, setting["mesh"], []
    for (name, whole), pieces, placements, stride in zip(
        program.inputs.items(), case.pieces, case.placements, program.strides, strict=True
    ):
        local = pieces[setting["rank"]].to(mesh.device_type, memory_format=torch.contiguous_format, copy=True)
        local = program.laid_out(name, local)
        if PLAIN not in placements:
            local = DTensor.from_local(
                local, mesh, list(map(dtensor.to_torch, placements)), shape=whole.shape, stride=stride
            )
        inputs.append(local)
    return inputs


def _held(output: Any, mesh: Any) -> Held:
    if not isinstance(output, DTensor):
        return Held(dtensor.waited_for(output).detach().cpu() if torch.is_tensor(output) else output)
    claims = (output.shape, output.dtype, *dtensor.spec_claims(output))
    is_in_order = dtensor.has_default_shard_order(output) and (output.device_mesh is mesh or output.device_mesh == mesh)
    return Held(dtensor.local_tensor(output).detach().cpu(), dtensor.placements_of(output), claims, is_in_order)


class RankRun:
    """One case on one rank. `held` is a `Failure` if the case raised."""

    def __init__(self, case: Case, setting: dict[str, Any]) -> None:
        self.labels = case.labels
        self._outputs: list[Any] = []
        self.held = self._run(case, setting)

    def _run(self, case: Case, setting: dict[str, Any]) -> list[Held] | Failure:
        prepare, body = case.program.steps
        try:
            inputs = _placed_inputs(case, setting)
            _ = body.compiled
        except Exception as error:
            return Failure.of(error, is_ours=True)
        try:
            if prepare:
                inputs = prepare(inputs, setting)
                self.labels = [label(dtensor.placements_of(inputs[0])), *self.labels[1:]]
            result = body(inputs, setting)
            self._outputs = [result] if torch.is_tensor(result) else tree_leaves(result)
            return [_held(output, setting["mesh"]) for output in self._outputs]
        except BaseException as error:  # A checkpoint's error is no Exception.
            return Failure.of(error)

    @property
    def needs_gathering(self) -> bool:
        return not isinstance(self.held, Failure) and not all(held.can_join for held in self.held)

    def gather(self) -> None:
        """A step of its own, since what it communicates is not the case's doing."""
        for index, (held, output) in enumerate(zip(self.held, self._outputs, strict=True)):  # type: ignore[arg-type]
            if not held.can_join:
                try:
                    gathered = dtensor.waited_for(output.full_tensor()).detach().cpu()
                except Exception as error:
                    gathered = Failure.of(error)
                self.held[index] = replace(held, gathered=gathered)  # type: ignore[index]
