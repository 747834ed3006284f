"""What an operator has chosen about the gate, and what follows from that alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from shardbot.gate.commands import Validate
from shardbot.options import Options

Status = Literal["clear", "undecided", "pending", "blocked"]
"""From best to worst."""
Conclusion = Literal["success", "neutral", "action_required", "failure"]


def worst(statuses: Mapping[str, Status]) -> str:
    """Of the PRs at one commit, by name, the one whose result their one check shows."""
    return max(sorted(statuses), key=lambda name: _badness(statuses[name]))


def worse(first: Status, second: Status) -> Status:
    return max(first, second, key=_badness)


def _badness(status: Status) -> int:
    return get_args(Status).index(status)


@dataclass(frozen=True, kw_only=True)
class Policy:
    advisory: bool = True
    undecided: Literal["neutral", "action_required"] = "neutral"
    xfails_block: bool = False
    losses_block: bool = False
    outsiders_run: bool = False
    budget: int = Options().budget
    name: str = "shardbot"
    has_timer: bool = True
    """Without one, nothing would close an advisory check that a failed job left open."""

    def conclusion(self, status: Status) -> Conclusion | None:
        """None leaves the check open."""
        if status == "pending":
            return "neutral" if self.advisory and not self.has_timer else None
        if status == "clear":
            return "success"
        if self.advisory:  # PyTorch's merge bot stops on any red check, required or not.
            return "neutral"
        return "failure" if status == "blocked" else self.undecided

    def options(self, command: Validate) -> Options:
        return Options(
            ops=command.ops,
            dtype=command.dtype,
            world_size=command.world_size,
            max_samples=command.max_samples,
            xfails=command.is_full,
            xfails_block=self.xfails_block,
            losses_block=self.losses_block,
            budget=self.budget,
        )
