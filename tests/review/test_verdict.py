import json

import pytest

from shardbot.errors import UsageError
from shardbot.review.comparison import Comparer
from shardbot.review.findings import Subject
from shardbot.review.reports import dump_report, load_report
from shardbot.review.verdict import decide, merge_parts
from shardbot.runner.cache import Cache
from shardbot_validator.report import Report, Run
from shardbot_validator.report.rules import Counterexample, Finding, OpResult
from shardbot_validator.results import CaseResult, Registry, Survey, Witness
from shardbot_validator.scope import Scope

OP = "aten.sum.default"
REGISTRY = Registry(
    torch="",
    gpu=None,
    overloads=[OP],
    decomposed=[],
    composite=[],
    views=[],
    definitions=[],
    rules={},
    core=[],
    modules=[],
)


def report(*ops, findings=(), command="diff"):
    return Report(verdict="undecided", run=Run(command=command), ops=list(ops), findings=list(findings))


def test_an_existing_fault_fails_validate_and_not_diff():
    findings = [Finding(id="a", op=OP, kind="incorrect", rule="S(0) -> R")]
    assert decide(report(findings=findings)).verdict == "pass"
    assert decide(report(findings=findings, command="validate")).verdict == "fail"


def test_a_required_op_must_be_checked_in_one_of_its_overloads_whichever_part_has_it():
    unchecked = OpResult(op="aten.sum.out", not_checked="timed out", required_by="sum")
    checked = OpResult(op=OP, required_by="sum")
    assert decide(report(unchecked)).undecided_because == "sum: timed out"
    assert decide(report(unchecked, checked)).verdict == "pass"
    assert merge_parts([decide(report(unchecked)), decide(report(checked))]).verdict == "pass"


def test_a_report_reads_back_whole_and_a_malformed_one_names_its_field():
    written = decide(report(OpResult(op=OP, correct=3)))
    assert load_report(dump_report(written)) == written
    with pytest.raises(UsageError, match="format"):
        load_report(json.dumps(json.loads(dump_report(written)) | {"format": 2}))


class ScriptedTree:
    """Answers for one case, as the simulation and as real ranks would."""

    ran_foreign_code = True

    def __init__(self, simulated, real, needs=None):
        self.simulated, self.real, self.needs = simulated, real, needs
        self.tree = self

    def key(self, *_):
        return "base"

    def survey(self, *_):
        result = CaseResult(
            id="1",
            status=self.simulated,
            inputs=["S(0)"],
            outputs="R",
            compared=self.simulated != "refuses",
            problem="",
            needs=self.needs,
            size=1,
            case={},
        )
        return Survey(results=[result])

    def write_up(self, cases, *_, **__):
        example = Counterexample(call="", mesh=[2], inputs=[], expected="", actual="", actual_pieces=[], size=1)
        return [[Witness(case={}, detail="", symptom="", needs=self.needs, example=example, repro="")] for _ in cases]

    def replay(self, cases, _):
        return [self.simulated == "incorrect" for _ in cases]

    def confirm(self, repros):
        return [self.real for _ in repros]


@pytest.mark.parametrize(
    ("base", "head", "finding"),
    [
        (("correct", "right"), ("incorrect", "mismatch"), ("incorrect", "new", True)),
        (("refuses", "raises"), ("incorrect", "mismatch"), ("incorrect", "new", True)),
        (("correct", "right"), ("incorrect", "right"), ("unconfirmed", "new", False)),
        (("correct", "right"), ("incorrect", "unknown"), ("unconfirmed", "new", False)),
        (("correct", "unknown"), ("incorrect", "mismatch"), ("unconfirmed", "new", False)),
        (("correct", "mismatch"), ("incorrect", "mismatch"), ("incorrect", "existing", False)),
        (("correct", "right"), ("incorrect", "mismatch", "ties"), ("incorrect", "new", False)),
        (("incorrect", "mismatch"), ("incorrect", "mismatch"), ("incorrect", "existing", False)),
        (("incorrect", "mismatch"), ("correct", "right"), ("incorrect", "fixed", False)),
        (("correct", "right"), ("refuses", "raises"), ("refuses", "new", False)),
    ],
)
def test_only_a_fault_confirmed_at_head_and_absent_at_base_blocks(tmp_path, base, head, finding):
    trees = {"base": ScriptedTree(*base), "head": ScriptedTree(*head)}
    comparer = Comparer(
        **trees, base_registry=REGISTRY, head_registry=REGISTRY, scope=Scope(), cache=Cache(tmp_path), fail_fast=False
    )
    compared = comparer.compare(OP, [])
    assert [(found.kind, found.change, found.blocking) for found in compared.findings] == [finding]
    assert compared.row.not_checked is None


def test_findings_of_one_cause_share_an_id():
    scans = [Subject(op, None, "scan_strategy") for op in ("aten.cumsum.default", "aten.cumprod.default")]
    assert len({subject.finding("missing", "P(sum) -> P(sum)", None).id for subject in scans}) == 1
