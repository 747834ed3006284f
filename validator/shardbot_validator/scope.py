"""What one run covers. Standard library only: the bot fills it in, and it is part of each cache key."""

from dataclasses import dataclass
from typing import Literal

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class Scope:
    profile: str = "default"
    dtype: str | None = None
    world_size: int | None = None
    max_samples: int | None = None
    seed: int = 0
