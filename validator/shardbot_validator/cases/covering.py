"""Greedy covering arrays, made row by row, so that any start of one is already a spread sample.

The libraries for this are not installed where the validator runs, and want every constraint in advance: here only the
plain op knows which rows are valid.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

Row = TypeVar("Row")


class Covering:
    """Remembers which combinations of `strength` choices the rows so far contain."""

    def __init__(self, strength: int = 2) -> None:
        self._strength = strength
        self._covered: set[tuple[Hashable, ...]] = set()

    def _combinations(self, choices: Sequence[Hashable]) -> Iterator[tuple[Hashable, ...]]:
        sizes = range(1, self._strength + 1)
        return itertools.chain.from_iterable(itertools.combinations(choices, size) for size in sizes)

    def gain(self, choices: Sequence[Hashable]) -> int:
        return sum(combination not in self._covered for combination in self._combinations(choices))

    def add(self, choices: Sequence[Hashable]) -> None:
        self._covered.update(self._combinations(choices))

    def take_best(self, rows: Iterable[Row], choices_of: Callable[[Row], Sequence[Hashable]]) -> Row:
        best = max(rows, key=lambda row: self.gain(choices_of(row)))
        self.add(choices_of(best))
        return best


def in_turn(streams: Iterable[Iterable[Row]]) -> Iterator[Row]:
    """One from each stream, round and round. An iterator that is given twice gets two turns."""
    # Listed now: a generator of streams, read later, would see its loop's last values.
    return _round_and_round([iter(stream) for stream in streams])


def _round_and_round(waiting: list[Iterator[Row]]) -> Iterator[Row]:
    while waiting:
        alive = []
        for stream in waiting:
            for row in itertools.islice(stream, 1):
                alive.append(stream)
                yield row
        waiting = alive
