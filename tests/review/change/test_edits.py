"""Which statements a change edits. No torch is imported."""

import pytest

from tests.review.sources import PATH, SOURCE, edits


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
