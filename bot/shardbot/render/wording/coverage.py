"""What a run checked, and what it did not."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from shardbot.render.wording.quoting import Quoting, and_list
from shardbot.render.wording.summary import short_path, short_place
from shardbot.render.wording.text import plural
from shardbot_validator.protocol.report import Report, WhyUncovered
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.subjects import is_op

_WHY_UNCOVERED: dict[WhyUncovered, str] = {
    "not entered": "no case enters it",
    "not run": "no case runs the edited lines",
    "not compared": "only cases that raise run it",
    "not read": "no case reads what it assigns",
}
_REFUSES = "DTensor refuses every case"


def always_raising(report: Report) -> set[str]:
    """The ops that have no counts because they raise, which is a fault and not a gap in the check."""
    raising = {finding.op for finding in report.findings if finding.kind == "refuses" and finding.change is None}
    return {op.op for op in report.ops if op.op in raising and op.not_checked is not None}


def unchecked_by_reason(report: Report) -> dict[str, list[str]]:
    """The ops that were not checked. Ops that were asked for, or whose rule changed, come first."""
    ops: dict[str, list[str]] = defaultdict(list)
    raising = always_raising(report)
    for op in sorted(report.ops, key=lambda op: op.required_by is None):
        if op.not_checked is not None and op.op not in raising:
            ops[op.not_checked].append(op.op)
    return dict(ops)


def count_unchecked(report: Report) -> int:
    return sum(map(len, unchecked_by_reason(report).values())) + max(report.effort.subjects_left, 0)


def line_ranges(lines: Iterable[SourceLine]) -> list[str]:
    """`path:420-421` for each run of lines."""
    runs: list[tuple[SourceLine, int]] = []
    for source in sorted(set(lines)):
        if runs and SourceLine(runs[-1][0].path, runs[-1][1] + 1) == source:
            runs[-1] = runs[-1][0], source.line
        else:
            runs.append((source, source.line))
    return [f"{first.path}:{first.line}{f'-{last}' if last != first.line else ''}" for first, last in runs]


def checked(report: Report, quote: Quoting) -> str:
    """Such as `all 3 changed lines, by 1,840 cases from redistribute and 310 ops`. Empty if nothing was."""
    names = [op.op for op in report.ops if op.not_checked is None]
    if not names:
        return ""
    subjects, ops = [op for op in names if not is_op(op)], [op for op in names if is_op(op)]
    if len(names) <= 3:
        what = quote.ops(names, 3)
    else:
        subjects = [name.removeprefix("dtensor.") for name in subjects]
        what = and_list([*(quote.code(name, 40) for name in subjects[:8]), *([plural(len(ops), "op")] if ops else [])])
    effort = report.effort
    run = effort.cases or sum(op.cases for op in report.ops)
    if cases := run + effort.decisions:
        sample = f"a sample of {cases:,} of the " if cases < effort.planned_cases else ""
        what = f"{sample}{plural(max(cases, effort.planned_cases), 'case')} from {what}"
        what += f" ({run:,} run, and {effort.decisions:,} settled by DTensor's decisions)" if effort.decisions else ""
    if (total := effort.changed_lines) <= 0:
        return what
    reached = max(total - len(report.unreached_lines), 0)
    if reached == total == 1:
        return f"the changed line, by {what}"
    if not reached:
        return f"{what}, none of which covers a changed line"
    share = f"{reached:,} of the " if reached < total else "all "
    return f"{share}{plural(total, 'changed line')}, by {what}"


def uncovered(report: Report, quote: Quoting, most: int = 3) -> str:
    """Each edited function that no case checks, and why."""
    shown = [
        f"{quote.code(own.name, 80)} at {quote.code(short_place(own.source), 120)} ({_WHY_UNCOVERED[own.why]})"
        for own in report.uncovered_code[:most]
    ]
    return and_list([*shown, f"{more:,} more"] if (more := len(report.uncovered_code) - most) > 0 else shown)


def unreached(report: Report, quote: Quoting) -> str:
    """But for the lines that `uncovered` names."""
    others = set(report.unreached_lines) - {own.source for own in report.uncovered_code}
    return quote.some([short_path(lines) for lines in line_ranges(others)], 3)


def left_out(report: Report, quote: Quoting, most: int) -> Iterator[str]:
    """A phrase for each part of the change that was not checked."""
    parts = [
        (len(report.unreached_lines), "changed line", "that no case reached", line_ranges(report.unreached_lines)),
        (len(report.uncovered_files), "changed file", "that the build cannot reflect", report.uncovered_files),
        (len(report.unchecked_files), "changed file", "outside the checked code", report.unchecked_files),
    ]
    return (f"{plural(count, noun)} {why}: {quote.some(names, most)}" for count, noun, why, names in parts if count)


def not_checked(report: Report, quote: Quoting) -> str:
    """Every gap but the unreached lines, in one phrase. Empty if there is none."""
    reasons, details = defaultdict[str, list[str]](list), report.xfail_details
    for reason, ops in unchecked_by_reason(report).items():  # The fold has each op's error.
        reasons[_REFUSES if reason.startswith(_REFUSES) else reason] += ops
    gaps = [f"{quote.ops(ops)} ({quote.prose(reason, 80)})" for reason, ops in list(reasons.items())[:2]]
    if len(reasons) > 2:
        gaps[1] = plural(sum(map(len, list(reasons.values())[1:])), "other op")
    if (left := report.effort.subjects_left) > 0:
        gaps.append(f"{plural(left, 'op')} beyond the budget")
    if report.uncovered_files:
        gaps.append(f"{quote.some(report.uncovered_files, 1, 'file')}, which the build cannot reflect")
    if report.unchecked_files:
        gaps.append(f"{quote.some(report.unchecked_files, 1, 'file')}, outside the checked code")
    if report.xfails_not_checked:
        gaps.append("xfail entries")
    elif details.unsettled or details.ops_not_run:
        gaps.append("some xfail tests")
    return "; ".join(gaps)
