"""What an author can do about a run that is undecided."""

from shardbot.render.wording.context import CommentContext
from shardbot.render.wording.quoting import Quoting
from shardbot.render.wording.summary import is_pr
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import NEEDS_CUDA

_OWN_TEST = "Cover it with a test of your own, and point the reviewers to that test."


def advice(report: Report, context: CommentContext, quote: Quoting, *, in_a_comment: bool = False) -> str:
    """Empty if there is nothing to do, or nothing to do yet."""
    if not report.undecided_because or context.running or report.run.command != "diff":
        return ""
    again = quote.code(f"@{context.bot_name} validate", 80) if in_a_comment and is_pr(report.run) else "run it again"
    match report.undecided_kind:
        case "does not import":
            return "Mend the import. If it needs this change's compiled code, run it on your own build."
        case "does not fit the build":
            return "Rebase onto a commit nearer to the build, or run it on your own build."
        case "needs updating":
            return (
                "That is shardbot's fault, and not this change's: tell whoever runs shardbot, and rely on your tests."
            )
        case "lost":
            return f"Look for a hang or a crash in that op. If the machine was at fault, retry: {again}."
        case "not checked" | "not covered" if any(op.not_checked == NEEDS_CUDA and op.required_by for op in report.ops):
            return f"Run {quote.code('shardbot diff', 20)} on a machine with a GPU."
        case "not covered" if report.effort.is_a_sample:
            return (
                f"{_OWN_TEST} {quote.code('shardbot diff --exhaustive', 40)} runs the cases that the budget left out."
            )
        case "not checked" | "not covered":
            return _OWN_TEST
    return f"Retry: {again}."
