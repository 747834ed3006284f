"""Which statements a change edits. No torch is imported."""

import pytest

from shardbot.review.change.edits import Edits
from shardbot.trees.changes import Change
from tests.review.sources import PATH, SOURCE, edits


def lines(places):
    return [place.line for place in places]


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
    assert (edited.at.line, lines(edited.at_head), edited.at_base) == (8, [f"{PATH}:8"], [])
    [deleted] = edits(SOURCE.replace("        log(x)\n", "")).all
    assert (deleted.at.line, deleted.at_head, lines(deleted.at_base)) == (7, [], [f"{PATH}:7"])


def test_a_statement_that_leaves_its_block_and_a_new_default_are_edits():
    assert edits(SOURCE.replace("        return LIMIT", "    return LIMIT")).all
    assert lines(edits(SOURCE.replace("x: int", "x: int = 1")).all[0].at_head) == [f"{PATH}:6"]


def test_a_constant_is_edited_by_its_name():
    change = edits(SOURCE.replace("= 3", "= 4"))
    assert [edit.outside.binds for edit in change.all] == [{"LIMIT"}]
    assert [place.statement.line for place in change.mentions("LIMIT")] == [6, 8]


HOOK = "class A:\n    def __hook__(self):\n        return 1\n"


def body(*statements):
    return "def f(x):\n" + "".join(f"    {line}\n" for line in (*statements, "return x"))


@pytest.mark.parametrize(
    ("base", "head"),
    [
        (body("if x: raise ValueError('no')"), body("if x: raise ValueError(f'not {x.shape}')")),
        (body("assert x, 'no'"), body("assert x, f'not {x}'")),
        (body("torch._check(x, lambda: 'no')"), body("torch._check(x, lambda: 'never')")),
        (body("why = 'no'", "if x: raise KeyError(why)"), body("why = f'{x}' + '!'", "if x: raise KeyError(why)")),
        (body(), body("logger.debug('%s', x.size())", "warnings.warn('old', stacklevel=2)")),
        (body(), body("if logger.isEnabledFor(10):", "    logger.info('here')")),
        (body("y = g(x)"), body("y: Tensor", "y: Tensor = cast(Tensor, g(x))")),
        (body(), "if TYPE_CHECKING:\n    T = int\n" + body()),
        (body() + "@torch.no_grad()\ndef unused():\n    return 1\n", body()),
        (body() + "def f(x): ...\n", body() + "def f(x, y): ...\n"),
        (body("_raise_with_print('no')"), body("_raise_with_print(f'not {x}')")),
    ],
)
def test_messages_log_lines_annotations_and_dead_code_need_no_case(base, head):
    assert edits(head, base).all == []


@pytest.mark.parametrize(
    ("base", "head"),
    [
        (body("if x: raise ValueError('no')"), body("if x: raise NotImplementedError('no')")),
        (body("assert x, 'no'"), body("assert not x, 'no'")),
        (HOOK, HOOK.replace("__hook__", "__renamed__")),
        (HOOK, HOOK + "    def wait(self):\n        pass\n"),
        (HOOK + "class B:\n    x = 1\n", "class A:\n    pass\n" + HOOK.replace("A", "B") + "    x = 1\n"),
        ("@dataclass\nclass A:\n    x: int\n    y: int\n", "@dataclass\nclass A:\n    y: int\n    x: int\n"),
        (body(), body("logger.debug('%s', x.pop())")),
        (body("op = 'sum'", "g(op)"), body("op = 'max'", "g(op)")),
        (body("g(x)") + "def g(x):\n    return 1\n", body("g(x)")),
        (body() + "class A:\n    def __eq__(self, other):\n        return 1\n", body() + "class A:\n    pass\n"),
        (body() + "@register(op)\ndef rule():\n    return 1\n", body()),
    ],
)
def test_what_only_looks_like_those_is_an_edit(base, head):
    assert edits(head, base).all


def test_a_method_under_a_module_level_condition_is_a_function():
    source = "if available():\n    class Mesh:\n        def size(self):\n            return 1\n"
    assert [edit.name for edit in edits(source.replace("1", "2"), source).all] == ["Mesh.size"]


def test_the_methods_of_a_deleted_class_that_nothing_names_need_no_case():
    assert [edit.name for edit in edits(body(), body() + HOOK).all if edit.function] == []


def test_a_deleted_function_that_only_fsdp_calls_is_not_dead():
    caller = {"torch/distributed/fsdp/_fully_shard/_fsdp_param.py": b"def g():\n    return f(1)\n"}
    change = Change(base_commit="", head_commit="", base={PATH: body().encode()} | caller, head=caller, changed=(PATH,))
    assert [edit.name for edit in Edits(change).all] == ["f"]


@pytest.mark.parametrize(
    ("added", "is_unused"),
    [
        ("def outer():\n    return inner()\n@wrapped\ndef inner():\n    return 1\n", True),
        ("@register(op)\ndef outer():\n    return inner()\ndef inner():\n    return 1\n", False),
        ("def inner():\n    return 1\nTABLE = [inner]\n", False),
    ],
)
def test_a_new_function_is_unused_unless_something_may_lead_to_it(added, is_unused):
    assert edits(SOURCE + added).is_unused("inner") == is_unused
