"""A headless Chromium for the tests of pages. conftest.py gives these fixtures to every test."""

import shutil

import pytest

# With these, Chromium asks no other host for anything.
_SWITCHES = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def browser():
    """Return Playwright's `Browser` for the Chromium on PATH, so that nothing is downloaded."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_SWITCHES)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Return a tab with storage of its own. `page.context.new_page()` opens a second one."""
    with browser.new_context() as context:
        yield context.new_page()
