from dataclasses import fields, replace

import pytest

from shardbot.review.change.affected_ops import Affected
from shardbot.review.findings.causes import with_own_cause
from shardbot.review.findings.change_evidence import ChangeEvidence
from shardbot.review.findings.edited_rules import edited_rules
from shardbot.review.findings.faults import Said, gravest_form
from shardbot.review.findings.novelty import blocks, confirmation, is_the_bases_fault, only_exposes_a_stale_key
from shardbot.review.findings.rows import finding, without_the_wrong
from shardbot.review.findings.rule_changes import LOSSES, rule_changes
from shardbot.review.planning.subjects import Origin
from shardbot.review.running.real_ranks import Tried
from shardbot.review.running.results import OnOneTree, SubjectResults
from shardbot_validator.protocol.report.findings import Collective, Decision
from shardbot_validator.protocol.results import CaseResult, Cases, Symptom, Witness
from tests.render.reports import EXAMPLE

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
def test_rule_changes_and_which_of_them_real_ranks_and_a_setting_make_block(base, head, changes):
    found = list(rule_changes(OP, SubjectResults(base=OnOneTree({"1": base}), head=OnOneTree({"1": head}))))
    confirmed = ChangeEvidence({(OP, own.change): (own.rule, "script") for own in found if own.change in LOSSES})
    blocking = [confirmed.added_to(own, losses_block=True) for own in found]
    assert [(own.change, own.rule, own.blocking) for own in blocking] == changes
    assert all(own.repro == ("script" if own.blocking else None) for own in blocking)
    assert not any(confirmed.added_to(own, losses_block=False).blocking for own in found)
    assert not any(ChangeEvidence().added_to(own, losses_block=True).blocking for own in found)


def calls(*outcomes):
    """Each is a case's arguments, and its results at base and at head."""
    own = SubjectResults()
    for name, (given, base, head) in enumerate(outcomes):
        own.base.results[str(name)], own.head.results[str(name)] = (replace(r, id=str(name)) for r in (base, head))
        case = {"id": str(name), "program": str(name), "mesh": [[2], "whole"], "placements": ["S(0)"]}
        program = {"variant": {"call": {"given": {"self": {"shape": [4]}} | given}}}
        own.cases[str(name)] = Cases(subject=OP, cases=[case], programs={str(name): program})
    return own


KEEPS, GATHERS = result("correct", "S(0)"), result("communicates", collectives=GATHER)


@pytest.mark.parametrize(
    ("gaining", "others", "condition", "in_some_calls"),
    [
        ([{"p": 1.0}, {"p": 1, "eps": 0.5}], [{"p": 3.0}, {}], "p == 1", False),
        ([{}, {}], [{"reduction": 0}, {"reduction": 2}], "reduction at its default", False),
        ([{"p": 1.0}], [{"p": 3.0}, {}], "", True),
        ([{"p": 1.0}, {"p": 1.0}], [{"p": 1.0}, {"p": 1.0}, {"p": 3.0}, {}], "", True),
        ([{"dim": 1}, {"dim": 1}], [{"dim": 0}, {"dim": 0}], "", True),
        ([{}, {}], [{"self": {"shape": [1]}}], "", False),
    ],
)
def test_a_gained_rule_has_a_condition_only_where_the_calls_attest_it(gaining, others, condition, in_some_calls):
    own = calls(*((given, GATHERS, KEEPS) for given in gaining), *((given, GATHERS, GATHERS) for given in others))
    [gained] = rule_changes(OP, own)
    assert (gained.condition, gained.in_some_calls) == (condition, in_some_calls)


def test_a_rule_that_other_calls_keep_is_lost_only_in_some_calls():
    for other, in_some_calls in ((KEEPS, True), (GATHERS, False)):
        [lost] = rule_changes(OP, calls(({}, KEEPS, GATHERS), ({}, KEEPS, other)))
        assert lost.in_some_calls == in_some_calls


def test_a_lost_rule_is_not_also_a_change_of_communication_and_empty_collectives_are_none():
    reducing, scattering = (result("communicates", "S(0)", collectives=own) for own in (REDUCE, GATHER))
    assert [own.change for own in rule_changes(OP, calls(({}, KEEPS, GATHERS), ({}, reducing, scattering)))] == ["lost"]
    nothing = [Collective(kind="all-gather", elements=0)]
    empty, padded = (result("communicates", collectives=own) for own in (nothing, GATHER + nothing))
    assert not list(rule_changes(OP, calls(({}, KEEPS, empty), ({}, GATHERS, padded))))


@pytest.mark.parametrize(
    ("smallest", "itself", "found"),
    [
        ("mismatch", "raises", ("smallest", "existing")),
        ("mismatch", "mismatch", ("smallest", "existing")),
        ("mismatch", "right", ("itself", "new")),
        ("none", "raises", ("itself", "new")),
    ],
)
def test_a_fault_whose_smallest_form_the_base_has_is_new_only_if_the_base_gets_it_right(smallest, itself, found):
    forms = {"smallest": smallest, "itself": itself}
    tried = Tried([(form, Said(confirmation("mismatch", at_base), at_base)) for form, at_base in forms.items()])
    assert gravest_form(tried) == found


def test_two_kinds_of_wrong_rule_in_one_function_are_two_causes_and_their_consequences_none():
    def wrong(rule, ran=None):
        made = finding(OP, Origin("function"), "incorrect", rule, "new")
        return replace(made, example=ran and replace(EXAMPLE, decision=Decision(moves=[], ran=ran)))

    shard, partial = wrong("S(0) -> S(0)"), wrong("P(sum) -> P(sum)")
    moved, on_two_dims = wrong("P(max) -> S(0)", "S(0) -> S(0)"), wrong("[P(avg), S(0)] -> [P(avg), S(0)]")
    ids = [with_own_cause(own, [shard, partial]).id for own in (shard, moved, on_two_dims, partial)]
    assert ids[0] == ids[1] == ids[2] != ids[3]


def test_a_wrong_rule_is_not_also_missing():
    own = SubjectResults(head=OnOneTree(missing={"S(0) -> S(0)": "when dim > 0", "P(sum) -> P(sum)": ""}))
    wrong = finding(OP, Origin("function"), "incorrect", "S(0) -> S(0)", "new")
    assert without_the_wrong(own, [wrong]).head.missing == {"P(sum) -> P(sum)": ""}


def test_a_helper_that_many_ops_share_is_an_edit_to_the_rule_of_none():
    few, many = ({f"aten.op{at}.default": ["helper"] for at in range(count)} for count in (2, 9))
    assert edited_rules(Affected(changed=few)) == few.keys()
    assert edited_rules(Affected(changed=many, own={OP})) == {OP}


def test_findings_of_one_cause_share_an_id():
    ids = [finding(op, Origin(cause, None), "missing", "R -> R", None).id for op, cause in ("ax", "bx", "ay")]
    assert ids[0] == ids[1] != ids[2]
