"""Landing a PR of a ghstack stack lands those below it, and PyTorch's merge bot does not read their checks.

So a PR's own check has to carry their results.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardbot.gate.policy import Status

Lower = tuple[int, ...] | None
"""The numbers of the PRs that land with one, from the lowest up. None while they cannot be read."""

_HEAD_BRANCH = re.compile(r"(gh/[^/]+/\d+)/head")
_TRAILER = re.compile(r"Pull[ -]Request(?:[ -]resolved)?: (https?://\S+)/pull/(\d{1,9})\b")


@dataclass(frozen=True, kw_only=True)
class Below:
    """How the open PRs below one PR stand, from the lowest up.

    While any is pending, that is all that it says. So a PR's check is written once for its whole stack, and not once
    for each PR below it.
    """

    blocked: tuple[int, ...] = ()
    undecided: tuple[int, ...] = ()
    pending: bool = False

    def plus(self, statuses: Iterable[tuple[int, Status]]) -> "Below":
        """With those PRs on top, each given as its number and its own status."""
        below = self
        for number, status in statuses:
            if below.pending or status == "pending":
                return Below(pending=True)
            if status == "blocked":
                below = replace(below, blocked=(*below.blocked, number))
            elif status == "undecided":
                below = replace(below, undecided=(*below.undecided, number))
        return below

    @property
    def status(self) -> Status:
        return "blocked" if self.blocked else "pending" if self.pending else "undecided" if self.undecided else "clear"


def landing_branch(head_branch: str) -> str | None:
    """Where ghstack keeps the commits that land with a PR, one for each PR. The merge bot lands from there."""
    match = _HEAD_BRANCH.fullmatch(head_branch)
    return match and f"{match[1]}/orig"


def lower_pulls(number: int, messages: Iterable[str]) -> Lower:
    """From the messages of the landing branch's commits, oldest first. ghstack ends each with its PR's address."""
    named = [(match[1], int(match[2])) for match in map(_TRAILER.search, messages) if match]
    if not named or named[-1][1] != number:
        return None
    return tuple(dict.fromkeys(lower for site, lower in named if site == named[-1][0] and lower not in (0, number)))
