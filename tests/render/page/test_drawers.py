from dataclasses import replace

import pytest

from shardbot.render.page.grid import Linked, drawer
from shardbot.render.page.values import result_pieces
from shardbot.render.wording.example import picture_of
from shardbot_validator.protocol.report.grid import Cell
from tests.render.reports import EXAMPLE, finding, op

GREEN = Cell(inputs=["S(0)"], outputs="R", status="correct", base_status="incorrect")


@pytest.mark.parametrize(
    ("grid", "found", "status"),
    [
        ([GREEN], finding(kind="unconfirmed"), "unconfirmed"),
        ([], finding(kind="unconfirmed"), "unconfirmed"),
        ([replace(GREEN, cases={"unconfirmed": 1, "correct": 2})], finding(kind="missing"), "unconfirmed"),
        ([GREEN], finding(change="existing"), "incorrect"),
        ([], finding(), "incorrect"),
        ([GREEN], finding(change="fixed"), "correct"),
    ],
)
def test_a_cell_is_green_only_if_nothing_is_known_against_it(grid, found, status):
    [(_key, _title, _inputs, _outputs, drawn, *_)] = drawer(op(grid=grid), [Linked(found, "finding=1")], [])["cells"]
    assert drawn == status


def test_the_tensors_of_a_list_are_told_apart():
    assert drawer(op(input_names=["tensors", "tensors", "out"]), [], [])["names"] == ["tensors[0]", "tensors[1]", "out"]


@pytest.mark.parametrize(
    ("placement", "mesh", "pieces", "actual", "expected", "marked"),
    [
        ("S(0)", [3], ["[5, 5]", "[5]", "[]"], "[5, 5, 5]", "[5, 5, 6]", [[], ["5"], []]),
        ("S(1)", [2], ["[[1], [2]]", "[[2], [4]]"], "2 at [0, 1] and 3 more", "3 at [0, 1] and 3 more", [[], ["2"]]),
        ("[R, S(0)]", [2, 2], ["[1]", "[2]", "[1]", "[3]"], "[1, 3]", "[1, 2]", [[], [], [], ["3"]]),
        ("[S(0), S(0)]", [2, 2], ["[0]"] * 4, "[0, 0, 0, 0]", "[0, 0, 1, 0]", [[], [], ["0"], []]),
        ("R", [2], ["1.0", "nan"], "nan", "1.0", [[], ["nan"]]),
        ("P(sum)", [2], ["[2]", "[0]"], "[2]", "[1]", [[], []]),
        ("S(0)", [2], ["[1]", "[2]"], "int64[2] [1, 2]", "int64[1] [3]", [[], []]),
        ("S(0)", [2], ["int64[70], starting [1]", "[1]"], "1 at [0]", "2 at [0]", [[], []]),
        ("S(0)", [2], ["[1]", "]]2"], "[1, 2]", "[2, 2]", [[], []]),
        ("S(0)", [3], ["[1]", "[2]"], "[1, 2]", "[2, 2]", [[], []]),
    ],
)
def test_a_rank_is_marked_only_where_it_holds_a_wrong_value_of_the_whole(
    placement, mesh, pieces, actual, expected, marked
):
    example = replace(EXAMPLE, mesh=mesh, actual=actual, expected=expected, actual_pieces=pieces)
    shown = result_pieces(picture_of(finding(rule=f"{placement} -> {placement}", example=example)))
    assert [[part for part, is_wrong in piece if is_wrong] for piece in shown] == marked
    assert ["".join(part for part, _ in piece).replace("\n", "") for piece in shown] == pieces
