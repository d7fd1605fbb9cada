"""The report on real runs and comparisons, in headless Chromium."""

import base64
import io
import json
import re
import shutil

import helpers
import numpy as np
import pytest
from helpers import flags
from PIL import Image

from video_opd import evaluate, write_report
from video_opd.demo.videos import COLOURS

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=\"document.title='run'\"> {{ 7*7 }} & $x^$"
FRAMES_PER_STRIP = 10


@pytest.fixture(scope="module")
def report(run):
    return write_report(run)


@pytest.fixture
def texts(report, open_page):
    """Return the function for the texts of a CSS selector in the run's report."""
    return open_page(report)


@pytest.fixture(scope="module")
def summary(run):
    return json.loads((run / "summary.json").read_text())


def test_a_run_answers_seven_questions(texts):
    assert texts("h2") == [
        "What does it answer?",
        "Did it get better?",
        "What got worse?",
        "How did it go?",
        "What did TVDF keep and drop?",
        "Where does it still fail?",
        "What did the teacher object to?",
    ]


def test_the_table_has_the_three_models_and_the_two_baselines(texts):
    *models, always_none, same_span = texts("#better td:first-child")

    assert models == ["before", "after", "teacher"]
    assert always_none == "always “none” (baseline)"
    assert same_span.endswith("s (baseline)")


def test_the_table_has_the_runs_own_scores(texts, summary):
    before, after, teacher, *_ = texts("#better td:nth-child(3)")

    assert before.startswith(f"{summary['start']['miou']:.1f}")
    assert after.startswith(f"{summary['best']['miou']:.1f}")
    assert float(teacher[:4]) > 90


def test_the_verdict_has_the_runs_gain(texts, summary):
    gain = summary["best"]["miou"] - summary["start"]["miou"]

    assert f"moved by {gain:+.1f} points" in texts(".verdict")[0]


def test_the_phases_add_up_to_the_runs_time(texts, summary):
    seconds = [float(text.removesuffix(" s")) for text in texts(".time td:nth-child(3)")]

    assert len(seconds) == 8
    assert sum(seconds) == pytest.approx(summary["seconds"], abs=0.5)


def test_the_selection_is_counted(texts):
    assert "kept 8 of 24" in texts("#selection p")[0]


def test_the_selections_chart_is_of_every_sample(run):
    cells = json.loads((run / "selections" / "pool-1.json").read_text())["cells"]

    assert sum(cell["samples"] for cell in cells) == 24
    assert sum(cell["samples"] for cell in cells if cell["fate"] == "chosen") == 8


def test_a_page_of_samples_is_listed_worst_first(texts):
    # Each text is like "2–4 s · IoU 0.50".
    ious = [float(text.split()[-1]) for text in texts(".sample .track:has(.student) + small")]

    assert len(ious) == 10
    assert ious == sorted(ious)


def test_the_first_steps_objection_is_shown_token_by_token(texts, run):
    objection = helpers.metrics(run, "objection")[0]

    assert min(objection["rewards"]) < -1
    assert texts(".tokens")[0] == "".join(objection["tokens"])


def test_every_picture_loads(texts, page):
    widths = page.evaluate("[...document.images].map((img) => img.naturalWidth)")

    assert min(widths) > 100


def test_the_first_screen_shows_footage_with_its_label_and_the_answers(texts, page):
    first_example = page.locator(".example").first.bounding_box()

    assert first_example["y"] + first_example["height"] < page.viewport_size["height"] / 2
    assert len(texts(".example img")) == 3
    assert texts(".example .name")[:4] == ["label", "before", "student", "teacher"]


def test_the_examples_are_the_best_the_median_and_the_worst_change(texts, page):
    def gains(selector):
        # Each sample's lanes are before, student and teacher, and each ends with its IoU.
        lanes = texts(f"{selector} .track + small")
        ious = [float(lane.split()[-1]) for lane in lanes if "IoU" in lane]
        return np.subtract(ious[1::3], ious[::3])

    page.click("#more")
    worst_first = np.sort(gains(".sample"))

    assert len(worst_first) == 16
    assert gains(".example") == pytest.approx(worst_first[[15, 7, 0]], abs=0.02)


