import re

import pytest
from playwright.sync_api import expect

from shardbot_validator.protocol.report.grid import Cell
from tests.render.page.looking import DESKTOP, PHONE, fits, is_in_sight, resize, sent
from tests.render.page.samples import large_grid
from tests.render.reports import finding, op, report

SELECTED = '.cell[aria-expanded="true"]'
LABELS_IN_SIGHT = """
(cell) => {
  const { left, right, top, bottom } = cell.getBoundingClientRect();
  const above = document.elementFromPoint((left + right) / 2, 12).closest("th");
  const beside = document.elementFromPoint(cell.closest("tr").getBoundingClientRect().left + 8, (top + bottom) / 2);
  return `${beside.textContent}, ${above.textContent}`;
}
"""


def table(page):
    rows = page.locator(".grid tr").all()
    return [[" ".join(own.split()) for own in row.locator("th, td").all_inner_texts()] for row in rows]


def test_a_grid_names_its_inputs_and_tells_status_change_error_and_collectives_without_colour(show):
    error = "RuntimeError: the shards are uneven"
    grid = [
        Cell(inputs=["R", "S(0)"], outputs="S(0)", status="correct", cases={"correct": 3, "refuses": 1}, error=error),
        Cell(inputs=["S(0)", "R"], outputs="R", status="incorrect", base_status="communicates"),
        Cell(inputs=["S(0)", "S(0)"], outputs="?", status="refuses", error=error),
        Cell(inputs=["S(1)", "S(0)"], outputs="R", status="communicates", collectives=["all-gather"] * 2),
    ]
    page = show(report(ops=[op(grid=grid, input_names=["self", "other", "out"])]))
    assert table(page) == [
        ["other → self ↓", "R", "S(0)"],
        ["R", "", "✓ correct S(0)"],
        ["S(0)", "✗ incorrect R base: communicates", "⊘ refuses RuntimeError"],
        ["S(1)", "", "⇄ communicates 2 all-gathers"],
    ]
    for key, said in {
        "S(0), S(0)": f"self: S(0), other: S(0) refuses .*{error}",
        "S(1), S(0)": "self: S(1), other: S(0) → R communicates .*2 all-gathers",
        "R, S(0)": f"3 correct and 1 refused.*{error}",
    }.items():
        page.click(f'.grid [data-key="{key}"]')
        expect(page.locator(".explained")).to_contain_text(re.compile(re.sub("[()]", r"\\\g<0>", said)))


def test_unnamed_inputs_are_numbered_and_a_titled_cell_finds_its_finding(show):
    grid = [
        Cell(inputs=["from_local: S(1)", "R"], outputs="S(1)", status="incorrect"),
        Cell(inputs=["to_local: S(1)", "R"], outputs="S(1)", status="correct"),
    ]
    fault = finding(op="dtensor.gradients", rule="from_local: S(1), R -> S(1)", change="existing", blocking=False)
    page = show(report(fault, ops=[op("dtensor.gradients", grid=grid, incorrect=1)]))
    assert [row[0] for row in table(page)] == ["input 2 → call: input 1 ↓", "from_local: S(1)", "to_local: S(1)"]
    page.click(".grid .incorrect")
    expect(page.locator(".explained").get_by_role("link")).to_have_attribute("href", "#finding=c0ffee")


def test_every_red_cell_has_an_example_and_a_link_and_the_row_says_why_they_outnumber_its_rules(show):
    grid = [Cell(inputs=[own], outputs=own, status="incorrect") for own in ("S(0)", "[R, S(0)]", "[S(0), S(1), R]")]
    page = show(report(finding(change="existing", blocking=False), ops=[op(grid=grid, incorrect=1)]))
    expect(page.locator(".drawer")).to_contain_text("3 red cells: 1 for the 1 incorrect rule, and 2 where a mesh")
    red = page.locator(".cells .incorrect")
    assert ["a case of S(0) → S(0)" in own for own in red.all_inner_texts()] == [False, True, True]
    for cell in red.all():
        cell.click()
        expect(page.locator(".explained")).to_contain_text("gives [1., 2.], expected [1., 3.]. See the example")
    sent(page).click(".explained a")
    assert page.url.endswith("#finding=c0ffee")
    expect(sent(page).locator("#existing .results")).to_be_in_viewport()


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_large_grid_keeps_its_labels_and_the_linked_tapped_or_focused_cell_in_sight(show, width):
    page = show(large_grid(), width, "#op=aten.addmm.default&cell=S(1), P(min), P(sum)")
    selected, explained = page.locator(SELECTED), page.locator(".explained")
    assert is_in_sight(selected) and is_in_sight(explained) and fits(page)
    assert selected.evaluate(LABELS_IN_SIGHT) == "S(1), P(min), P(sum)"
    assert (page.locator(".grid").count() > 1, page.locator(".grid .cell").count()) == (width == PHONE, 4 * 11 * 11)

    for key, edge in (("R, S(0), S(1)", "start"), ("S(1), R, P(max)", "end"), ("S(1), S(3), P(max)", "center")):
        cell = page.locator(f'.grid [data-key="{key}"]')
        cell.evaluate("(cell, block) => (cell.scrollIntoView({ block }), block === 'start' && scrollBy(0, -50))", edge)
        before = cell.bounding_box()
        page.mouse.click(before["x"] + 9, before["y"] + 9)
        expect(selected).to_have_attribute("data-key", key)
        assert is_in_sight(cell) and is_in_sight(explained)
    assert cell.bounding_box() == pytest.approx(before, abs=1)

    cell.evaluate("(cell) => (cell.scrollIntoView(), scrollBy(0, -cell.closest('table').tHead.offsetHeight))")
    for _ in range(12):
        page.keyboard.press("Shift+Tab")
        assert is_in_sight(page.locator(".cell:focus"))

    resize(page, DESKTOP + PHONE - width)
    expect(selected).to_have_attribute("data-key", key)
    assert fits(page) and (page.locator(".grid").count() > 1) == (width == DESKTOP)
