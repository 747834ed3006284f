"""What a comment or a page says about a PR beyond its report."""

from dataclasses import dataclass

from shardbot.gate.waivers import Blocker, Waiver, after_waivers, waiver_for
from shardbot_validator.protocol.report import Report


@dataclass(frozen=True, kw_only=True)
class CommentContext:
    advisory: bool = False
    waivers: tuple[Waiver, ...] = ()
    held_by: tuple[int, ...] = ()
    """The numbers of the blocked PRs below this one in its stack."""
    unvalidated_below: tuple[int, ...] = ()
    """The numbers of those that are undecided, or drafts. This PR lands with them, so it is not clean either."""
    running: bool = False
    """Whether the report is what a review has confirmed so far."""
    xfails_block: bool = False
    details_url: str | None = None
    bot_name: str = "shardbot"

    def waiver_for(self, blocker: Blocker) -> Waiver | None:
        """The waiver of a finding or a rule change. One that shares only its ID with a waived one has none."""
        return waiver_for(blocker, self.waivers)

    def after_waivers(self, report: Report) -> Report:
        return after_waivers(report, self.waivers, xfails_block=self.xfails_block)


NO_CONTEXT = CommentContext()
