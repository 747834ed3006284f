import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from shardbot.render.page import render_page
from shardbot_validator.report.rules import Cell
from tests.programs import require
from tests.render.reports import finding, op, report, report_saying, whole_registry

PATCH = '--- a/t.py\n+++ b/t.py\n@@ -1,2 +1 @@\n fails = {\n-    xfail("nansum"),\n'
CONTRAST = """
(element) => {
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
  const { color, backgroundColor } = getComputedStyle(element);
  return Math.max(light(color) / light(backgroundColor), light(backgroundColor) / light(color));
}
"""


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

    def opened(given):
        (tmp_path / "report.html").write_text(render_page(given), encoding="utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield opened
    context.close()
    assert not trouble


def test_a_counterexample_shows_the_ranks_pieces_and_marks_the_values_that_differ(show):
    page = show(report(finding()))
    expect(page.locator("h1")).to_contain_text("Blocked: this PR adds 1 incorrect sharding rule, in cumsum")
    assert page.locator(".piece").all_inner_texts() == ["[1.]", "[2.]", "[1.]", "[2.]"]
    assert page.locator(".results mark").all_inner_texts() == ["3.", "2."]


def test_the_grid_tells_status_and_change_without_colour(show):
    grid = [
        Cell(inputs=["R", "S(0)"], outputs="S(0)", status="correct", base_status="correct"),
        Cell(inputs=["S(0)", "R"], outputs="R", status="incorrect", base_status="communicates"),
        Cell(inputs=["S(0)", "S(0)"], outputs="", status="refuses"),
    ]
    page = show(report(finding(), ops=[op(grid=grid)]))
    rows = [row.locator("th, td").all_text_contents() for row in page.locator(".grid tr").all()]
    assert rows == [
        ["", "R", "S(0)"],
        ["R", "", "✓ correct S(0)"],
        ["S(0)", "✗ incorrect Rwas communicates", "⊘ refuses "],
    ]


def test_the_keyboard_is_enough_to_find_an_op_and_reach_its_finding(show):
    old = finding(op="aten.mm.default", change="existing", blocking=False)
    page = show(report(old, ops=[op(), op("aten.mm.default"), op("aten.bmm.out", not_checked="needs CUDA")]))
    page.keyboard.press("/")
    page.keyboard.type("MM def")
    expect(page.locator("#shown")).to_have_text("1 of 3")
    for key in ("Tab", "Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#existing-1 .results")).to_be_visible()
    page.fill("#search", "")
    page.select_option("#show", "unchecked")
    assert page.locator("#table button:visible").all_inner_texts() == ["aten.bmm.out"]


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
        assert min(part.evaluate(CONTRAST) for part in page.locator("body, .legend .tag").all()) >= 4.5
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
    assert (page.locator(".cell").count(), page.locator(".example").count()) == (36, 3)
    page.fill("#search", "operator_1299")
    page.locator("#table tr:not([hidden]) button").click()
    assert page.locator(".drawer:not([hidden]) .cell").count() == 36
    page.fill("#search", "")
    page.click("#more")
    assert page.locator("#table tr[hidden]").count() == 0
