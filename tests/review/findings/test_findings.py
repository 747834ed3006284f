from dataclasses import fields, replace

import pytest

from shardbot.review.findings.novelty import blocks, confirmation, is_the_bases_fault, only_exposes_a_stale_key
from shardbot.review.findings.rows import finding
from shardbot.review.findings.rule_changes import rule_changes
from shardbot.review.planning.subjects import Origin
from shardbot.review.running.results import OnOneTree, SubjectResults
from shardbot_validator.protocol.report.findings import Collective
from shardbot_validator.protocol.results import CaseResult, Symptom, Witness

OP = "aten.sum.default"
NO_WITNESS = Witness(**dict.fromkeys(field.name for field in fields(Witness)))


def result(status, outputs="R", **more):
    return CaseResult(id="1", status=status, inputs=["S(0)"], outputs=outputs, **more)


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
    assert confirmation(at_head, at_base) == found


def test_a_base_on_which_the_harness_fails_makes_a_fault_new_only_by_being_right():
    answers = [confirmation("mismatch", at_base, base_ran_the_case=False) for at_base in ("raises", "right")]
    assert answers == ["unanswered", "new"]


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
    witness = replace(NO_WITNESS, is_on_a_warm_cache=True, symptom=Symptom(problem="wrong shape"))
    assert only_exposes_a_stale_key(witness, "1", {"1": this_case, "2": another_case}) == is_excused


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
        (result("correct"), result("no result"), []),
        (
            replace(result("communicates", collectives=GATHER), inputs=["R"]),
            replace(result("communicates", collectives=REDUCE), inputs=["R"]),
            [],
        ),
    ],
)
def test_rule_changes_and_which_of_them_a_setting_makes_block(base, head, changes):
    shown = SubjectResults(base=OnOneTree({"1": base}), head=OnOneTree({"1": head}))
    assert [(own.change, own.rule, own.blocking) for own in rule_changes(OP, shown, losses_block=True)] == changes
    assert not any(own.blocking for own in rule_changes(OP, shown, losses_block=False))


def test_a_rule_that_other_calls_keep_is_lost_only_in_some_calls():
    base = OnOneTree({name: replace(result("correct", "S(0)"), id=name) for name in "12"})
    for other, in_some_calls in ((result("correct", "S(0)"), True), (result("communicates"), False)):
        head = OnOneTree({"1": result("communicates"), "2": replace(other, id="2")})
        [lost] = rule_changes(OP, SubjectResults(base=base, head=head), losses_block=False)
        assert lost.in_some_calls == in_some_calls


def test_findings_of_one_cause_share_an_id():
    ids = [finding(op, Origin(cause, None), "missing", "R -> R", None).id for op, cause in ("ax", "bx", "ay")]
    assert ids[0] == ids[1] != ids[2]
