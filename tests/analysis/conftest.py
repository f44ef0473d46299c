import shutil

import pytest
from playwright.sync_api import expect

from browser import chromium, new_page, settled

expect.set_options(timeout=30_000)  # the default 5 s are too few on a busy machine


@pytest.fixture(scope="module")
def browser():
    """It ends with the module, since Playwright's event loop would stop other tests' asyncio."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def tab(browser):
    """A page that the module's tests share, as a new one costs a second, and its troubles."""
    troubles = []
    return new_page(browser, troubles, permissions=["clipboard-read", "clipboard-write"]), troubles


@pytest.fixture
def show(browser, tab):
    """Opens a report. Any error, and any request but for the file itself, fails the test."""
    shared, troubles = tab
    troubles.clear()

    def load(project, fragment="", **options):
        page = new_page(browser, troubles, **options) if options else shared
        page.goto(project.write("blank.html", "").as_uri())  # or only the fragment might change
        page.goto(f"{(project.output / 'report.html').as_uri()}#{fragment}".removesuffix("#"))
        return settled(page)

    yield load
    for context in set(browser.contexts) - {shared.context}:
        context.close()
    assert troubles == []
