import math
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from shardbot.render.github.comment import headline
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.report.grid import Cell
from shardbot_validator.protocol.report.xfails import XfailEntry
from shardbot_validator.protocol.rules import tensor_text
from tests.render import reports
from tests.render.page.looking import DESKTOP, PHONE, fits, is_in_sight, listed, resize, sent
from tests.render.reports import (
    EXAMPLE,
    FLIP,
    PATCH,
    RULE_LINE,
    change,
    finding,
    op,
    report,
    report_saying,
    whole_registry,
)

CONTRAST = """
(element) => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
  const { color, backgroundColor } = getComputedStyle(element);
  return Math.max(light(color) / light(backgroundColor), light(backgroundColor) / light(color));
}
"""


KINDS = reports.of_every_kind()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_verdict_opens_whole_and_fits_a_phone(show, kind):
    page = show(KINDS[kind], PHONE)
    expect(page.locator("h1")).to_contain_text(headline(KINDS[kind]))
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    expect(page.locator("script")).to_have_count(2)
    assert fits(page)
    assert page.evaluate(
        "[...document.querySelectorAll('#table > thead th')].every((th) => th.scrollWidth <= th.clientWidth)"
    )
    assert ("this PR" in page.content()) <= (kind not in ("validate", "trace", "two builds"))


def test_a_counterexample_shows_the_ranks_pieces_how_they_are_joined_and_the_values_that_differ(show):
    page = show(report(finding()))
    assert page.locator(".piece").all_inner_texts() == ["[1.]", "[2.]", "[1.]", "[2.]"]
    expect(page.locator(".result th")).to_have_text("Result as S(0)")
    expect(page.locator(".joining")).to_contain_text("concatenated along dim 0")
    assert page.locator(".results mark").all_inner_texts() == ["2.", "3."]


def test_sections_count_rules_as_the_headline_does_and_validate_lists_correct_rules(show):
    page = show(reports.validated())
    expect(page.locator("h1")).to_contain_text("2 incorrect rules, in cumsum; 1 more in special cases")
    expect(page.locator("#incorrect h2")).to_have_text("Incorrect (2 rules, 1 cause)")
    expect(page.locator("#excused h2")).to_contain_text("(1 rule)")
    assert page.locator(".drawer .rules code").all_inner_texts() == ["S(d) → S(d)", "P(sum/avg) → P(sum/avg)"]
    expect(page.locator("#table tr", has_text="amax.out")).to_contain_text("always raises")


@pytest.mark.parametrize("mesh", [[4], [2, 2, 2]])
def test_the_rank_with_the_wrong_value_is_marked_and_takes_no_scrolling_sideways(show, mesh):
    ranks = math.prod(mesh)
    right = [[100.125 * rank, -100.25] for rank in range(ranks)]
    pieces = [*map(str, right[:-1]), "[7.5, -100.25]"]
    example = replace(
        EXAMPLE,
        mesh=mesh,
        actual=f"7.5 at [{2 * ranks - 2}] and 1 more",
        expected=f"9.5 at [{2 * ranks - 2}] and 1 more",
        actual_pieces=pieces,
    )
    placement = tensor_text(("S(0)",) * len(mesh))
    page = show(report(finding(rule=f"{placement} -> {placement}", example=example)), PHONE)
    wrong = page.locator(".result td", has=page.locator("mark"))
    expect(wrong).to_have_text(re.compile(rf"^Rank {ranks - 1}.*\[7.5, -100.25\]✗ wrong here"))
    expect(page.locator(".example")).to_contain_text("other ranks may hold some too")
    for width in (PHONE, DESKTOP):
        resize(page, width)
        page.evaluate("(top) => scrollBy(0, top - 100)", wrong.bounding_box()["y"])
        assert is_in_sight(wrong) and fits(page)
        assert wrong.locator(".label").is_visible() != page.locator(".pieces thead").is_visible()
    assert page.locator(".pieces thead").is_visible() == (ranks == 4)


