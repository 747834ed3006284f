"""The verdict in one line, once waivers and the PR's stack are counted, and the sentence that follows it."""

import re
from collections import defaultdict
from collections.abc import Sequence

from shardbot.gate.waivers import blockers
from shardbot.render.wording import changes, coverage, parity
from shardbot.render.wording.context import CommentContext
from shardbot.render.wording.quoting import Quoting, and_list
from shardbot.render.wording.summary import (
    caveat,
    count_rules,
    is_guard,
    is_hang,
    is_pr,
    lists_rules,
    section_of,
    short_place,
    shown_changes,
    shown_findings,
)
from shardbot.render.wording.text import one_line, plural
from shardbot.reports.verdict import flips_to_mend
from shardbot_validator.protocol.report import Report
from shardbot_validator.protocol.report.findings import Finding, RuleChange, RuleChangeKind

_SYMPTOM = re.compile(r"wrong (values|indices|gradient|shape|dtype|stride)")
_VERBS: dict[RuleChangeKind, tuple[str, str]] = {
    "raises": ("now raises", "now raise"),
    "lost": ("loses rules", "lose rules"),
    "communication": ("communicates differently", "communicate differently"),
    "gained": ("gains rules", "gain rules"),
}
_REASON_CHARACTERS = 100


def icon(report: Report, context: CommentContext) -> str:
    if report.verdict == "fail" or context.held_by:
        return "❌"
    return "⚠️" if report.verdict == "undecided" or _checked_nothing(report) or context.unvalidated_below else "✅"


def sentence(report: Report, context: CommentContext, quote: Quoting) -> str:
    """The verdict in one line."""
    if report.run.command == "parity" and report.verdict != "undecided":
        return parity.sentence(report, quote)
    report = context.after_waivers(report)
    blocked = "Would block" if context.advisory else "Blocked"
    if report.verdict == "fail":
        return f"{blocked}: {_what_blocks(report, quote)}" if report.run.command == "diff" else _faults(report, quote)
    if context.held_by:
        return f"{blocked}: held by {_pulls(context.held_by)}, lower in this stack"
    if report.verdict == "undecided":
        return f"Not validated: {quote.prose(_short_reason(report), _REASON_CHARACTERS)}"
    if context.unvalidated_below:
        return f"Not validated: lands with {_pulls(context.unvalidated_below)}, not validated"
    if not report.concerns_dtensor:
        return "No DTensor changes"
    unchecked = 0 if _checked_nothing(report) else coverage.count_unchecked(report)
    gap = f"; {plural(unchecked, 'op')} not checked" if unchecked else ""
    gap += f"; {plural(len(report.unreached_lines), 'changed line')} not reached" if report.unreached_lines else ""
    passed = _passed(report, context, quote)
    is_one_clause = passed.startswith("No ") and not re.search(", but |;", passed)
    return passed + _xfails_passed(report, "," if is_one_clause else ";") + gap


def besides(report: Report, quote: Quoting) -> str:
    """What a blocked change does that does not block, as a sentence. Empty if there is nothing."""
    if report.verdict != "fail" or report.run.command != "diff":
        return ""
    others = [change for change in shown_changes(report) if not change.blocking]
    clauses = _changes(report, others, ("raises", "lost", "communication", "gained"), quote)
    clauses += _refusals(report, quote)
    if special := [finding for finding in report.findings if section_of(finding) == "excused"]:
        clauses.insert(0, f"{_gives_wrong(special, quote)} in special cases")
    if needs_xfail_edits(report) and blockers(report):
        clauses.append("xfail entries need updating")
    return f"Also, {'; '.join(clauses)}." if clauses else ""


def kept_rules(report: Report, quote: Quoting) -> str:
    """The sentence for a migration. Empty for any other change."""
    ops = changes.migrated_ops(report)
    subject = "This PR" if is_pr(report.run) else "The head"
    return f"{subject} keeps every rule of {quote.ops(ops, 3)}." if ops else ""


def _short_reason(report: Report) -> str:
    """The first clause of why a run is undecided. A mere name before a colon is no clause."""
    reason = one_line(report.undecided_because or "the check is incomplete", 2000).removesuffix(".")
    clause = re.match(r"shardbot needs updating|\S+(?<![:;]) \S+(?<![:;]) .*?(?=[:;.] )", reason)
    return one_line(clause[0] if clause else reason, _REASON_CHARACTERS)


