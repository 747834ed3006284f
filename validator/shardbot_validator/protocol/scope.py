"""What one run covers."""

from dataclasses import dataclass
from typing import Literal

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class Profile:
    varies_samples: bool = True
    """If not, each op gets all of OpInfo's samples as they are, forward only, on even shards of one mesh dim."""
    runs_collectives: bool = True
    """If not, a case ends at its first."""
    goes_beyond_opinfo: bool = True
    """To the in-place, `out=` and foreach variants of an op, and to the subjects that are not ops."""
    sample_sizes: tuple[int, int, int, int] = (8, 6, 4, 2)
    """OpInfo's L, M, S and XS."""


PROFILES = {
    "default": Profile(),
    "pytorch": Profile(
        varies_samples=False, runs_collectives=False, goes_beyond_opinfo=False, sample_sizes=(24, 12, 4, 2)
    ),
}


@dataclass(frozen=True, kw_only=True)
class Scope:
    profile: Profile = PROFILES["default"]
    dtype: str | None = None
    world_size: int | None = None
    max_samples: int | None = None
    seed: int = 0
    at_a_glance: bool = False
    """A few samples of each OpInfo, and a few cases of each op: little enough to have for all of them."""
