import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from shardbot.render.page.document import render_page
from tests.programs import require
from tests.render.page.looking import DESKTOP, HEIGHT

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def tab():
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(chromium, "Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], offline=True)
        context.set_default_timeout(120_000)
        yield context.new_page()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a report's page, which must raise no error, open no dialog and load nothing."""
    trouble = []
    listeners = dict.fromkeys(("pageerror", "console", "dialog"), lambda what: trouble.append(what))
    listeners["request"] = lambda request: request.is_navigation_request() or trouble.append(request)
    for event, listener in listeners.items():
        tab.on(event, listener)

    def opened(given, width=DESKTOP, address=""):
        tab.set_viewport_size({"width": width, "height": HEIGHT})
        (tmp_path / "report.html").write_text(render_page(given), encoding="utf-8")
        tab.goto((tmp_path / "report.html").as_uri() + address)
        return tab

    yield opened
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.emulate_media(color_scheme="light")
    assert not trouble