def long_reason(report: Report) -> str:
    """Why a run is undecided, if there is more to it than the headline says."""
    reason = report.undecided_because or ""
    return "" if one_line(reason).removesuffix(".") == _short_reason(report) else reason


def needs_xfail_edits(report: Report) -> bool:
    return bool(report.xfail_patch and not report.xfail_details.patch_is_applied) or bool(flips_to_mend(report))


def _pulls(numbers: Sequence[int]) -> str:
    return ", ".join(f"#{number}" for number in numbers[:5])


def _checked_nothing(report: Report) -> bool:
    had_work = coverage.count_unchecked(report) or report.uncovered_files
    return report.concerns_dtensor and bool(had_work) and all(op.not_checked is not None for op in report.ops)


def _they(ops: Sequence[str], verbs: tuple[str, str], quote: Quoting) -> str:
    return f"{quote.ops(ops)} {verbs[len(set(ops)) > 1]}"


def _what_is_wrong(findings: Sequence[Finding]) -> str:
    symptoms = {found[1] if (found := _SYMPTOM.match(finding.detail)) else "results" for finding in findings}
    return f"wrong {symptoms.pop().removesuffix('s') if len(symptoms) == 1 else 'result'}s"


def _gives_wrong(findings: Sequence[Finding], quote: Quoting) -> str:
    what = _what_is_wrong(findings)
    return _they([finding.op for finding in findings], (f"now gives {what}", f"now give {what}"), quote)


def _fixes(report: Report, quote: Quoting) -> list[str]:
    fixed = [finding for finding in report.findings if (finding.kind, finding.change) == ("incorrect", "fixed")]
    which = ", in special cases" if all(map(caveat, fixed)) else ""
    return [f"{_what_is_wrong(fixed)} in {quote.ops(finding.op for finding in fixed)}{which}"] if fixed else []


def _still_wrong(report: Report, quote: Quoting) -> list[str]:
    """Faults that take edge values are left to their section."""
    ops = [finding.op for finding in report.findings if finding.still_wrong and not caveat(finding)]
    fixed = {finding.op for finding in report.findings if (finding.kind, finding.change) == ("incorrect", "fixed")}
    which = " in other cases" if fixed.intersection(ops) else ""
    return [_they(ops, ("is still wrong", "are still wrong"), quote) + which] if ops else []


def _no_longer_raising(report: Report, quote: Quoting) -> list[str]:
    """An error that goes is a fix too. A rule that was merely absent is a gain."""
    gains = (change for change in shown_changes(report) if change.change == "gained")
    ops = [change.op for change in gains if change.error and not change.error.startswith("NotImplementedError")]
    return [_they(ops, ("raises on fewer inputs", "raise on fewer inputs"), quote)] if ops else []


def _verb(report: Report, changed: Sequence[RuleChange]) -> str:
    """For changes of one kind. It says so where other inputs or calls are as they were."""
    kind, ops = changed[0].change, {change.op for change in changed}
    verb = _VERBS[kind][len(ops) > 1]
    verb = re.sub(" rules$", " a rule", verb) if len(changed) == 1 else verb
    if kind == "raises":
        rows = [row for row in report.ops if row.op in ops and row.grid]
        return f"{verb} on some inputs" if rows and not any(map(changes.always_raises, rows)) else verb
    is_partial = kind == "lost" and all(change.in_some_calls or change.condition for change in changed)
    return f"{verb} in some calls" if is_partial else verb


def _changes(
    report: Report, changed: Sequence[RuleChange], kinds: Sequence[RuleChangeKind], quote: Quoting
) -> list[str]:
    """A clause for each set of ops."""
    verbs = defaultdict(list)
    for kind in kinds:
        if own := [change for change in changed if change.change == kind]:
            verbs[frozenset(change.op for change in own)].append(_verb(report, own))
    return [f"{quote.ops(ops)} {and_list(own)}" for ops, own in verbs.items()]


