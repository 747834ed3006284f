"""Which workers a review goes to, and in how many parts."""

import math
from collections.abc import Collection

from shardbot.service.records import Device

OPS_PER_PART = 40  # Each part imports torch twice, which costs about as much as checking this many ops.


def wants_gpu(setting: str, *, known: Collection[Device]) -> bool:
    return setting.startswith("cuda") or (setting == "auto" and "cuda" in known)


def choose_device(setting: str, *, known: Collection[Device], alive: Collection[Device], fall_back: bool) -> Device:
    """Where reviews go, given the devices of the workers ever seen and of those that are up."""
    falls_back = fall_back and "cuda" not in alive and "cpu" in alive
    return "cuda" if wants_gpu(setting, known=known) and not falls_back else "cpu"


def count_parts(*, ops: int, workers: int) -> int:
    return max(1, min(workers, math.ceil(ops / OPS_PER_PART)))
