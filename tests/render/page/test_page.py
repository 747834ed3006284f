import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from shardbot.render.github.comment import headline
from shardbot.render.page.document import render_page
from shardbot_validator.protocol.report.grid import Cell
from tests.programs import require
from tests.render import reports
from tests.render.reports import PATCH, change, finding, op, report, report_saying, whole_registry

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
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(chromium, "Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report's page, which must raise no error, open no dialog and load nothing."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], offline=True)
    context.set_default_timeout(120_000)
    page, trouble = context.new_page(), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request))

    def opened(given, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        (tmp_path / "report.html").write_text(render_page(given), encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield opened
    context.close()
    assert not trouble


def sent(page):
    """The page as someone sees it who is sent its address."""
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    return page


def listed(page):
    return page.locator("#table th > button:visible").all_inner_texts()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_verdict_opens_whole_and_fits_a_phone(show, kind):
    page = show(KINDS[kind], width=390)
    expect(page.locator("h1")).to_contain_text(headline(KINDS[kind]))
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    expect(page.locator("script")).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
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


def test_the_grid_has_axes_and_tells_status_and_change_without_colour(show):
    grid = [
        Cell(inputs=["R", "S(0)"], outputs="S(0)", status="correct", base_status="correct"),
        Cell(inputs=["S(0)", "R"], outputs="R", status="incorrect", base_status="communicates"),
        Cell(inputs=["S(0)", "S(0)"], outputs="", status="refuses"),
    ]
    page = show(report(finding(), ops=[op(grid=grid)]))
    rows = [row.locator("th, td").all_text_contents() for row in page.locator(".grid tr").all()]
    assert rows == [
        ["Input 2 →Input 1 ↓", "R", "S(0)"],
        ["R", "", "✓ correct S(0)"],
        ["S(0)", "✗ incorrect Rbase: communicates", "⊘ refuses "],
    ]
    page.locator(".drawer").get_by_text("How to read a grid").click()
    for explained in ("DTensor first redistributes", "A strided shard", "a mesh of several dims"):
        expect(page.locator("#legend").get_by_text(explained)).to_be_visible()


def test_an_unconfirmed_rule_is_not_green(show):
    page = show(report(finding(kind="unconfirmed", blocking=False, rule="P(sum) -> P(sum)")))
    expect(page.locator('.grid [data-key="P(sum)"]')).to_have_class(re.compile("^cell unconfirmed"))


def test_a_red_cell_explains_itself_leads_to_its_finding_and_has_an_address(show):
    page = show(report(finding(change="existing", blocking=False)))
    page.click('.grid [data-key="S(0)"]')
    expect(sent(page).locator(".explained")).to_contain_text("gives [1., 2.], expected [1., 3.]")
    page.click(".explained a")
    assert page.url.endswith("#finding=c0ffee")
    expect(sent(page).locator("#existing .results")).to_be_in_viewport()


def test_changed_cells_are_in_sight_and_a_scrolled_grid_keeps_its_row_labels(show):
    placements = ["R", *(f"S({dim})" for dim in range(6)), *(f"P({name})" for name in ("avg", "max", "min", "sum"))]
    grid = [Cell(inputs=[a, b], outputs=b, status="correct") for a in placements[:3] for b in placements]
    given = report(ops=[op(grid=grid)], rule_changes=[change("gained", "R, P(sum) -> P(sum)", op().op)])
    for width in (1280, 390):
        page = show(given, width)
        page.locator(".drawer").evaluate("(drawer) => drawer.scrollIntoView()")
        expect(page.locator(".cell.changed").first).to_be_in_viewport(ratio=1)
    assert page.locator(".drawer .scroll").evaluate("(box) => (box.scrollLeft = 9999, box.scrollLeft)") > 0
    expect(page.locator('.grid th[scope="row"]').first).to_be_in_viewport(ratio=0.9)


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
    page = show(report_saying(text))
    page.evaluate("document.querySelectorAll('details').forEach((details) => (details.open = true))")
    expect(page.locator("script")).to_have_count(2)
    assert page.locator("img").count() == 0
    assert "<img src=x onerror=alert(1)>" in page.locator(".drawer .cell").first.inner_text()
    assert not re.search("[\u202e\x00]", page.locator("body").inner_text())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_run_that_checked_nothing_says_so(show):
    page = show(replace(report(ops=[]), verdict="undecided", undecided_because="the head does not import"))
    expect(page.locator("header")).to_contain_text("the head does not import")
    expect(page.locator("#gaps")).to_contain_text("Nothing was checked.")


def test_the_whole_registry_is_searchable_and_only_what_is_open_is_drawn(show):
    page = show(whole_registry())
    assert (page.locator(".grid .cell").count(), page.locator(".example").count()) == (36, 3)
    page.fill("#search", "operator_1399")
    page.locator("#table tr:not([hidden]) th > button").click()
    assert page.locator(".drawer:not([hidden]) .grid .cell").count() == 36
    page.fill("#search", "")
    page.click("#more")
    assert page.locator("#table tr[hidden]").count() == 0
