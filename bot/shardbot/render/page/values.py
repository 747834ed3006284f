"""A counterexample's tensors, which a report holds as text, with the wrong numbers marked."""

import itertools
import math
import re
from collections.abc import Sequence

from shardbot.render.wording.example import Picture
from shardbot_validator.protocol.rules import Rule

Marked = list[tuple[str, bool]]
"""A text in parts, with a flag on those that stand out."""
Index = tuple[int, ...]

_NUMBER = re.compile(r"(-?(?:\d[\d.]*(?:e[-+]?\d+)?|nan|inf)|True|False)")
_LOCATED = re.compile(r"(?:^|, )([^\s,]+) at \[(\d{1,9}(?:, \d{1,9})*)\]")
_SHARD = re.compile(r"S\((\d{1,2})\)")
_MOST_DIMS = 16


def stacked(value: str) -> str:
    """A nested list with each row on a line of its own."""
    depth = min(len(value) - len(value.lstrip("[")), 8)
    return re.sub(r"\], (\[+)", lambda row: f"],\n{row[1].rjust(depth)}", value)


def against(value: str, other: str) -> Marked:
    """Marks the numbers that differ from those of `other`, if the two have one shape."""
    parts, others = _NUMBER.split(stacked(value)), _NUMBER.split(other)
    if len(parts) != len(others):
        return [(stacked(value), False)]
    return [(part, index % 2 == 1 and part != others[index]) for index, part in enumerate(parts)]


def _elements(value: str) -> dict[Index, str] | None:
    """The numbers of a nested list, in order. None for any other text."""
    elements: dict[Index, str] = {}
    at: list[int] = []
    for position, part in enumerate(_NUMBER.split(value)):
        if position % 2:
            elements[tuple(at)] = part
            continue
        for sign in part.replace(" ", ""):
            if sign == "[" and len(at) < _MOST_DIMS:
                at.append(0)
            elif sign == "," and at:
                at[-1] += 1
            elif sign == "]" and at:
                at.pop()
            else:
                return None
    return elements


def _wrong_elements(actual: str, expected: str) -> dict[Index, str]:
    """A large result is given as `9.0 at [1, 0], …`, and a small one whole."""
    if located := _LOCATED.findall(actual):
        return {tuple(map(int, index.split(", "))): number for number, index in located}
    ours, right = _elements(actual) or {}, _elements(expected) or {}
    return {at: number for at, number in ours.items() if number != right[at]} if ours.keys() == right.keys() else {}


def _offsets(pieces: Sequence[dict[Index, str]], mesh: list[int], placements: Sequence[str]) -> list[dict[int, int]]:
    """Where each rank's piece starts, on each sharded dim. Empty if the pieces are not slices of the whole."""
    if set(placements) == {"R"}:
        return [{} for _ in pieces]
    dims = [int(shard[1]) if (shard := _SHARD.fullmatch(placement)) else None for placement in placements]
    is_sliced = all(dim is not None or placement == "R" for dim, placement in zip(dims, placements, strict=True))
    if not is_sliced or len(mesh) != len(dims) or min(mesh, default=0) < 1 or math.prod(mesh) != len(pieces):
        return []
    ranks = list(itertools.product(*map(range, mesh)))

    def start(rank: int, dim: int) -> int:
        others = [mesh_dim for mesh_dim, own in enumerate(dims) if own != dim]
        before = (own for own in range(rank) if all(ranks[own][other] == ranks[rank][other] for other in others))
        return sum(max((at[dim] + 1 for at in pieces[own] if at[dim:]), default=0) for own in before)

    return [{dim: start(rank, dim) for dim in dims if dim is not None} for rank in range(len(ranks))]


def result_pieces(picture: Picture) -> list[Marked]:
    """Each rank's result. A number is marked if it is a wrong one of the whole, and lies in that one's place.

    So a partial result has no marks: no one rank holds its value.
    """
    example = picture.example
    texts = example.actual_pieces[: len(picture.ranks)]
    pieces = [piece for piece in map(_elements, texts) if piece is not None]
    outputs = Rule.between(["()"], picture.result_placement).outputs
    offsets = _offsets(pieces, example.mesh, outputs[0]) if outputs and len(pieces) == len(texts) else []
    if not offsets:
        return [[(stacked(own), False)] for own in texts]
    wrong = _wrong_elements(example.actual, example.expected)

    def marked(value: str, piece: dict[Index, str], offset: dict[int, int]) -> Marked:
        places = (tuple(own + offset.get(dim, 0) for dim, own in enumerate(at)) for at in piece)
        parts = enumerate(_NUMBER.split(stacked(value)))
        return [(part, index % 2 == 1 and wrong.get(next(places, (-1,))) == part) for index, part in parts]

    return list(map(marked, texts, pieces, offsets))
