import pytest

from shardbot.review.planning.subjects import Origin, Subject
from shardbot.review.planning.target import Target
from shardbot.review.running.results import SubjectResults
from shardbot.review.running.sieve import Picked, Sieve
from shardbot_validator.protocol.results import CaseResult, Decided, Decision
from shardbot_validator.protocol.subjects import Workload


def decision(kernels, move="", **more):
    return Decision(digest=f"{kernels} {move}", kernels=kernels, move=move, **more)


def pick(at_head, at_base=None, own=None, **fields):
    target = Target(subject=Subject("aten.op.default", Workload(cases=9), Origin("")), **fields)
    return Sieve().pick(target, Decided(at_head), Decided(at_base or at_head), own or SubjectResults())


def test_nothing_runs_where_the_trees_decide_alike():
    assert pick({"a": decision("rows")}, own=(own := SubjectResults()), runs_values=False) == Picked()
    assert (own.settled, own.decided_alike, own.decides_differently) == (1, True, False)


def test_the_base_runs_only_what_it_decides_differently():
    own, at_base = SubjectResults(), {"a": decision("rows"), "b": decision("columns")}
    assert pick(at_base | {"b": decision("replicas")}, at_base, own, runs_values=False) == Picked({"b"}, {"a"})
    assert own.decides_differently


@pytest.mark.parametrize("known", ["head", "base", "neither"])
def test_a_case_that_some_tree_cannot_decide_is_run(known):
    at_head, at_base = ({"a": decision("rows") if known == side else Decision()} for side in ("head", "base"))
    assert pick(at_head, at_base, runs_values=False) == Picked(on_both={"a"})


def test_refusing_alike_is_no_check():
    pick({"a": decision("", "raises")}, own=(own := SubjectResults()), runs_values=False)
    assert not own.decided_alike


def test_values_run_once_for_each_kernel_and_each_way_to_move_the_inputs():
    own = SubjectResults()
    decisions = {
        "a, moved": decision("first call on rows", "columns to rows"),
        "b, as given": decision("second call on rows"),
        "b, moved alike": decision("second call on rows", "columns to rows"),
        "b, moved otherwise": decision("second call on rows", "a sum to rows"),
        "c, moved alike": decision("third call on rows", "columns to rows"),
    }
    assert pick(decisions, own=own) == Picked(at_head=decisions.keys() - {"b, moved alike"})
    own.head.results["a, moved"] = CaseResult(id="a, moved", status="communicates")
    assert own.lacking_a_rule(own.head) == ["a, moved", "b, moved alike"]


def test_each_path_through_the_edit_is_run_though_the_trees_decide_alike():
    decisions = {f"{at:02}": decision(f"call {at}", watched=[0]) for at in range(20)}
    picked = pick(decisions | {"rare": decision("call", watched=[0, 1])}, runs_values=False)
    assert picked == Picked(on_both={"00", "01", "03", "07", "15", "rare"})


def test_a_plan_runs_every_difference_but_only_its_first_cases_that_are_alike():
    at_base = {f"{at:03}": decision(f"call {at}") for at in range(400)}
    picked = pick(at_base | {"399": decision("another")}, at_base, trusts_decisions=True)
    assert picked == Picked(on_both={"399"}, at_head=set(list(at_base)[:192]))
    assert len(pick(at_base).at_head) == 400


def test_many_ops_share_the_cases_that_are_alike_and_each_gets_some():
    sieve, decided = Sieve(), Decided({f"{at:03}": decision(f"call {at}") for at in range(400)})
    targets = [
        Target(subject=Subject(f"aten.op{at}.default", Workload(cases=9), Origin("")), trusts_decisions=True)
        for at in range(6)
    ]
    run = [len(sieve.pick(target, decided, decided, SubjectResults()).at_head) for target in targets * 2]
    assert run == [192] * 4 + [24] * 2 + [0] * 6
