"""Landing a PR of a ghstack stack lands those below it, and PyTorch's merge bot does not read their checks.

So a PR's own check has to carry their results.
"""

from dataclasses import dataclass, replace

from shardbot.gate.policy import Status


@dataclass(frozen=True, kw_only=True)
class Below:
    """How the open PRs below one PR stand, from the lowest up."""

    blocked: tuple[int, ...] = ()
    undecided: tuple[int, ...] = ()
    pending: bool = False

    def plus(self, number: int, status: Status) -> "Below":
        """What lies below the next PR up."""
        match status:
            case "blocked":
                return replace(self, blocked=(*self.blocked, number))
            case "undecided":
                return replace(self, undecided=(*self.undecided, number))
            case "pending":
                return replace(self, pending=True)
        return self

    @property
    def status(self) -> Status:
        return "blocked" if self.blocked else "pending" if self.pending else "undecided" if self.undecided else "clear"
