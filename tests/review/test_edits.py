"""Which statements a change edits, and how the budget is spent on them. No torch is imported."""

import pytest

from shardbot.review import aim
from shardbot.review.edits import Edits
from shardbot.review.index import Index
from shardbot.review.schedule import Target, within_budget
from shardbot.review.statements import read_source
from shardbot.review.subjects import Subject
from shardbot.trees.changes import DTENSOR, Change
from shardbot_validator.results import Registry
from shardbot_validator.subjects import OPERATIONS, Workload

PATH, OTHER = f"{DTENSOR}_api.py", f"{DTENSOR}_utils.py"
SOURCE = '''\
LIMIT = 3


def clip(x: int):
    """Within the limit."""
    if x > LIMIT:
        log(x)
        return LIMIT
    return x
'''


def edits(head, base=SOURCE, other=""):
    files = {
        PATH: head if isinstance(head, bytes) else head.encode(),
        **({OTHER: other.encode()} if other else {}),
    }
    return Edits(Change(base_commit="", head_commit="", base={PATH: base.encode()}, head=files, changed=tuple(files)))


@pytest.mark.parametrize(
    "head",
    [
        "# A remark.\n" + SOURCE.replace("Within", "Below"),
        SOURCE.replace("log(x)", "log(\n            x,\n        )"),
        b"\xef\xbb\xbf" + SOURCE.replace("\n", "\r\n").encode(),
        ("# coding: latin-1\n# \xe9\n" + SOURCE).encode("latin-1"),
    ],
)
def test_comments_layout_and_encoding_are_no_change(head):
    assert edits(head).only_comments
    assert edits(head).all == []


def test_an_annotation_a_rename_and_a_move_are_no_edit_though_the_tree_must_still_import():
    moved = edits("from ._utils import clip\nLIMIT = 3\n", other=SOURCE.partition("\n")[2])
    for change in (edits(SOURCE.replace("x: int", "x: float")), edits(SOURCE.replace("clip", "bound")), moved):
        assert (change.only_comments, change.all) == (False, [])


def test_an_edited_statement_must_run_at_head_and_a_deleted_one_at_base():
    [edited] = edits(SOURCE.replace("return LIMIT", "return 0")).all
    assert (edited.at.line, edited.runs_at_head, edited.runs_at_base) == (8, (f"{PATH}:8",), ())
    [deleted] = edits(SOURCE.replace("        log(x)\n", "")).all
    assert (deleted.at.line, deleted.runs_at_head, deleted.runs_at_base) == (7, (), (f"{PATH}:7",))


def test_a_statement_that_leaves_its_block_and_a_new_default_are_edits():
    assert edits(SOURCE.replace("        return LIMIT", "    return LIMIT")).all
    assert edits(SOURCE.replace("x: int", "x: int = 1")).all[0].runs_at_head == (f"{PATH}:6",)


def test_a_constant_is_edited_by_its_name():
    change = edits(SOURCE.replace("= 3", "= 4"))
    assert [edit.binds for edit in change.all] == [{"LIMIT"}]
    assert [statement.line for _, _, statement in change.mentions("LIMIT")] == [6, 8]


def aimed(head):
    """The index says that one subject takes the branch, one does not, and one never calls the function."""
    keys = [statement.key for statement in read_source(SOURCE.encode()).functions["clip"].statements]
    index = Index(keys, {"dtensor.gradients": ["9", "7"], "dtensor.layouts": ["9"], "dtensor.compile": ["0"]})
    subjects = {name: Subject(name, OPERATIONS[name]) for name in index.steps}
    fields = dict.fromkeys(Registry.__dataclass_fields__, ())
    change = edits(head)
    targets = aim.by_index(change.all, change, index, subjects, Registry(**fields), lambda: set(subjects))
    return {target.subject.name: (target.closeness == 1, target.order) for target in targets}


def test_only_the_steps_that_execute_an_edit_are_aimed_at():
    assert aimed(SOURCE.replace("return LIMIT", "return 0")) == {"dtensor.gradients": (True, [1])}


def test_new_code_is_approached_through_the_statement_before_it():
    assert aimed(SOURCE.replace("log(x)\n", "log(x)\n        x += 1\n")) == {"dtensor.gradients": (False, [1])}


def targets(count, **fields):
    return [Target(subject=Subject(f"aten.op{at}.default", Workload(cases=720)), **fields) for at in range(count)]


def cases_run(own, budget):
    for _ in within_budget(own, budget):
        pass
    return [target.steps_taken * 24 for target in own]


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
    hits, misses = own = [*targets(1, group=(1,)), *targets(1, group=(2,))]
    for _ in within_budget(own, 16):
        hits.observe([0], edited=1)
        misses.observe([], edited=1)
    assert hits.steps_taken > misses.steps_taken > 0
