import shutil

import pytest

from browser import chromium, new_page, settled


@pytest.fixture(scope="module")
def browser():
    """It ends with the module, since Playwright's event loop would stop other tests' asyncio."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser):
    """Opens a report. Any error, and any request but for the file itself, fails the test."""
    troubles = []

    def load(project, fragment="", **options):
        page = new_page(browser, troubles, **options)
        page.goto(f"{(project.output / 'report.html').as_uri()}#{fragment}".removesuffix("#"))
        return settled(page)

    yield load
    for context in browser.contexts:
        context.close()
    assert troubles == []