def test_the_changed_line_is_under_the_headline_and_leads_to_its_fault(show):
    page = show(reports.blocked(), PHONE)
    line = page.locator("header").get_by_role("link", name="_math_ops.py:412")
    assert is_in_sight(line) and line.bounding_box()["y"] < 150
    assert line.locator("code").evaluate("(code) => getComputedStyle(code).fontWeight") == "700"
    line.click()
    assert is_in_sight(page.locator("#incorrect summary").get_by_text("_math_ops.py:412"))


def test_the_legend_explains_each_spelling_of_a_rule_and_is_linked_from_the_top(show):
    page = show(report(finding()))
    page.locator("nav").get_by_text("Legend").click()
    terms = page.locator("#legend dt:visible").all_inner_texts()
    assert {"R", "S(0)", "S(d)", "SS(0,2)", "P(sum)", "P(mask)", "P(norm)", "→ ?", "()", "plain"} <= set(terms)


def test_xfail_flips_show_their_entries_and_guards_and_a_patch_that_no_button_covers(show):
    entry = XfailEntry(op="nansum", mark="xfail", set="dtensor_fails", source=SourceLine("test/t.py", 2))
    unbacked = replace(FLIP, test="TestOps::test_renorm", kind="unbacked_failure", guard="u0 < 4", frame=RULE_LINE)
    page = show(report(xfails=[replace(FLIP, entries=[entry]), unbacked], xfail_patch=PATCH), PHONE)
    page.locator("nav").get_by_text("Xfail entries").click()
    expect(page.locator("#xfails li")).to_contain_text(
        [
            re.compile("test_nansum: unexpected success.*dtensor_fails.*test/t.py:2", re.S),
            re.compile("u0 < 4.*:412", re.S),
        ]
    )
    expect(page.locator("#xfails pre .incorrect").last).to_contain_text('xfail("nansum")')
    button, patch = page.get_by_text("Copy patch").bounding_box(), page.locator("#xfails pre").bounding_box()
    assert button["y"] + button["height"] <= patch["y"] and fits(page)


def test_a_gained_rule_is_stated_counted_and_marked_in_its_cell(show):
    rules = ["S(0) -> S(0)", "S(1) -> S(1)"]
    grid = [Cell(inputs=[own], outputs=own, status="correct", base_status="communicates") for own in ("S(0)", "S(1)")]
    gains = [change("gained", rule, "aten.flip.default", positions=["before dim"]) for rule in rules]
    page = show(report(ops=[reports.moved("aten.flip.default", [], rules, grid=grid)], rule_changes=gains), PHONE)
    expect(page.locator(".block")).to_contain_text(re.compile(r"gained\s+S\(d\) → S\(d\) for d before dim"))
    expect(page.locator("#table td").first).to_have_text("2 (+2)")
    page.click('.grid .changed[data-key="S(1)"]')
    expect(page.locator(".explained")).to_contain_text("Gained: S(1) → S(1)")


def test_a_rule_change_leads_to_its_op(show):
    page = show(reports.blocked())
    expect(page.locator(".block").first).to_contain_text("P(sum), P(sum) → P(sum) now needs 2 all-reduces")
    page.locator(".block a").first.click()
    expect(sent(page).locator(".drawer", has_text="S(d), S(d) → S(d)")).to_be_in_viewport()


def test_search_takes_the_names_and_globs_of_the_command_line_and_filters_have_an_address(show):
    page = show(reports.blocked())
    for typed, found in {
        "*.dim": ["aten.max.dim", "aten.any.dim"],
        "aten.ca?, select*": ["aten.select_scatter.default", "aten.cat.default"],
        "torch.ops.aten.[l-n]ax": ["aten.max.dim"],
        "scatter*": [],
        "([z-a]": [],
    }.items():
        page.fill("#search", typed)
        assert listed(page) == found
    page.fill("#search", "*a*")
    for choice, found in {"lost": "aten.cat.default", "gained": "aten.select_scatter.default"}.items():
        page.select_option("#show", choice)
        assert listed(sent(page)) == [found]
    expect(page.locator("#search")).to_have_value("*a*")
    page.select_option("#show", "incorrect")
    assert listed(page) == ["aten.max.dim", "aten.cat.default"]


