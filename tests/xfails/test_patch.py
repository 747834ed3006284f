import itertools

import pytest

from shardbot.xfails.editing import editable_lists
from shardbot.xfails.gates import Gates
from shardbot.xfails.lists import MAIN_FILE, read_lists
from shardbot.xfails.patch import Wanted, smallest_edit

# Lists combined as PyTorch combines them: each family's lists, and the one subtracted from them.
FAMILIES = {
    "local": ({"fails", "no_strategy"}, None),
    "threaded": ({"fails", "no_strategy", "threaded"}, None),
    "compiled": ({"fails", "no_strategy", "threaded", "compiled"}, "numeric"),
    "unbacked": ({"no_strategy", "dde", "shared", "skips"}, None),
}


def edit(holding, failing, *, unsure=(), marked_elsewhere=()):
    def written(name):
        own = '    xfail("op"),\n' if name in holding.split() else ""
        return f'{name} = {{\n{own}    {"skip" if name == "skips" else "xfail"}("other"),\n}}\n'

    names = ["skips", "no_strategy", "fails", "threaded", "compiled", "numeric", "dde"]
    files = {
        MAIN_FILE: "from torch.lists import shared\n" + "".join(map(written, names)),
        "torch/lists.py": written("shared"),
    }
    file = read_lists(lambda path: files[path].encode(), MAIN_FILE)
    marked_by = {
        (family, frozenset(pair))
        for pair in itertools.combinations_with_replacement(file.lists, 2)
        for family, (added, subtracted) in FAMILIES.items()
        if {found.name for found in pair} & added and subtracted not in {found.name for found in pair}
    }
    wanted = {family: Wanted(family, family in failing.split(), required=family not in unsure) for family in FAMILIES}
    lists = smallest_edit("op", wanted, Gates(file.lists, marked_by, marked_elsewhere), editable_lists(file), MAIN_FILE)
    return lists and {("-" if found.xfails_of("op") else "+") + found.name for found in lists}


@pytest.mark.parametrize(
    ("holding", "failing", "expected"),
    [
        ("no_strategy", "", "-no_strategy"),
        ("no_strategy", "unbacked", "-no_strategy +dde"),
        ("no_strategy dde", "unbacked", "-no_strategy"),
        ("no_strategy", "compiled unbacked", "-no_strategy +compiled +dde"),
        ("no_strategy shared", "", "-no_strategy -shared"),
        ("", "unbacked", "+dde"),
        ("", "local threaded compiled unbacked", "+no_strategy"),
        ("dde", "local threaded compiled unbacked", "+fails"),
        ("", "local threaded", "+fails +numeric"),
        ("fails", "local threaded", "+numeric"),
        ("numeric", "compiled", "-numeric +compiled"),
    ],
)
def test_the_smallest_edit_marks_exactly_the_failing_tests(holding, failing, expected):
    assert edit(holding, failing) == set(expected.split())


def test_there_is_no_edit_where_no_list_gates_just_the_failing_tests():
    assert edit("", "local") is None


def test_an_unfinished_test_is_marked_only_if_it_must_be():
    assert edit("no_strategy dde", "compiled unbacked", unsure=["threaded"]) == {"-no_strategy", "+compiled"}
    assert edit("", "local compiled", unsure=["threaded"]) == {"+fails"}


def test_a_mark_from_an_opinfo_counts_but_cannot_be_removed():
    assert edit("no_strategy", "unbacked", marked_elsewhere=["unbacked"]) == {"-no_strategy"}
    assert edit("no_strategy", "", marked_elsewhere=["local"]) is None


def test_an_entry_leaves_a_list_under_an_if_but_never_joins_one():
    source = b'if old:\n    fails |= {\n        xfail("listed"),\n    }\n'
    lists = read_lists(lambda path: source, MAIN_FILE).lists
    gates = Gates(lists, {("local", frozenset(lists))})
    assert smallest_edit("listed", {"t": Wanted("local", xfail=False)}, gates, lists, MAIN_FILE) == set(lists)
    assert smallest_edit("other", {"t": Wanted("local", xfail=True)}, gates, lists, MAIN_FILE) is None
