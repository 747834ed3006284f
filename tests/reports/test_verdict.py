import json
from dataclasses import replace

import pytest

from shardbot.errors import UsageError
from shardbot.reports.as_json import dump_report, load_report
from shardbot.reports.verdict import decide, for_its_own_ops, merge_parts
from shardbot_validator.protocol.report import Report, Run, Uncovered
from shardbot_validator.protocol.report.findings import Finding, OpResult, SourceLine
from shardbot_validator.protocol.report.grid import Cell

OP = "aten.sum.default"


def report(*ops, findings=(), command="diff", **more):
    return Report(verdict="undecided", run=Run(command=command), ops=list(ops), findings=list(findings), **more)


def test_an_existing_fault_fails_validate_and_not_diff():
    findings = [Finding(id="a", op=OP, kind="incorrect", rule="S(0) -> R")]
    assert decide(report(findings=findings)).verdict == "pass"
    assert decide(report(findings=findings, command="validate")).verdict == "fail"


def test_a_required_op_must_be_checked_in_one_of_its_overloads_whichever_part_has_it():
    unchecked = OpResult(op="aten.sum.out", not_checked="no samples", required_by="sum")
    checked = OpResult(op=OP, required_by="sum")
    assert decide(report(unchecked)).undecided_because == "sum: no samples"
    assert decide(report(unchecked, checked)).verdict == "pass"
    assert merge_parts([decide(report(unchecked)), decide(report(checked))]).verdict == "pass"


def test_a_named_op_that_always_raises_is_a_fault_and_no_pass():
    raising = Finding(id="a", op=OP, kind="refuses", rule="R -> ?", detail="it has a rule, and always raises: KeyError")
    decided = decide(
        report(
            OpResult(op=OP, required_by="sum", grid=[Cell(inputs=["R"], outputs="?", status="refuses")]),
            findings=[raising],
            command="validate",
        )
    )
    assert decided.undecided_because == "sum: it has a rule, and always raises: KeyError"


def test_lost_work_is_no_pass_and_hides_no_block():
    lost = OpResult(op=OP, lost="timed out at 8 CPU s")
    assert "timed out" in decide(report(lost)).undecided_because
    assert merge_parts([decide(report()), decide(report(lost))]).verdict == "undecided"
    blocking = Finding(id="a", op=OP, kind="incorrect", rule="S(0) -> R", blocking=True)
    assert decide(report(lost, findings=[blocking])).verdict == "fail"


def test_a_block_keeps_the_failure_of_the_self_test_for_when_it_is_waived():
    blocking = Finding(id="a", op=OP, kind="incorrect", rule="S(0) -> R", blocking=True)
    blocked = decide(report(findings=[blocking], undecided_because="shardbot needs updating"))
    assert (blocked.verdict, decide(replace(blocked, findings=[])).verdict) == ("fail", "undecided")


def test_each_edited_function_must_be_covered_by_some_part():
    first, second = (Uncovered(name=name, source=SourceLine("a.py", at), why="not run") for at, name in enumerate("fg"))
    neither, only_g, only_f = (decide(report(uncovered_code=own)) for own in ([first, second], [first], [second]))
    assert (neither.undecided_because, neither.undecided_kind) == (
        "no case checks the change to f and 1 more",
        "not covered",
    )
    assert merge_parts([neither, only_g]).verdict == "undecided"
    assert merge_parts([only_f, only_g]).verdict == for_its_own_ops(neither).verdict == "pass"


def test_a_waived_block_on_a_change_that_is_not_covered_is_no_pass():
    blocking = Finding(id="a", op=OP, kind="incorrect", rule="S(0) -> R", blocking=True)
    blocked = decide(
        report(findings=[blocking], uncovered_code=[Uncovered(name="f", source=SourceLine("a.py", 1), why="not run")])
    )
    assert (blocked.verdict, decide(replace(blocked, findings=[])).verdict) == ("fail", "undecided")


def test_a_report_reads_back_whole_and_a_malformed_one_names_its_field():
    written = decide(report(OpResult(op=OP, correct=3)))
    assert load_report(dump_report(written)) == written
    with pytest.raises(UsageError, match="format"):
        load_report(json.dumps(json.loads(dump_report(written)) | {"format": 2}))
