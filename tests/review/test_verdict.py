import json
from dataclasses import fields, replace

import pytest

from shardbot.errors import UsageError
from shardbot.review.checking import OnOneTree, Shown
from shardbot.review.comparison import blocks, is_the_bases_fault, only_exposes_a_stale_key, standing
from shardbot.review.faults import is_implied
from shardbot.review.findings import Cause, finding
from shardbot.review.reports import dump_report, load_report
from shardbot.review.rule_changes import rule_changes
from shardbot.review.verdict import ALWAYS_RAISES, decide, merge_parts
from shardbot_validator.report import Effort, Report, Run
from shardbot_validator.report.rules import Collective, Finding, OpResult, SourceLine
from shardbot_validator.results import CaseResult, Witness

OP = "aten.sum.default"
NO_WITNESS = Witness(**dict.fromkeys(field.name for field in fields(Witness)))


def report(*ops, findings=(), command="diff", **more):
    return Report(verdict="undecided", run=Run(command=command), ops=list(ops), findings=list(findings), **more)


def result(status, outputs="R", **more):
    return CaseResult(id="1", status=status, inputs=["S(0)"], outputs=outputs, **more)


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
    raising = Finding(id="a", op=OP, kind="refuses", rule="R -> ?", detail=f"{ALWAYS_RAISES}: KeyError")
    decided = decide(report(OpResult(op=OP, required_by="sum"), findings=[raising], command="validate"))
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


def test_a_change_of_which_no_case_executed_any_is_no_pass_unless_another_part_did():
    first, second = SourceLine("a.py", 1), SourceLine("a.py", 2)
    none, some = (
        decide(report(effort=Effort(changed_lines=2), unreached_lines=own)) for own in ([first, second], [first])
    )
    assert (none.verdict, some.verdict, merge_parts([none, some]).verdict) == ("undecided", "pass", "pass")


def test_a_report_reads_back_whole_and_a_malformed_one_names_its_field():
    written = decide(report(OpResult(op=OP, correct=3)))
    assert load_report(dump_report(written)) == written
    with pytest.raises(UsageError, match="format"):
        load_report(json.dumps(json.loads(dump_report(written)) | {"format": 2}))


@pytest.mark.parametrize(
    ("at_head", "at_base", "found"),
    [
        ("mismatch", "right", "new"),
        ("mismatch", "raises", "new"),
        ("mismatch", "mismatch", "existing"),
        ("mismatch", "none", "unanswered"),
        ("right", None, "unconfirmed"),
        ("raises", None, "unanswered"),
        ("none", None, "unanswered"),
    ],
)
def test_real_ranks_decide_what_a_fault_is_and_their_silence_decides_nothing(at_head, at_base, found):
    assert standing(at_head, at_base) == found


def test_only_a_new_fault_that_needs_no_edge_values_and_has_no_excuse_blocks():
    plain = NO_WITNESS
    assert [blocks(plain, found) for found in ("new", "existing", "unconfirmed", "unanswered")] == [
        True,
        False,
        False,
        False,
    ]
    assert not blocks(replace(plain, needs="ties"), "new")
    assert not blocks(replace(plain, excuse="the plain kernel disagrees with itself"), "new")


def test_a_case_that_is_wrong_at_base_in_another_way_hides_no_new_fault():
    wrong = result("incorrect", "P(min)", fingerprint="a")
    assert is_the_bases_fault(wrong, wrong)
    assert not is_the_bases_fault(replace(wrong, outputs="P(max)"), wrong)
    assert not is_the_bases_fault(replace(wrong, fingerprint="b"), wrong)


@pytest.mark.parametrize(
    ("this_case", "another_case", "is_excused"),
    [
        (result("refuses"), result("incorrect", problem="wrong shape", shows_a_rule=False), True),
        (result("correct"), result("incorrect", problem="wrong shape", shows_a_rule=False), False),
        (result("refuses"), result("incorrect", problem="wrong dtype", shows_a_rule=False), False),
        (result("refuses"), result("incorrect", problem="wrong shape"), False),
        (result("refuses"), result("refuses"), False),
    ],
)
def test_a_stale_cache_entry_is_excused_only_if_the_base_has_it_for_other_placements(
    this_case, another_case, is_excused
):
    witness = replace(NO_WITNESS, cause="wrong shape on a warm sharding cache")
    assert only_exposes_a_stale_key(witness, "1", {"1": this_case, "2": another_case}) == is_excused


def test_a_rule_on_two_mesh_dims_is_implied_by_that_of_one():
    assert is_implied("[R, S(0)], [S(1), R] -> [S(1), P(max)]", {"S(0), R -> P(max)"})
    assert not is_implied("[S(0), S(0)] -> [R, R]", {"S(0) -> P(max)"})


GATHER, REDUCE = [Collective(kind="all-gather", elements=4)], [Collective(kind="all-reduce", elements=1)]


@pytest.mark.parametrize(
    ("base", "head", "changes"),
    [
        (result("communicates"), result("correct", "S(0)"), [("gained", "S(0) -> S(0)", False)]),
        (result("refuses", "?"), result("correct", "S(0)"), [("gained", "S(0) -> S(0)", False)]),
        (result("correct", "S(0)"), result("communicates"), [("lost", "S(0) -> S(0)", True)]),
        (result("communicates"), result("refuses", "?"), [("raises", "S(0) -> R", True)]),
        (
            result("communicates", collectives=GATHER),
            result("communicates", collectives=REDUCE),
            [("communication", "S(0) -> R", False)],
        ),
        (result("communicates", collectives=GATHER), result("communicates", collectives=GATHER), []),
        (result("incorrect", "S(0)"), result("communicates"), []),
        (result("correct"), result("lost"), []),
        (
            replace(result("communicates", collectives=GATHER), inputs=["R"]),
            replace(result("communicates", collectives=REDUCE), inputs=["R"]),
            [],
        ),
    ],
)
def test_rule_changes_and_which_of_them_a_setting_makes_block(base, head, changes):
    shown = Shown(base=OnOneTree({"1": base}), head=OnOneTree({"1": head}))
    assert [(own.change, own.rule, own.blocking) for own in rule_changes(OP, shown, losses_block=True)] == changes
    assert not any(own.blocking for own in rule_changes(OP, shown, losses_block=False))


def test_a_rule_that_other_calls_keep_is_lost_only_in_some_calls():
    base = OnOneTree({name: replace(result("correct", "S(0)"), id=name) for name in "12"})
    for other, in_some_calls in ((result("correct", "S(0)"), True), (result("communicates"), False)):
        head = OnOneTree({"1": result("communicates"), "2": replace(other, id="2")})
        [lost] = rule_changes(OP, Shown(base=base, head=head), losses_block=False)
        assert lost.in_some_calls == in_some_calls


def test_findings_of_one_cause_share_an_id():
    ids = [finding(op, Cause(cause, None), "missing", "R -> R", None).id for op, cause in ("ax", "bx", "ay")]
    assert ids[0] == ids[1] != ids[2]
