"""Opening a report in headless Chromium, for the benchmark and the tests."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def open_report(file):
    """Yields a function that loads the page, and a list of its errors and its further requests."""
    address, troubles = file.absolute().as_uri(), []

    def load():
        page = browser.new_page(viewport={"width": 1360, "height": 900}, offline=True)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("request", lambda each: each.url == address or troubles.append(each.url))
        page.goto(address)
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        with contextlib.closing(browser):
            yield load, troubles
