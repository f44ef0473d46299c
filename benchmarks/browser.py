"""Opening a report in headless Chromium, for the benchmark and the tests."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

WIDE = {"width": 1360, "height": 900}
# The browser's own measure, from the press to the frame that shows its effect. It starts at 16 ms.
_RECORD_DURATIONS = """() => {
  window.durations = [];
  window.observer ??= new PerformanceObserver((list) => {
    durations.push(...list.getEntries().filter((e) => e.interactionId).map((e) => e.duration));
  });
  observer.observe({type: "event", durationThreshold: 16});
}"""


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        with contextlib.closing(browser):
            yield browser


def new_page(browser, troubles, **options):
    """A page with no network. Its errors, and its requests for other files, go to `troubles`."""
    page = browser.new_page(**{"viewport": WIDE, "offline": True} | options)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error.stack))
    page.on("request", lambda each: each.is_navigation_request() or troubles.append(each.url))
    return page


def settled(page):
    """Wait until the parts of the report that are out of sight have been built too."""
    page.wait_for_selector("body[aria-busy=false]", state="attached")
    return page


def click_milliseconds(page, control):
    control.scroll_into_view_if_needed()
    settled(page).evaluate(_RECORD_DURATIONS)
    control.click()
    settled(page).wait_for_timeout(500)
    return page.evaluate("Math.max(16, ...durations)")
