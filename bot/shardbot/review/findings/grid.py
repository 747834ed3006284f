"""A subject's grid: the worst outcome of each choice of input placements."""

from collections import defaultdict
from collections.abc import Collection

from shardbot.review.running.results import OnOneTree, SubjectResults
from shardbot_validator.protocol.report.grid import Cell, CellStatus
from shardbot_validator.protocol.rules import Rule, side_text

_WORST_FIRST: tuple[CellStatus, ...] = ("incorrect", "missing", "correct", "communicates", "refuses")


def _cells(side: OnOneTree, incorrect: Collection[Rule]) -> dict[tuple[str, ...], tuple[CellStatus, str]]:
    seen: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    missing = {rule.left_side: side_text(rule.outputs) for rule in map(Rule.parse, side.missing)}
    for result in side.results.values():
        is_confirmed = result.rule in incorrect or result.rule.is_implied_by(incorrect)
        if result.status in _WORST_FIRST and (result.status != "incorrect" or is_confirmed):
            seen[tuple(result.inputs)].setdefault(result.status, result.outputs)
            if outputs := missing.get(result.rule.left_side):
                seen[tuple(result.inputs)]["missing"] = outputs
    return {inputs: next((s, found[s]) for s in _WORST_FIRST if s in found) for inputs, found in sorted(seen.items())}


def grid(own: SubjectResults, wrong_at_head: Collection[Rule], wrong_at_base: Collection[Rule]) -> list[Cell]:
    """The wrong rules are those that real ranks confirmed."""
    before = _cells(own.base, wrong_at_base)
    return [
        Cell(inputs=list(inputs), outputs=outputs, status=status, base_status=before.get(inputs, (None,))[0])
        for inputs, (status, outputs) in _cells(own.head, wrong_at_head).items()
    ]
