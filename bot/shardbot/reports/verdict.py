"""The verdict, as a function of what was found."""

from collections.abc import Sequence
from dataclasses import replace

from shardbot_validator.protocol.report import Effort, Report
from shardbot_validator.protocol.report.findings import OpResult

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}


def _always_raises(op: OpResult) -> bool:
    return all(cell.status == "refuses" for cell in op.grid)


def _unchecked(report: Report) -> str:
    """The names that had to be checked and were not, in any overload, with the reasons."""
    errors = {found.op: found.detail for found in report.findings if (found.kind, found.change) == ("refuses", None)}
    why = {op.op: op.not_checked or (errors.get(op.op) if _always_raises(op) else None) for op in report.ops}
    checked = {op.required_by for op in report.ops if why[op.op] is None}
    reasons = {op.required_by: why[op.op] for op in report.ops if op.required_by and op.required_by not in checked}
    return "; ".join(f"{name}: {why}" for name, why in list(reasons.items())[:5])


def _lost(report: Report) -> str:
    lost = [op for op in report.ops if op.lost]
    others = f" and {len(lost) - 1} more" if lost[1:] else ""
    return f"planned cases of {lost[0].op}{others} gave no result: {lost[0].lost}" if lost else ""


def _never_executed(report: Report) -> str:
    is_unreached = 0 < report.effort.changed_lines <= len(report.unreached_lines)
    return "no case runs the code that this change edits" if is_unreached else ""


def _gaps(report: Report) -> str:
    """Why the rows do not amount to a pass."""
    return _unchecked(report) or _lost(report) or _never_executed(report)


def decide(report: Report, *, xfails_block: bool = False) -> Report:
    """The report with its verdict set from its findings, what it left unchecked and `undecided_because`."""
    if report.run.command != "diff":
        fails = any(finding.kind == "incorrect" for finding in report.findings)
    else:
        fails = any(finding.blocking for finding in report.findings)
        fails |= any(change.blocking for change in report.rule_changes)
        fails |= xfails_block and any(flip.change == "new" for flip in report.xfails)
    if fails:
        # A waiver may yet lift the block, and then a failed self-test must still count.
        because = None if report.undecided_because == _gaps(report) else report.undecided_because
        return replace(report, verdict="fail", undecided_because=because)
    because = report.undecided_because or _gaps(report)
    return replace(report, verdict="undecided" if because else "pass", undecided_because=because or None)


def merge_parts(parts: Sequence[Report], *, xfails_block: bool = False) -> Report:
    """One report from those of all the parts of a run (see `Options.part`), in order."""
    first = parts[0]
    # An op that one part could not check may have an overload in another part.
    failures = (part.undecided_because for part in parts if part.undecided_because != _gaps(part))
    merged = replace(
        first,
        undecided_because=next(filter(None, failures), None),
        run=replace(
            first.run,
            seconds=max(part.run.seconds for part in parts),
            op_seconds={op: seconds for part in parts for op, seconds in part.run.op_seconds.items()},
        ),
        ops=sorted((op for part in parts for op in part.ops), key=lambda op: op.op),
        findings=[finding for part in parts for finding in part.findings],
        rule_changes=[change for part in parts for change in part.rule_changes],
        effort=Effort(
            changed_lines=max(part.effort.changed_lines for part in parts),
            cases=sum(part.effort.cases for part in parts),
            planned_cases=sum(part.effort.planned_cases for part in parts),
            subjects_left=sum(part.effort.subjects_left for part in parts),
        ),
        unreached_lines=sorted(set.intersection(*(set(part.unreached_lines) for part in parts))),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
    )
    return decide(merged, xfails_block=xfails_block)
