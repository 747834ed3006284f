"""The commits that a PR stands for. Every result is about one pair of them, never about a branch."""

from dataclasses import dataclass

from shardbot_validator.protocol.report import Report, Run


@dataclass(frozen=True, kw_only=True)
class Commits:
    base: str
    """The merge base with the PR's own base branch."""
    head: str
    trunk: str
    """The merge base with the default branch. It differs from `base` in a stack."""

    def compare_alike(self, other: "Commits | None") -> bool:
        """Whether a result about one pair holds for the other."""
        return other is not None and (self.base, self.head) == (other.base, other.head)

    def not_validated(self, because: str) -> Report:
        run = Run(command="diff", base=self.base, head=self.head)
        return Report(verdict="undecided", undecided_because=because, run=run, xfails_not_checked="there is no result")
