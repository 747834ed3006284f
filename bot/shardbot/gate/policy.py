"""What an operator has chosen about the gate, and what follows from that alone."""

from dataclasses import dataclass
from typing import Literal, get_args

from shardbot.gate.commands import Validate
from shardbot.options import Options

Status = Literal["clear", "undecided", "pending", "blocked"]
"""From best to worst."""
Conclusion = Literal["success", "neutral", "action_required", "failure"]


def is_worse(status: Status, than: Status) -> bool:
    return get_args(Status).index(status) > get_args(Status).index(than)


@dataclass(frozen=True, kw_only=True)
class Policy:
    advisory: bool = True
    undecided: Literal["neutral", "action_required"] = "neutral"
    xfails_block: bool = False
    losses_block: bool = False
    outsiders_run: bool = False
    budget: int = Options().budget
    name: str = "shardbot"

    def conclusion(self, status: Status) -> Conclusion | None:
        """None leaves the check open."""
        if status == "pending":
            return None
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
