"""The browser that the report is opened in, and a real run to report on."""

import os
import shutil

import pytest
from selenium import webdriver

from video_opd import train

_SWITCHES = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
)

# Half of a surrogate pair could not be sent back from the browser.
_TEXTS_SCRIPT = """
const elements = [...document.querySelectorAll(arguments[0])];
return elements.map((element) => element.textContent.trim().toWellFormed());
"""


@pytest.fixture(scope="module")
def browser():
    """Return a headless Chromium."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs Chromium and chromedriver")

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for switch in _SWITCHES:
        options.add_argument(switch)

    # Chromium does not start as root with its sandbox.
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")

    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Return a function that opens a report. That returns one for the texts of a CSS selector."""

    def open_page(path):
        browser.get(path.as_uri())
        return lambda selector: browser.execute_script(_TEXTS_SCRIPT, selector)

    yield open_page

    # A script's error would be logged, and so would anything that the page tried to load.
    assert not browser.get_log("browser")


@pytest.fixture(scope="session")
def run(demo, tmp_path_factory):
    """Return the folder of a validated distillation, on 8 samples that TVDF chose among 24."""
    out = tmp_path_factory.mktemp("report") / "run"
    train(
        student=demo.student,
        teacher=demo.teacher,
        data=demo.train,
        val_data=demo.test,
        select=8,
        steps=4,
        batch_size=2,
        val_every=2,
        device="cpu",
        out=out,
    )
    return out
