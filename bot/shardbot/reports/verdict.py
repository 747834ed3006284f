"""The verdict, as a function of what was found."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shardbot_validator.protocol.report import Effort, Report, UndecidedKind
from shardbot_validator.protocol.report.findings import OpResult
from shardbot_validator.protocol.report.xfails import XfailFlip

EXIT_STATUS = {"pass": 0, "fail": 1, "undecided": 3}


def _always_raises(op: OpResult) -> bool:
    return all(cell.status == "refuses" for cell in op.grid)


def _unchecked(report: Report) -> str:
    """The names that had to be checked and were not, in any overload, with the reasons."""
    errors = {found.op: found.detail for found in report.findings if (found.kind, found.change) == ("refuses", None)}
    reason_of = {op.op: op.not_checked or (errors.get(op.op) if _always_raises(op) else None) for op in report.ops}
    checked = {op.required_by for op in report.ops if reason_of[op.op] is None}
    reasons = {
        op.required_by: reason_of[op.op] for op in report.ops if op.required_by and op.required_by not in checked
    }
    return "; ".join(f"{name}: {why}" for name, why in list(reasons.items())[:5])


def _lost(report: Report) -> str:
    lost = [op for op in report.ops if op.lost]
    others = f" and {len(lost) - 1} more" if lost[1:] else ""
    return f"planned cases of {lost[0].op}{others} gave no result: {lost[0].lost}" if lost else ""


def _not_covered(report: Report) -> str:
    names = [own.name for own in report.uncovered_code]
    others = f" and {len(names) - 1} more" if names[1:] else ""
    return f"no case checks the change to {names[0]}{others}" if names else ""


_GAPS: dict[UndecidedKind, Callable[[Report], str]] = {
    "not checked": _unchecked,
    "lost": _lost,
    "not covered": _not_covered,
}


def failure_of(report: Report) -> str | None:
    """Why the run itself cannot be trusted, as against a gap that its rows show."""
    return None if report.undecided_kind in _GAPS else report.undecided_because


def flips_to_mend(report: Report) -> list[XfailFlip]:
    """The new ones, but for those that an applied patch has mended."""
    details = report.xfail_details
    mended = {edit.op for edit in details.edits if details.patch_is_applied}
    return [flip for flip in report.xfails if flip.change == "new" and flip.op not in mended]


def _fails(report: Report, *, xfails_block: bool) -> bool:
    if report.run.command != "diff":
        return any(finding.kind == "incorrect" for finding in report.findings)
    flips = xfails_block and bool(flips_to_mend(report))
    return flips or any(own.blocking for own in report.findings) or any(own.blocking for own in report.rule_changes)


def decide(report: Report, *, xfails_block: bool = False) -> Report:
    """The report with its verdict set from its findings, its own failure and what it left unchecked."""
    if not failure_of(report):  # A failure stays beside a block too, which a waiver may yet lift.
        report = replace(report, undecided_because=None, undecided_kind=None)
    if _fails(report, xfails_block=xfails_block):
        return replace(report, verdict="fail")
    for kind, gap in _GAPS.items():
        if not report.undecided_because and (because := gap(report)):
            report = replace(report, undecided_because=because, undecided_kind=kind)
    return replace(report, verdict="undecided" if report.undecided_because else "pass")


def for_its_own_ops(report: Report, *, xfails_block: bool = False) -> Report:
    """Decided as an answer about the ops that it ran, which need not cover the change."""
    return decide(replace(report, uncovered_code=[]), xfails_block=xfails_block)


def with_the_patch_applied(report: Report, *, xfails_block: bool) -> Report:
    details = replace(report.xfail_details, patch_is_applied=True)
    return decide(replace(report, xfail_details=details), xfails_block=xfails_block)


def merge_parts(parts: Sequence[Report], *, xfails_block: bool = False) -> Report:
    """One report from those of all the parts of a run (see `Options.part`), in order."""
    first = parts[0]
    # An op that one part could not check may have an overload in another part.
    failed = next(filter(failure_of, parts), first)
    uncovered = set.intersection(*({own.source for own in part.uncovered_code} for part in parts))
    merged = replace(
        first,
        undecided_because=failed.undecided_because,
        undecided_kind=failed.undecided_kind,
        concerns_dtensor=any(part.concerns_dtensor for part in parts),
        uncovered_code=[own for own in first.uncovered_code if own.source in uncovered],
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
            decisions=sum(part.effort.decisions for part in parts),
            planned_cases=sum(part.effort.planned_cases for part in parts),
            subjects_left=sum(part.effort.subjects_left for part in parts),
        ),
        unreached_lines=sorted(set.intersection(*(set(part.unreached_lines) for part in parts))),
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
    )
    return decide(merged, xfails_block=xfails_block)
