"""Asks a tree what it would make of each case. That costs a fraction of running it, since one rank answers alone."""

import functools
import hashlib
import zlib
from collections import defaultdict
from typing import Any

from torch.distributed.tensor import DTensor

from shardbot_validator.cases import planning
from shardbot_validator.cases.programs import Case, Program
from shardbot_validator.cases.stand_ins import standing_in
from shardbot_validator.checks.ranks import on_simulated_ranks
from shardbot_validator.checks.trace_budget import affordable
from shardbot_validator.internals import dtensor, sharing
from shardbot_validator.internals.deciding import Deciding
from shardbot_validator.protocol.placement import PLAIN, Mesh, Placements
from shardbot_validator.protocol.results import Cases, Decided, Decision
from shardbot_validator.server import marks
from shardbot_validator.server.crashes import may_try


def _short(*value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=6).hexdigest()


def _placed(program: Program, name: str, placements: Placements, mesh: Any) -> Any:
    """The whole stands for each piece: no decision looks at one."""
    whole = program.laid_out(name, program.inputs[name])
    if PLAIN in placements:
        return whole
    return DTensor.from_local(
        whole, mesh, list(map(dtensor.to_torch, placements)), shape=whole.shape, stride=whole.stride()
    )


class _Asker:
    def __init__(self, watched: list[str], *, infers_shapes: bool) -> None:
        self._watched = {marks.mark_of(line): position for position, line in enumerate(watched)}
        self._deciding = Deciding(infers_shapes=infers_shapes)

    def _ask(self, case: Case, setting: dict[str, Any]) -> Decision:
        program, deciding = case.program, self._deciding
        dtensor.clear_caches()
        deciding.forget()
        try:
            placed = zip(program.inputs, case.placements, strict=True)
            inputs = [_placed(program, name, placements, setting["mesh"]) for name, placements in placed]
            deciding.hold_values(inputs)
            marks.take()
            with deciding:
                program.distributed(inputs, setting)
            is_known = bool(deciding.decisions)
        except Exception:  # Unless it is DTensor's refusal, a run will show whose it is.
            is_known = deciding.refusal is not None
        watched = sorted(self._watched[mark] for mark in marks.take() & self._watched.keys())
        if not is_known:
            return Decision(watched=watched)
        given = case.mesh, case.placements, [tensor.dtype for tensor in program.inputs.values()], program.preparation
        if deciding.refusal is not None:
            error = type(deciding.refusal)
            return Decision(digest=_short(deciding.decisions, error), move=_short(given, error), watched=watched)
        return Decision(
            digest=_short(deciding.decisions),
            kernels=_short(getattr(program, "key", case.id), case.mesh, deciding.kernels),
            move=_short(given, deciding.kernels) if deciding.moves else "",
            watched=watched,
        )

    def _share_of(self, cases: dict[str, Case], rank: int, setting: dict[str, Any]) -> dict[str, Decision]:
        """The ranks share the cases, since a local argument depends on the rank."""
        own = (name for name, case in cases.items() if zlib.crc32(name.encode()) % case.mesh.world_size == rank)
        return {name: self._ask(cases[name], setting) for name in own}

    def about(self, cases: Cases) -> Decided:
        ids = dict(zip(planning.load(cases), (case["id"] for case in cases.cases), strict=True))
        if not may_try(cases.subject):
            return Decided(dict.fromkeys(ids.values(), Decision()))
        by_mesh: dict[Mesh, dict[str, Case]] = defaultdict(dict)
        for case in affordable(cases.subject, ids, most=len(ids)):
            by_mesh[case.mesh][ids[case]] = case
        sharing.forget_all_but(cases.subject)
        with standing_in(cases.subject):
            shares = [on_simulated_ranks(mesh, functools.partial(self._share_of, own)) for mesh, own in by_mesh.items()]
        decisions = {name: decision for ranks in shares for share in ranks for name, decision in share.items()}
        return Decided({name: decisions[name] for name in ids.values() if name in decisions})


def decide(batch: list[Cases], watched: list[str], speed_ups: bool, infers_shapes: bool) -> list[Decided]:
    if speed_ups:
        sharing.share_propagation(between_ranks=False)
    asker = _Asker(watched, infers_shapes=infers_shapes or not speed_ups)
    return [asker.about(cases) for cases in batch]