def test_the_keyboard_is_enough_to_find_an_op_and_reach_its_finding(show):
    old = finding(op="aten.mm.default", change="existing", blocking=False)
    page = show(report(old, ops=[op(), op("aten.mm.default"), op("aten.bmm.out", not_checked="needs CUDA")]))
    page.keyboard.press("/")
    page.keyboard.type("MM def")
    expect(page.locator("#shown")).to_have_text("1 of 3")
    for key in ("Tab", "Tab", "Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#existing .results")).to_be_visible()
    page.fill("#search", "")
    page.select_option("#show", "unchecked")
    assert listed(page) == ["aten.bmm.out"]


def test_the_repro_and_the_patch_are_copied_exactly(show):
    page = show(report(finding(), xfail_patch=PATCH))
    page.get_by_text("Repro", exact=True).click()
    for button, wanted in (("Copy repro", finding().repro), ("Copy patch", PATCH)):
        page.get_by_text(button).click()
        assert page.evaluate("navigator.clipboard.readText()") == wanted


def test_every_status_is_legible_in_light_and_in_dark(show):
    page = show(report(finding()))
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert min(part.evaluate(CONTRAST) for part in page.locator("body, #legend summary .tag").all()) >= 4.5
    assert len(backgrounds) == 2


def test_text_from_a_pr_stays_text(show):
    text = "</script><!--<script>\"'><img src=x onerror=alert(1)></pre></title>{{ 7 * 7 }}\u202e\x00" + "w" * 300
    given = report_saying(text)
    raising = Cell(inputs=["R"], outputs="?", status="refuses", collectives=[text], error=text)
    first = replace(given.ops[0], grid=[*given.ops[0].grid, raising], input_names=[text, text])
    page = show(replace(given, ops=[first, *given.ops[1:]]))
    page.click(".cell.refuses")
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    expect(page.locator("script")).to_have_count(2)
    assert page.locator("img").count() == 0
    assert "<img src=x onerror=alert(1)>" in page.locator(".drawer .cell").first.inner_text()
    assert "<img src=x onerror=alert(1)>" in page.locator(".explained").inner_text()
    assert not re.search("[\u202e\x00]", page.locator("body").inner_text())
    assert fits(page)


def test_a_run_that_checked_nothing_says_so(show):
    page = show(replace(report(ops=[]), verdict="undecided", undecided_because="the head does not import"))
    expect(page.locator("header")).to_contain_text("the head does not import")
    expect(page.locator("#gaps")).to_contain_text("Nothing was checked.")


def test_an_op_of_which_no_case_was_run_shows_no_counts_and_comes_last(show):
    page = show(report(ops=[op("aten.abs.default", cases=0, grid=[]), op(grid=[])]))
    assert listed(page) == ["aten.cumsum.default", "aten.abs.default"]
    expect(page.locator("#table tr", has_text="aten.abs").locator("td")).to_have_text("no case was run")


def test_the_whole_registry_is_searchable_and_only_what_is_open_is_drawn(show):
    page = show(whole_registry(1350), PHONE, "#op=aten.operator_1349.default&cell=P(max), P(max)")
    assert is_in_sight(page.locator('.cell[aria-expanded="true"]')) and fits(page)
    assert (page.locator(".grid .cell.correct").count(), page.locator(".example").count()) == (2 * 36, 3)
    page.fill("#search", "operator_1348")
    page.locator("#table tr:not([hidden]) th > button").click()
    assert page.locator(".drawer:not([hidden]) .grid .cell.correct").count() == 36
    page.fill("#search", "")
    page.click("#more")
    assert page.locator("#table tr[hidden]").count() == 0
