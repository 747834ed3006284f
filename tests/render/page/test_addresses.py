from playwright.sync_api import expect

from tests.render import reports
from tests.render.page.looking import PHONE, is_in_sight, listed, settle
from tests.render.page.samples import large_grid


def back(page):
    page.go_back()
    settle(page)


def test_back_undoes_one_selection_at_a_time_and_stays_in_the_report(show):
    page = show(large_grid(), PHONE)
    start = page.url
    page.locator("#search").press_sequentially("addmm")
    page.click("#table th > button:visible")
    cell = page.locator('.grid [data-key="S(2), P(sum), P(sum)"]')
    cell.click()
    page.click(".explained a")
    expect(page.locator("#existing .results")).to_be_in_viewport()

    back(page)
    expect(cell).to_have_attribute("aria-expanded", "true")
    assert is_in_sight(cell)
    back(page)
    assert (page.locator(".drawer").count(), page.locator(".explained").count()) == (1, 0)
    back(page)
    assert (page.locator(".drawer").count(), listed(page)) == (0, ["aten.addmm.default"])
    back(page)
    assert (page.url, len(listed(page))) == (start, 41)

    page.click("#existing .cause > summary")
    page.click("#existing .cause > summary")
    assert page.url.endswith("#finding=c0ffee")
    back(page)
    assert page.url == start


def test_an_address_of_another_run_says_what_this_report_lacks(show):
    page = show(reports.blocked(), PHONE, "#finding=abcdef")
    notice, start = page.get_by_role("alert"), page.url.partition("#")[0]
    expect(notice).to_contain_text("This report has no finding abcdef.")
    for address, lacking in {
        "op=aten.cat.default&cell=S(7)": "cell S(7)",
        "op=aten.gone.default": "op aten.gone.default",
        "show=everything": "filter everything",
        "xfails": "section xfails",
        "finding=<b>1</b>": "finding <b>1</b>",
    }.items():
        page.goto(f"{start}#{address}")
        expect(notice).to_contain_text(f"This report has no {lacking}.")
        assert is_in_sight(notice)
    page.goto(f"{start}#finding=c0ffee")
    expect(notice).to_have_count(0)
