"""What one run covers. Standard library only: the bot fills it in, and it is part of each cache key."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Scope:
    profile: str = "default"
    device: str = "cpu"
    dtype: str | None = None
    world_size: int | None = None
    max_samples: int | None = None
    incorrect_only: bool = False
    seed: int = 0
    decomposed: bool = False
    """Whether the op has no rule of its own. DTensor then derives one at great cost, so the op gets fewer cases."""
