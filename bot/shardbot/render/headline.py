"""The verdict in one line, once waivers and the PR's stack are counted."""

from collections.abc import Callable

from shardbot.render.context import CommentContext
from shardbot.render.summary import count_rules, short_name
from shardbot.render.text import one_line, plural
from shardbot_validator.report import Report
from shardbot_validator.report.rules import Finding


def icon(report: Report, context: CommentContext) -> str:
    if report.verdict == "fail" or context.held_by:
        return "❌"
    nothing_checked = report.ops and all(op.not_checked is not None for op in report.ops)
    return "⚠️" if report.verdict == "undecided" or nothing_checked or context.unvalidated_below else "✅"


def sentence(report: Report, context: CommentContext, quote: Callable[[str], str]) -> str:
    """The verdict in one line. `quote` makes an op's name safe for where the line goes."""
    report = context.after_waivers(report)
    incorrect = [f for f in report.findings if f.kind == "incorrect" and f.change in (None, "new")]
    blocking = [finding for finding in report.findings if finding.blocking]
    blocked = "Would block" if context.advisory else "Blocked"
    if report.verdict == "fail" and report.run.command == "validate":
        return _rules_in(incorrect, quote)
    if blocking:
        return f"{blocked}: this PR adds {_rules_in(blocking, quote)}"
    if report.verdict == "fail":
        return f"{blocked}: xfail entries need updating"
    if context.held_by:
        return f"{blocked}: held by {', '.join(f'#{n}' for n in context.held_by[:5])}, lower in this stack"
    checked = sum(op.not_checked is None for op in report.ops)
    if report.verdict == "undecided":
        return f"Not validated: {'the check is incomplete' if checked else 'no sharding rules were checked'}"
    if context.unvalidated_below:
        return f"Not validated: lands with {', '.join(f'#{n}' for n in context.unvalidated_below[:5])}, not validated"
    return _rules_passed(report, incorrect, checked, context, quote) + _xfails_passed(report)


def _rules_passed(
    report: Report, incorrect: list[Finding], checked: int, context: CommentContext, quote: Callable[[str], str]
) -> str:
    if incorrect:
        waived = all(context.waiver_for(finding) for finding in incorrect)
        return f"{'Waived' if waived else 'Not blocking'}: this PR adds {_rules_in(incorrect, quote)}"
    if not checked:
        return "No sharding rules were checked"
    clean = f"No {'new ' if report.run.command == 'diff' else ''}incorrect sharding rules"
    return clean if checked == len(report.ops) else f"{clean} in the {checked:,} of {len(report.ops):,} ops checked"


def _xfails_passed(report: Report) -> str:
    if report.run.command == "validate":
        return ""
    if report.xfail_patch or any(flip.change == "new" for flip in report.xfails):
        return "; xfail entries need updating"
    details = report.xfail_details
    unsure = report.xfails_not_checked or details.unsettled or details.ops_not_run or details.warnings
    return "" if unsure else ", no xfail edits needed"


def _rules_in(findings: list[Finding], quote: Callable[[str], str]) -> str:
    ops = sorted({short_name(finding.op) for finding in findings}, key=lambda op: (len(op), op))
    named = [quote(one_line(op, 60)) for op in ops[:2]]
    where = " and ".join(named) if len(ops) <= 2 else f"{', '.join(named)} and {plural(len(ops) - 2, 'more op')}"
    return f"{plural(count_rules(findings), 'incorrect sharding rule')}, in {where}"
