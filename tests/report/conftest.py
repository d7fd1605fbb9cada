"""A way to open a report in the browser, and a real run to report on."""

import pytest

from video_opd import train

# Half of a surrogate pair could not be sent back from the browser.
_TEXTS_SCRIPT = "(elements) => elements.map((element) => element.textContent.trim().toWellFormed())"


@pytest.fixture
def open_page(page):
    """Return a function that opens a report. That returns one for the texts of a CSS selector."""
    # The console has a message for anything that the page tried to load.
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))

    def open_page(path):
        page.goto(path.as_uri())
        return lambda selector: page.eval_on_selector_all(selector, _TEXTS_SCRIPT)

    yield open_page

    assert problems == []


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
