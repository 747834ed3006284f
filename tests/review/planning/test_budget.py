from collections import Counter
from dataclasses import dataclass

from shardbot.review.planning.budget import in_part, whole_in_two, within_budget
from shardbot.review.planning.subjects import Origin, Subject
from shardbot.review.planning.target import Seen, Target
from shardbot_validator.protocol.subjects import Workload

HITS = Seen(plan_length=2400, path=frozenset([0]), executed_an_edit=True)
MISSES = Seen(plan_length=2400)


@dataclass
class Progress:
    by_subject: dict
    covers_the_change: bool = True

    def seen(self, subject):
        return self.by_subject.get(subject)


def targets(count, name="aten.op{}.default", **fields):
    workload = Workload(cases=2400, step=12)
    return [Target(subject=Subject(name.format(at), workload, Origin("")), **fields) for at in range(count)]


def cases_run(own, budget, seen=None, **progress):
    known = seen and Progress({target.subject.name: it for target, it in zip(own, seen, strict=True)}, **progress)
    cases = Counter()
    for chosen in within_budget(own, budget, known):
        assert all(span.start == cases[target] for target, span in chosen.items())
        cases.update({target: len(span) for target, span in chosen.items()})
    return [cases[target] for target in own]


def test_a_narrow_change_gets_its_whole_plan():
    assert cases_run(targets(1), 60) == [2400]


def test_twice_the_budget_runs_about_twice_the_cases():
    def total(budget):
        return sum(cases_run([t for path in range(40) for t in targets(3, group=(path,))], budget))

    assert 1.9 * total(120) < total(240) < 2.3 * total(120)


def test_every_path_runs_before_the_hundredth_op_of_one():
    own = [*targets(200, group=("common",)), *targets(1, group=("rare",))]
    first_round = next(within_budget(own, 60))
    assert own[-1] in first_round
    assert own[100] not in first_round


def test_every_owed_step_runs_whatever_the_budget_and_the_weightiest_in_a_short_first_round():
    own = [*targets(1300, at_least_one_step=True), *targets(1, weight=4, at_least_one_step=True)]
    assert min(cases_run(own, 1)) == 12
    first_round = next(within_budget(own, 60))
    assert own[-1] in first_round
    assert len(first_round) < 200


def test_a_subject_gets_more_the_nearer_it_comes_and_most_where_the_trees_decide_differently():
    own = targets(4, at_least_one_step=True)
    enters, differs = Seen(plan_length=2400, path=frozenset([1])), Seen(plan_length=2400, decides_differently=True)
    counts = cases_run(own, 16, [differs, HITS, enters, MISSES])
    assert counts == sorted(set(counts), reverse=True)


def test_a_scout_follows_the_op_that_stands_for_it():
    leaders = targets(2, at_least_one_step=True, is_a_scout=True)
    members = [
        targets(1, f"aten.like{at}.out", is_a_scout=True, like=f"aten.op{at}.default", weight=0.5)[0] for at in (0, 1)
    ]
    *_, of_a_hit, of_a_miss = cases_run([*leaders, *members], 20, [HITS, MISSES, None, None])
    assert of_a_hit > 12 >= of_a_miss


def test_scouts_search_on_while_the_change_is_not_covered():
    own = targets(4, "dtensor.operation{}", at_least_one_step=True, is_a_scout=True)
    searching = cases_run(own, 60, [MISSES] * 4, covers_the_change=False)
    assert searching[0] > 10 * cases_run(own, 60, [MISSES] * 4)[0]


def test_a_named_op_runs_its_whole_plan_unless_its_start_has_settled_it():
    own = targets(2)
    progress = Progress({"aten.op0.default": HITS, "aten.op1.default": Seen(plan_length=192)})
    assert list(whole_in_two(own, progress)) == [dict.fromkeys(own, range(192)), {own[0]: range(192, 2400)}]


def test_the_parts_of_a_review_hold_each_target_once_and_a_scout_with_its_leader():
    own = [*targets(3, is_a_scout=True), *targets(2, "aten.like{}.out", is_a_scout=True, like="aten.op1.default")]
    assert [in_part(own, (at, 2)) for at in range(2)] == [[own[0], own[2]], [own[1], *own[3:]]]


def test_a_subject_that_comes_near_only_in_the_last_round_gets_what_is_left():
    [late], early = targets(1, "aten.late{}.default", group=("late",)), targets(3, weight=16)
    progress, cases = Progress({late.subject.name: MISSES} | {own.subject.name: HITS for own in early}), Counter()
    for chosen in within_budget([late, *early], 60, progress):
        cases.update({target: len(span) for target, span in chosen.items()})
        if cases[late] > 12:
            progress.by_subject[late.subject.name] = HITS
    assert cases[late] > 1000


def test_only_the_subject_written_for_an_uncovered_edit_goes_beyond_the_budget():
    own = [*targets(1, "aten.written{}.default", is_written_for_the_edit=True), *targets(1)]
    enters = Seen(plan_length=2400, path=frozenset([1]))
    written, other = cases_run(own, 4, [enters] * 2, covers_the_change=False)
    assert written > 2 * other
    assert len(set(cases_run([own[0], *targets(1, group=("other",))], 4, [enters] * 2))) == 1
