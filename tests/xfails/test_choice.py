from dataclasses import replace

import pytest

from shardbot.xfails.choice import Reach, choose
from shardbot.xfails.controls import Control, control_candidates
from shardbot_validator.protocol.xfails import GeneratedTest, Index, Listing, OpInfoCalls, Result

INDEX = Index(
    opinfos={
        "abs": OpInfoCalls(calls={"eager": ["abs"], "backward": ["sgn"]}),
        "norm": OpInfoCalls(calls={"eager": ["norm"], "compiled": ["norm_legit"]}),
        "renorm": OpInfoCalls(calls={"eager": ["renorm"], "backward": ["div"]}),
        "where": OpInfoCalls(calls={"eager": ["where"]}),
    },
    decompositions={"renorm": ["where.scalar"], "where.scalar": ["where"], "abs": ["where"], "where": ["where"]},
)


def control(status="passed", **reached):
    return Control("test_abs", "abs", Result(status=status, reached=reached))


CONTROLS = {
    "eager": control(eager=["abs"]),
    "compiled": control(compiled=["abs"]),
    "grad": control(eager=["abs", "sum"], backward=["sgn"]),
}


def listing(ops=tuple(INDEX.opinfos), **marks):
    tests = {
        f"{family}_{op}": GeneratedTest(family=family, name=op, mark=marks.get(f"{family}_{op}"))
        for family in CONTROLS
        for op in ops
    }
    return Listing(
        tests=tests | {"plain": GeneratedTest(family="plain", mark=marks.get("plain"))}, ops_with_strategy=["abs"]
    )


def chosen(*affected, head=None, base=None, controls=CONTROLS, **more):
    head = head or listing()
    reach = Reach(INDEX, head.ops_with_strategy, controls)
    return {c.test: c for c in choose(head, base or head, reach, dict.fromkeys(affected, "edited"), **more)}


def test_a_decomposition_is_followed_only_for_an_op_without_a_strategy():
    choices = chosen("where")
    assert {name.split("_")[1] for name in choices} == {"where", "renorm"}
    assert choices["eager_where"].why == "calls where (edited)"
    assert choices["eager_renorm"].why == "reaches where through the decomposition of renorm (edited)"


def test_an_op_reached_only_in_one_mode_chooses_only_the_classes_that_use_it():
    assert [c.why for c in chosen("norm_legit").values()] == ["calls norm_legit under compile (edited)"]
    assert list(chosen("norm_legit")) == ["compiled_norm"]
    assert list(chosen("div")) == ["grad_renorm"]


@pytest.mark.parametrize("unknown", [control("failed", eager=["abs"]), control()], ids=["failed", "untraced"])
def test_a_class_that_was_not_seen_at_work_is_taken_to_use_every_mode_and_is_sampled(unknown):
    choices = chosen("div", controls=CONTROLS | {"eager": unknown})
    assert {name for name, choice in choices.items() if choice.targeted} == {"grad_renorm", "eager_renorm"}
    assert {name for name, choice in choices.items() if not choice.targeted} == {
        "eager_abs",
        "eager_norm",
        "eager_where",
    }


def test_an_op_that_a_class_runs_around_every_op_samples_that_class():
    assert {(name.split("_")[0], c.targeted) for name, c in chosen("sum").items()} == {("grad", False)}


def test_changed_marks_are_chosen_with_no_affected_op_and_skips_never():
    base = listing(eager_abs="xfail", eager_norm="skip", grad_abs="xfail")
    head = listing(eager_where="xfail", eager_renorm="skip", grad_abs="xfail", plain="xfail")
    assert {name: c.why for name, c in chosen(head=head, base=base).items()} == {
        "eager_abs": "its xfail mark was removed",
        "eager_norm": "its skip mark was removed",
        "eager_where": "it is newly marked xfail",
        "plain": "it is newly marked xfail",
    }


def test_new_tests_and_changed_opinfos_are_chosen():
    choices = chosen(base=listing(["abs", "norm", "renorm"]), changed_opinfos={"abs"})
    assert {(name.split("_")[1], c.why) for name, c in choices.items()} == {
        ("where", "it is a new test"),
        ("abs", "its OpInfo changed"),
    }


def test_an_opinfo_that_could_not_be_recorded_is_not_assumed_safe():
    assert set(chosen("other", head=listing(["abs", "crash"]))) == {f"{family}_crash" for family in CONTROLS}


def test_a_change_to_the_core_takes_the_likeliest_tests_first_and_then_each_class_in_turn():
    head, base = listing(grad_where="xfail", eager_abs="xfail"), listing(grad_where="xfail")
    order = list(chosen("where", any_op="the core changed", head=head, base=base))
    assert order[:2] == ["eager_abs", "grad_where"]
    assert {name.split("_")[1] for name in order[2:7]} == {"where", "renorm"}
    assert {name.split("_")[0] for name in order[7:10]} == set(CONTROLS)
    assert len(order) == 12


def test_a_control_is_an_unmarked_test_of_a_simple_op_with_a_strategy():
    simple = {op: GeneratedTest(family="f", name=op, simple=True) for op in ("abs", "cos", "sin", "floor", "i0")}
    tests = simple | {"abs": replace(simple["abs"], mark="xfail"), "mm": GeneratedTest(family="f", name="mm")}
    with_strategy = [f"aten.{op}.default" for op in tests if op != "i0"]
    assert control_candidates(Listing(tests=tests, ops_with_strategy=with_strategy), "f") == ["cos", "floor", "sin"]