@pytest.mark.parametrize("selector", [".example", ".sample"])
def test_a_film_strip_shows_the_event_above_its_label(selector, texts, page):
    samples = page.locator(selector).all()[:3]
    assert len(samples) == 3

    for sample in samples:
        image = sample.locator("img")
        jpeg = base64.b64decode(image.get_attribute("src").split(",")[1])
        strip = np.array(Image.open(io.BytesIO(jpeg)))
        height, width, _ = strip.shape

        # Take the middle pixel of the frame that is above the middle of the label's bar.
        bar = sample.locator(".label").bounding_box()
        picture = image.bounding_box()
        position = (bar["x"] + bar["width"] / 2 - picture["x"]) / picture["width"]
        frame_index = int(position * FRAMES_PER_STRIP)
        pixel = strip[height // 2, int((frame_index + 0.5) * width / FRAMES_PER_STRIP)]

        colour_name = re.search(r"the (\w+) square", sample.inner_text())[1]
        colour = COLOURS[colour_name]
        assert abs(pixel.astype(int) - colour).max() < 40


def test_several_runs_stay_apart_and_other_tools_folders_are_passed_over(run, demo, tmp_path):
    first = shutil.copytree(run, tmp_path / "a" / "seed-0")
    second = shutil.copytree(run, tmp_path / "b" / "seed-0")
    evaluate(first, demo.one, out=first)
    (first / "other").mkdir()
    for name in ("config.yaml", "metrics.jsonl", "scores.json"):
        (first / "other" / name).write_text("{}")

    page = write_report([first, second]).read_text()

    assert page.count("From before to after") == 2
    assert page.count("<td>before") == 2
    for name in ("a/seed-0", "b/seed-0"):
        assert f"the validation of {name}" in page
        assert f"<h3>{name}</h3>" in page


def test_a_run_that_was_killed_and_logged_little_is_reported(run, open_page, tmp_path):
    shutil.copy(run / "config.yaml", tmp_path)
    steps = []
    for metrics in helpers.read_rows(run / "metrics.jsonl"):
        steps.append({name: metrics[name] for name in ("step", "loss", "seconds")})
    with helpers.write_rows(tmp_path / "metrics.jsonl", steps).open("a") as file:
        file.write('{"step": 5, "lo')

    texts = open_page(write_report(tmp_path))

    assert "4 steps, not finished" in texts(".note")[0]
    assert "Nothing was scored" in texts("#better")[0]
    assert len(texts("#course img")) == 1


def test_the_users_text_stays_text(demo, cli, open_page, page, tmp_path):
    row = {"video": str(demo.video), "query": MARKUP, "start": 1, "end": 2}
    data = helpers.write_rows(tmp_path / "<b>.jsonl", [row])
    val_data = helpers.write_rows(tmp_path / "val.jsonl", [row | {"video": str(demo.other_video)}])
    out = tmp_path / "<i>run"
    pair = flags(student=demo.student, teacher=demo.teacher)
    cli("train", *pair, *flags(data=data, val_data=val_data, steps=1, out=out), report=True)

    texts = open_page(out / "report.html")

    assert texts(".sample > div")[0].startswith(MARKUP)
    assert MARKUP in texts(".example > div")[0]
    assert texts(".objection > div")[0].startswith(MARKUP)
    assert page.title() == "<i>run · video-opd"
    assert texts("img[src=x], i, h1 b") == []


def test_a_comparison_gets_its_table_and_its_chart(demo, cli, open_page, tmp_path):
    job = flags(student=demo.student, data=demo.one, val_data=demo.another, steps=1, batch_size=1)
    cli("compare", *job, *flags(methods="sft,grpo", seeds=1, out=tmp_path), report=True)

    texts = open_page(tmp_path / "report.html")

    assert texts("#better td:first-child") == ["sft", "grpo"]
    assert len(texts("#better img")) == 1
