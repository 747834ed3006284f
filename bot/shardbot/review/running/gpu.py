"""Which cases run again with their kernels on the GPU."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from shardbot.review.planning.subjects import is_variant
from shardbot.review.running.results import SubjectResults
from shardbot_validator.protocol.results import Cases
from shardbot_validator.protocol.subjects import is_op

_ON_THE_GPU = "@cuda"


def share_for_the_gpu(
    work: list[Cases], by_subject: Mapping[str, SubjectResults], stood_in_for: Collection[str]
) -> Iterator[Cases]:
    """Of those that were right on the CPU: each functional op's first, and all where a plain kernel stood in."""
    served = {name for name, own in by_subject.items() if any(at.endswith(_ON_THE_GPU) for at in own.head.results)}
    for cases in (cases for cases in work if is_op(cases.subject) and cases.device == "cpu"):
        name, results = cases.subject, by_subject[cases.subject].head.results
        right = [case for case in cases.cases if case["id"] in results and results[case["id"]].is_right]
        if right and (name in stood_in_for or not (name in served or is_variant(name))):
            served.add(name)
            yield replace(cases.only(case | {"id": case["id"] + _ON_THE_GPU} for case in right), device="cuda")
