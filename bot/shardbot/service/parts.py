"""A review's report arrives in pieces: by part, and within a part fault by fault. None of them may be lost."""

from collections.abc import Sequence
from dataclasses import replace

from shardbot.gate.results import STILL_RUNNING, incomplete, keeping
from shardbot.reports.verdict import merge_parts
from shardbot.service.queues import Queues
from shardbot.service.records import Device, Review
from shardbot.service.store import Store
from shardbot_validator.protocol.report import Report


def end_part(store: Store, queues: Queues, review: Review, part: int, report: Report, device: Device | None) -> None:
    store.split_review(review.id, 1)  # In case it ended before that was decided.
    store.add_part(review.id, part, keeping(store.progress(review).get(part), report), device)
    queues.update_pull(review.order.repository, review.order.pull)


def whole_report(review: Review, parts: Sequence[Report]) -> Report:
    report = merge_parts(parts, xfails_block=review.order.options.xfails_block)
    if report.verdict != "fail" or not any(part.undecided_because for part in parts):
        return report
    # One part's block must not hide that another did not finish.
    gap = merge_parts([replace(part, findings=[], rule_changes=[]) for part in parts]).undecided_because
    return incomplete(report, gap) if gap else report


def report_so_far(store: Store, review: Review) -> Report | None:
    """Of a review under way. None until something blocks."""
    pieces = store.progress(review) | {index: report for index, (report, _) in store.parts(review).items()}
    failing = [report for _, report in sorted(pieces.items()) if report.verdict == "fail"]
    return incomplete(whole_report(review, failing), STILL_RUNNING) if failing else None
