"""What a review is asked to do."""

from dataclasses import dataclass
from typing import Literal

from shardbot_validator.protocol.scope import PROFILES, Scope


@dataclass(frozen=True, kw_only=True)
class Options:
    ops: tuple[str, ...] = ()
    """Names and globs. In a diff they replace the affected ops."""
    load: str | None = None
    """A file or module that registers rules. Among `ops`, it stands for all of those."""
    backward: bool = True
    """`validate` follows the loaded examples that require grad into their backward."""
    all_registered: bool = False
    profile: Literal["default", "pytorch"] = "default"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: str | None = None
    world_size: int | None = None
    max_samples: int | None = None
    incorrect_only: bool = False
    allow_composite: bool = False
    seed: int = 0
    fail_fast: bool = False
    op_seconds: int = 120
    """CPU seconds for one op, or one test, on one tree."""
    op_memory_mib: int = 4096
    xfails: bool = True
    xfails_block: bool = False
    losses_block: bool = False
    """Lost rules and new raises block."""
    budget: int = 60
    """About this many CPU seconds of cases for a diff. It is counted in cases, so a seed still fixes the report."""
    exhaustive: bool = False
    part: tuple[int, int] = (0, 1)
    """(i, n): check every nth op from the ith. Part 0 also runs the xfail tests."""

    @property
    def scope(self) -> Scope:
        return Scope(
            profile=PROFILES[self.profile],
            dtype=self.dtype,
            world_size=self.world_size,
            max_samples=self.max_samples,
            seed=self.seed,
        )
