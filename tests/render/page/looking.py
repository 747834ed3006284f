"""What someone sees of an open page."""

DESKTOP, PHONE, HEIGHT = 1280, 390, 800

_IS_IN_SIGHT = """
(element) => {
  const { left, right, top, bottom } = element.getBoundingClientRect();
  const corners = [left + 4, right - 4].flatMap((x) => [[x, top + 4], [x, bottom - 4]]);
  return corners.every(([x, y]) => element.contains(document.elementFromPoint(x, y)));
}
"""


def is_in_sight(locator):
    """In the window, and under nothing else."""
    return locator.evaluate(_IS_IN_SIGHT)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def settle(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def resize(page, width):
    page.set_viewport_size({"width": width, "height": HEIGHT})
    settle(page)


def sent(page):
    """The page as someone sees it who is sent its address."""
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    return page


def listed(page):
    return page.locator("#table th > button:visible").all_inner_texts()
