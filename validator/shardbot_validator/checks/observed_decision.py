"""DTensor's decision in a case that is being written up: what it redistributed, and what it then ran."""

import contextlib

from shardbot_validator.cases.ops.case import OpCase
from shardbot_validator.checks.ranks import Threads
from shardbot_validator.internals import Moved
from shardbot_validator.internals.observing import Observer
from shardbot_validator.protocol.placement import label
from shardbot_validator.protocol.report.findings import Decision, Move
from shardbot_validator.protocol.rules import Rule

_MOST_OUTPUTS_LISTED = 4


def observe_decision(case: OpCase, ranks: Threads) -> Decision | None:
    """None where it cannot be seen, as for a composite op, which DTensor meets only in pieces."""
    op = case.program.call.op
    observer = Observer(op)
    with contextlib.suppress(Moved), observer.installed():
        ranks.run(case, observer.on_a_rank)
    if (seen := observer.last) is None:
        return None
    moves = [
        Move(name=name, before=label(before), after=label(after))
        for name, before, after in zip(case.program.inputs, seen.given, seen.ran_on, strict=False)
        if before != after
    ]
    gave = list(map(label, seen.gave))
    outputs = f"{gave[0]}, ..." if len(gave) > _MOST_OUTPUTS_LISTED and len(set(gave)) == 1 else ", ".join(gave)
    return Decision(
        moves=moves,
        ran=str(Rule.between(map(label, seen.ran_on), outputs or "()")),
        is_a_view_of_a_copy=case.program.variant.write_through and seen.given[0] != seen.ran_on[0],
    )
