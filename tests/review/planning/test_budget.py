from collections import Counter

from shardbot.review.planning.budget import Seen, Target, within_budget
from shardbot.review.planning.subjects import Origin, Subject
from shardbot_validator.protocol.subjects import Workload


def targets(count, **fields):
    return [
        Target(subject=Subject(f"aten.op{at}.default", Workload(cases=720), Origin("")), **fields)
        for at in range(count)
    ]


def cases_run(own, budget, seen=None):
    steps = Counter(target for chosen in within_budget(own, budget, seen) for target in chosen for _ in chosen[target])
    return [steps[target] * 24 for target in own]


def test_a_narrow_change_gets_its_whole_plan_and_leaves_the_budget_unspent():
    assert cases_run(targets(1, weight=2), 60) == [720]


def test_a_wide_change_stays_within_the_budget_and_twice_the_budget_runs_at_most_twice_the_cases():
    def total(budget):
        return sum(cases_run([t for path in range(40) for t in targets(30, group=(path,))], budget))

    assert 0.9 * 60_000 <= total(60) * Workload(cases=1).milliseconds <= 61_000
    assert total(120) <= 2.02 * total(60)


def test_every_path_runs_before_the_hundredth_op_of_one():
    own = [*targets(200, group=("common",)), *targets(1, group=("rare",))]
    first_round = next(within_budget(own, 60))
    assert own[-1] in first_round
    assert own[100] not in first_round


def test_an_op_whose_own_rule_changed_runs_whatever_the_budget():
    assert min(cases_run(targets(50, at_least_one_step=True), 1)) == 24


def test_a_subject_that_turns_out_to_miss_the_change_gets_less():
    own = [*targets(1, group=(1,)), *targets(1, group=(2,))]
    seen = [Seen(plan_length=720, path=frozenset([0])), Seen(plan_length=720, missed_every_edit=True)]
    hits, misses = cases_run(own, 16, dict(zip(own, seen, strict=True)).get)
    assert hits > misses > 0
