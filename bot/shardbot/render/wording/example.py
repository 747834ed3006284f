"""A counterexample as it is shown: a row for each tensor, a column for each rank, and how the ranks are joined."""

import itertools
import math
import operator
import re
from dataclasses import dataclass

from shardbot.render.wording.quoting import Quoting, and_list
from shardbot.render.wording.rules import arrow
from shardbot.render.wording.text import one_line, plural
from shardbot_validator.protocol.report.findings import Counterexample, Finding
from shardbot_validator.protocol.rules import Rule, tensor_text

_MOST_RANKS = 64
_GLANCE_CHARACTERS = 60
_MOST_MOVES = 4
_REDUCTIONS = {"sum": "added", "avg": "averaged", "max": "reduced by max", "min": "reduced by min"}


@dataclass(frozen=True, kw_only=True)
class Picture:
    example: Counterexample
    statements: list[str]
    ranks: list[str]
    """Their names, with coordinates on a mesh of several dims."""
    mesh: str
    result_placement: str
    """Empty if the rule does not tell."""
    joining: str
    """How the whole result is made from the ranks' pieces, if that is known."""

    @property
    def is_read_at_a_glance(self) -> bool:
        return all(len(operand.value) <= _GLANCE_CHARACTERS for operand in self.example.inputs)


def _wrong_output(finding: Finding) -> tuple[str, ...]:
    rule = Rule.parse(finding.rule)
    # After a write through a view, the result that is shown is the view's base.
    outputs = rule.inputs[:1] if finding.detail.startswith("a write through the view") else rule.outputs
    named = re.search(r"output (\d{1,3})\b", finding.detail)
    index = 0 if len(set(outputs)) == 1 else int(named[1]) if named else len(outputs)
    return outputs[index] if index < len(outputs) and outputs[index][0][0] in "RSP" else ()


def _join(placement: str) -> str:
    kind, _, argument = placement.removesuffix(")").partition("(")
    if kind == "P":
        return _REDUCTIONS.get(argument, f"reduced by {argument}")
    if kind in ("S", "SS"):
        return f"{'concatenated' if kind == 'S' else 'interleaved'} along dim {argument.partition(',')[0]}"
    return "each taken as the whole"


def _statements(example: Counterexample) -> list[str]:
    return example.lines if example.lines[1:] else example.call.split("; ")


def decision_of(finding: Finding, quote: Quoting) -> str:
    """What DTensor redistributed and what it then ran, as a sentence. Empty if that was not seen."""
    if not (decision := finding.example and finding.example.decision):
        return ""
    ran = quote.code(arrow(decision.ran), 200)
    if not decision.moves:
        return f"DTensor redistributed no input, and ran {ran}."
    moves = [
        f"{quote.code(move.name, 40)} from {quote.code(move.before, 60)} to {quote.code(move.after, 60)}"
        for move in decision.moves[:_MOST_MOVES]
    ]
    moves += [plural(len(rest), "more input")] if (rest := decision.moves[_MOST_MOVES:]) else []
    copy = ", so the view is of a copy" if decision.is_a_view_of_a_copy else ""
    return f"DTensor redistributed {and_list(moves)}, and then ran {ran}{copy}."


def picture_of(finding: Finding) -> Picture | None:
    if not (example := finding.example):
        return None
    mesh, output = example.mesh[:4], _wrong_output(finding)
    held = max(map(len, [example.actual_pieces, *(operand.pieces for operand in example.inputs)]))
    ranks = [f"Rank {rank}" for rank in range(min(held, _MOST_RANKS))]
    if len(mesh) > 1 and math.prod(mesh) == len(ranks) > 0:
        ranks = [f"{rank} {place}" for rank, place in zip(ranks, itertools.product(*map(range, mesh)), strict=False)]
    joins = [f"{_join(p)} over mesh dim {dim}" if len(output) > 1 else _join(p) for dim, p in enumerate(output)]
    return Picture(
        example=example,
        statements=_statements(example),
        ranks=ranks,
        mesh=f"a {' × '.join(map(str, mesh))} mesh" if len(mesh) > 1 else f"{math.prod(mesh)} ranks",
        result_placement=tensor_text(output) if output else "",
        joining=", then ".join(reversed(joins)),
    )


def contrast(example: Counterexample, limit: int) -> tuple[str, str]:
    """The actual and the expected result in at most `limit` characters each, cut so that they still differ."""
    actual, expected = (one_line(value, 100_000) for value in (example.actual, example.expected))
    shared = len(list(itertools.takewhile(bool, map(operator.eq, actual, expected))))
    if max(len(actual), len(expected)) > limit and shared > limit // 2 and actual != expected:
        start = shared - limit // 3
        actual, expected = f"…{actual[start:]}", f"…{expected[start:]}"
    return one_line(actual, limit), one_line(expected, limit)
