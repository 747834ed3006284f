"""Which calls of a kind are noted after the first. Counts alone decide, so that all ranks choose alike."""

from dataclasses import dataclass

_FREE_CALLS = 256
_WITH_INDICES = 64
_MOST_ELEMENTS = 1 << 28


@dataclass
class Kind:
    """The calls of one op that have the same shapes, placements and arguments."""

    name: str
    """The same on every rank."""
    op: str
    elements: int
    has_indices: bool
    """Labels, masks and indices are where a later batch differs in more than its digits."""
    made: int = 0
    noted: int = 0


class Allowance:
    """The run's first repeats, the first of each kind that has indices, and each kind's 2nd, 4th, 8th and so on."""

    def __init__(self) -> None:
        self._calls = self._elements = 0

    def take(self, kind: Kind) -> bool:
        """For the latest call, which `kind.made` counts."""
        if kind.made == 1:
            return True
        is_due = kind.made.bit_count() == 1 or (kind.has_indices and kind.made <= _WITH_INDICES)
        # Half of the elements are kept for the calls that are due, which reach far into the run.
        is_free = self._calls < _FREE_CALLS and 2 * (self._elements + kind.elements) <= _MOST_ELEMENTS
        if not (is_due or is_free) or self._elements + kind.elements > _MOST_ELEMENTS:
            return False
        self._calls += 1
        self._elements += kind.elements
        return True
