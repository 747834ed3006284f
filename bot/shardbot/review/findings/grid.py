"""A subject's grid: what each choice of input placements gives."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import get_args

from shardbot.review.running.results import OnOneTree, SubjectResults
from shardbot_validator.protocol.report.grid import Cell, CellStatus, Outcome
from shardbot_validator.protocol.results import CaseResult
from shardbot_validator.protocol.rules import Rule, side_text

_PRECEDENCE: tuple[CellStatus, ...] = ("incorrect", "missing", "correct", "communicates", "refuses")
_LONGEST_ERROR = 300


def _outcome(result: CaseResult, confirmed: Collection[Rule]) -> Outcome | None:
    if result.status == "crashes" or result.status == "no result":
        return None
    if result.status == "incorrect" and result.rule not in confirmed and not result.rule.is_implied_by(confirmed):
        return "unconfirmed"
    return result.status


def _plainest_first(result: CaseResult) -> tuple[bool, bool, int, int, str]:
    moves_nothing = not any(collective.elements for collective in result.collectives)
    return (
        not result.shows_a_rule,
        result.status == "communicates" and moves_nothing,
        result.rarity,
        result.size,
        result.id,
    )


def _cell(
    inputs: tuple[str, ...], cases: Mapping[Outcome, list[CaseResult]], missing: Mapping[Rule, str]
) -> Cell | None:
    plainest = {outcome: min(own, key=_plainest_first) for outcome, own in cases.items() if outcome != "unconfirmed"}
    if not plainest:
        return None
    outputs: dict[str, str] = {outcome: result.outputs for outcome, result in plainest.items()}
    if lacking := missing.get(Rule.between(inputs, "?").left_side):
        outputs["missing"] = lacking
    status = next(status for status in _PRECEDENCE if status in outputs)
    communicating, raising = plainest.get("communicates"), plainest.get("refuses")
    error = raising.problem if raising else ""
    return Cell(
        inputs=list(inputs),
        outputs=outputs[status],
        status=status,
        cases={outcome: len(cases[outcome]) for outcome in get_args(Outcome) if outcome in cases},
        collectives=[collective.kind for collective in communicating.collectives] if communicating else [],
        error=error if len(error) <= _LONGEST_ERROR else f"{error[: _LONGEST_ERROR - 1]}…",
    )


def _cells(side: OnOneTree, confirmed: Collection[Rule]) -> list[Cell]:
    cases: dict[tuple[str, ...], dict[Outcome, list[CaseResult]]] = defaultdict(dict)
    for result in side.results.values():
        if outcome := _outcome(result, confirmed):
            cases[tuple(result.inputs)].setdefault(outcome, []).append(result)
    missing = {rule.left_side: side_text(rule.outputs) for rule in map(Rule.parse, side.missing)}
    return [cell for inputs in sorted(cases) if (cell := _cell(inputs, cases[inputs], missing))]


def grid(own: SubjectResults, wrong_at_head: Collection[Rule], wrong_at_base: Collection[Rule]) -> list[Cell]:
    """The wrong rules are those that real ranks confirmed."""
    before = {tuple(cell.inputs): cell.status for cell in _cells(own.base, wrong_at_base)}
    return [replace(cell, base_status=before.get(tuple(cell.inputs))) for cell in _cells(own.head, wrong_at_head)]