def _refusals(report: Report, quote: Quoting) -> list[str]:
    """Those that no rule change tells."""
    told = {change.op for change in shown_changes(report) if change.change == "raises"}
    refusals = [f for f in shown_findings(report) if section_of(f) == "refuses"]
    verbs = _VERBS["raises"] if report.run.command == "diff" else ("raises an error", "raise errors")
    hanging = [finding.op for finding in refusals if is_hang(finding) and finding.change == "new"]
    ops = [finding.op for finding in refusals if not is_guard(finding) and finding.op not in {*told, *hanging}]
    hangs = [_they(hanging, ("can now hang", "can now hang"), quote)] if hanging else []
    guards = (
        [f"{quote.code('torch.compile', 20)} meets a new data-dependent guard"] if any(map(is_guard, refusals)) else []
    )
    return ([_they(ops, verbs, quote)] if ops else []) + hangs + guards


def _what_blocks(report: Report, quote: Quoting) -> str:
    faults = [finding for finding in report.findings if finding.blocking]
    clauses = [_gives_wrong(faults, quote)] if faults else []
    clauses += _changes(report, [change for change in report.rule_changes if change.blocking], list(_VERBS), quote)
    return "; ".join(clauses) or "xfail entries need updating"


def _faults(report: Report, quote: Quoting) -> str:
    """For one tree. Its counts are those of the sections, and add up to the table's."""
    incorrect = [finding for finding in report.findings if finding.kind == "incorrect"]
    if not incorrect:
        return and_list(_refusals(report, quote)) or "The check failed"
    if report.run.command == "trace":
        first, later = incorrect[0], {finding.op for finding in incorrect} - {incorrect[0].op}
        where = f", at {quote.code(short_place(first.source), 80)}" if first.source else ""
        after = f"; {plural(len(later), 'more op')} after it" if later else ""
        return f"The first incorrect result is from {quote.ops([first.op])}{where}{after}"
    usual = [finding for finding in incorrect if section_of(finding) == "incorrect"]
    special = count_rules(incorrect) - count_rules(usual)
    named = usual or incorrect
    said = f"{plural(count_rules(named), 'incorrect rule')}, in {quote.ops(finding.op for finding in named)}"
    return said + ("" if not special else f"; {special:,} more in special cases" if usual else ", in special cases")


def _passed(report: Report, context: CommentContext, quote: Quoting) -> str:
    incorrect = [f for f in report.findings if f.kind == "incorrect" and f.change in (None, "new")]
    waived_faults = [finding for finding in incorrect if context.waiver_for(finding)]
    waived_changes = [change for change in report.rule_changes if context.waiver_for(change)]
    others = [change for change in shown_changes(report) if not context.waiver_for(change)]
    harms = _changes(report, others, ("raises", "lost"), quote) + _refusals(report, quote)
    if waived_faults or waived_changes:
        waived = [_gives_wrong(waived_faults, quote)] if waived_faults else []
        waived += _changes(report, waived_changes, list(_VERBS), quote)
        return f"Waived: {'; '.join(waived)}" + (f". Not blocking: {'; '.join(harms)}" if harms else "")
    fixes, left = _fixes(report, quote), _still_wrong(report, quote)
    if incorrect:
        special = f"Not blocking: {_gives_wrong(incorrect, quote)} in special cases"
        return "; ".join([special, *harms, *(f"fixes {own}" for own in fixes), *left])
    if _checked_nothing(report):
        return "; ".join(["Nothing was checked", *harms])
    if not report.ops:
        return "No op is affected" if report.run.command == "diff" else "No op ran"
    clean = "No new incorrect results" if report.run.command == "diff" else "No incorrect results"
    if fixes:
        clean = "; ".join([f"Fixes {fixes[0]}", *left, clean.lower()])
    if harms := harms if fixes else left + harms:
        return f"{clean}, but {'; '.join(harms)}"
    none_lost = (
        report.run.command == "diff" and lists_rules(report) and not any(map(changes.vanished_rules, report.ops))
    )
    return "; ".join([f"{clean}, no rule lost" if none_lost else clean, *_no_longer_raising(report, quote)])


def _xfails_passed(report: Report, separator: str) -> str:
    if report.run.command != "diff":
        return ""
    if needs_xfail_edits(report):
        return "; xfail entries need updating"
    if (details := report.xfail_details).patch_is_applied:
        return "; xfail entries updated"
    unsure = report.xfails_not_checked or details.unsettled or details.ops_not_run or details.warnings
    return "" if unsure else f"{separator} no xfail edits needed"
