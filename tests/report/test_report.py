"""The report, from real runs, in headless Chromium."""

import base64
import io
import json
import os
import re
import shutil

import helpers
import numpy as np
import pytest
from helpers import flags
from PIL import Image
from selenium import webdriver

from video_opd import evaluate, train
from video_opd.demo.videos import COLOURS
from video_opd.report.page import write_report

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"> {{ 7*7 }} & \ud83d $x^$"


@pytest.fixture(scope="module")
def browser():
    chromium, driver = (
        shutil.which("chromium") or shutil.which("google-chrome"),
        shutil.which("chromedriver"),
    )
    if not (chromium and driver):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    switches = "headless disable-gpu disable-quic disable-background-networking disable-component-update disable-sync"
    switches += " disable-dev-shm-usage" + " no-sandbox" * (
        hasattr(os, "geteuid") and os.geteuid() == 0
    )
    for switch in switches.split():
        options.add_argument(f"--{switch}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Opens a report, and returns a function that gives the texts of a CSS selector."""

    def open_(path):
        browser.get(path.as_uri())
        return lambda css: browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent.trim().toWellFormed())",
            css,
        )

    yield open_
    assert not browser.get_log("browser")


@pytest.fixture(scope="module")
def run(demo, tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "run"
    pair = {"student": demo.student, "teacher": demo.teacher, "device": "cpu"}
    train(
        **pair,
        data=demo.train,
        val_data=demo.test,
        select=8,
        steps=4,
        batch_size=2,
        val_every=2,
        out=out,
    )
    return out


def test_a_run_answers_the_six_questions(run, page, browser):
    texts, summary = page(write_report([run])), json.loads((run / "summary.json").read_text())
    assert [title.split()[-1] for title in texts("h2")] == [
        "better?",
        "worse?",
        "go?",
        "drop?",
        "fail?",
        "to?",
    ]
    *models, always_none, same_span = texts("#better td:first-child")
    assert models == ["before", "after", "teacher"]
    assert always_none == "always “none” (baseline)"
    assert same_span.endswith("s (baseline)")
    before, after, teacher, *_ = texts("#better td:nth-child(3)")
    assert before.startswith(f"{summary['start']['miou']:.1f}") and after.startswith(
        f"{summary['best']['miou']:.1f}"
    )
    assert (
        float(teacher[:4]) > 90
        and f"{summary['best']['miou'] - summary['start']['miou']:+.1f}" in texts(".verdict")[0]
    )
    seconds = [float(text.split()[0]) for text in texts(".time td:nth-child(3)")]
    assert len(seconds) == 8 and sum(seconds) == pytest.approx(summary["seconds"], abs=0.5)
    assert "kept 8 of 24" in texts("#selection p")[0]
    cells = json.loads((run / "selections" / "pool-1.json").read_text())["cells"]
    assert [
        sum(cell["samples"] for cell in cells if fate in (cell["fate"], None))
        for fate in ("chosen", None)
    ] == [
        8,
        24,
    ]
    ious = [float(text.split()[-1]) for text in texts(".track:has(.student) + small")]
    assert len(ious) == 10 and ious == sorted(ious)
    objection = helpers.metrics(run, "objection")[0]
    assert texts(".tokens")[0] == "".join(objection["tokens"]) and min(objection["rewards"]) < -1
    assert browser.execute_script(
        "return [...document.images].every(image => image.naturalWidth > 100)"
    )


def test_what_got_worse_is_counted_broken_down_and_listed(page, browser, tmp_path):
    rows = [
        {
            "video": f"{n}.mp4",
            "query": "falls" if n < 3 else "rises",
            "labels": [[n, 2 * n + 4]],
            "duration": 100,
        }
        | {"source": "ab"[n % 2], "status": "ok"}
        for n in range(40)
    ]
    for name in ("before", "after"):
        (folder := tmp_path / name).mkdir()
        is_right = [(row["query"] == "falls") == (name == "before") for row in rows]
        answers = [
            row | {"spans": row["labels"] if right else [[98, 99]]}
            for row, right in zip(rows, is_right, strict=True)
        ]
        helpers.write_rows(
            folder / "predictions.jsonl", [{"format_version": 1} | row for row in answers]
        )
        for file in ("scores.json", "protocol.json"):
            (folder / file).write_text('{"protocol": {"data_hash": "same"}}')
    texts = page(write_report([tmp_path]))
    assert texts(".verdict b") == ["On average, yes."]
    assert re.findall(r"\d+(?:\.\d)?", texts(".moves")[0]) == [
        "40",
        "37",
        "3",
        "0.5",
        "37",
        "3",
        "0",
        "37",
        "3",
    ]
    assert [text.split() for text in texts(".regressions td:first-child")] == [
        ["falls", f"{n}.mp4"] for n in range(3)
    ]
    assert texts(".breakdown td")[:6] == ["falls", "3", "100.0", "0.0", "-100.0", "3"]
    assert texts(".breakdown td:first-child")[2:8] == [
        "a",
        "b",
        "4 to 13 s",
        "14 to 23 s",
        "24 to 33 s",
        "34 to 43 s",
    ]
    assert texts(".breakdown td:nth-child(2)")[4:] == ["10"] * 8
    browser.find_element("id", "worse").click()
    assert texts("#count") == ["3 of 3"] and texts(".sample .name")[:3] == [
        "label",
        "before",
        "student",
    ]


def test_a_strip_shows_the_event_above_its_label(run, page, browser):
    page(write_report([run]))
    for sample in browser.find_elements("css selector", ".sample")[:4]:
        image, bar = (sample.find_element("css selector", css) for css in ("img", ".label"))
        strip = np.array(
            Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").split(",")[1])))
        )
        middle = (bar.rect["x"] + bar.rect["width"] / 2 - image.rect["x"]) / image.rect["width"]
        shown = strip[len(strip) // 2, int((int(middle * 10) + 0.5) * strip.shape[1] / 10)]
        assert abs(shown.astype(int) - COLOURS[sample.text.split()[1]]).max() < 40


def test_evaluations_get_their_roles_from_the_run(run, demo, page, tmp_path):
    for name, model in {"a": demo.teacher, "b": run, "c": demo.student}.items():
        evaluate(model, demo.one, out=tmp_path / name, fps=1 if name == "c" else None)
    texts = page(write_report([tmp_path / "a", tmp_path / "b", tmp_path / "c", run]))
    assert texts("#better td:first-child")[:3] == ["c (before)", "b", "a (teacher)"]
    assert "differ in fps" in texts(".warning")[0]


def test_no_verdict_is_given_where_the_order_is_unknown(demo, tmp_path):
    for name, model in {"distilled-from-teacher": demo.teacher, "base": demo.student}.items():
        evaluate(model, demo.one, out=tmp_path / name)
    text = write_report([tmp_path / "distilled-from-teacher", tmp_path / "base"]).read_text()
    assert "base minus distilled-from-teacher is -" in text and "<b>" not in text


def test_several_runs_stay_apart_and_other_tools_folders_are_passed_over(run, demo, tmp_path):
    first, second = (shutil.copytree(run, tmp_path / name / "seed-0") for name in "ab")
    evaluate(first, demo.one, out=first)
    (first / "other").mkdir()
    for name in ("config.yaml", "metrics.jsonl", "scores.json"):
        (first / "other" / name).write_text("{}")
    text = write_report([first, second]).read_text()
    assert text.count("From before to after") == 2 and text.count("<td>before") == 2
    assert all(
        f"the validation of {name}/seed-0" in text and f"<h3>{name}/seed-0</h3>" in text
        for name in "ab"
    )


def test_a_model_with_one_answer_to_everything_is_called_out(demo, cli, tmp_path, monkeypatch):
    job = ["eval", "--model", demo.student, "--data", demo.test, "--out"]
    assert "owes nothing" not in cli(*job, tmp_path / "sound").err
    monkeypatch.setattr(
        "video_opd.processing.prompt_builder.PromptBuilder.text", lambda *_: "0 - 2"
    )
    done = cli(*job, tmp_path / "stuck", report=True)
    assert "All 16 spans are 0 - 2 s" in done.err and "so few videos" in done.out
    assert "All 16 spans are 0 - 2 s" in (tmp_path / "stuck" / "report.html").read_text()


def test_users_text_stays_text(demo, cli, page, browser, tmp_path):
    query = HOSTILE.replace("\ud83d ", "")
    data = helpers.write_rows(
        tmp_path / "<b>.jsonl", [{"video": str(demo.video), "query": query, "start": 1, "end": 2}]
    )
    out = tmp_path / "<i>run"
    cli(
        "train",
        *flags(
            student=demo.student, teacher=demo.teacher, data=data, val_data=data, steps=1, out=out
        ),
        report=True,
    )
    texts = page(out / "report.html")
    assert texts(".sample > div")[0].startswith(query) and texts(".objection > div")[0].startswith(
        query
    )
    assert browser.title == "<i>run · video-opd" and not texts("img[src=x], i, h1 b")


def test_20000_samples_with_moved_videos(demo, cli, page, browser, tmp_path):
    cli("eval", "--model", demo.student, "--data", demo.test, "--out", tmp_path, report=True)
    assert len(page(tmp_path / "report.html")(".sample img")) == 10
    rows = helpers.read_rows(tmp_path / "predictions.jsonl")
    many = [
        rows[i % 16]
        | {"query": f"event {i}!", "index": i, "video_path": "/gone.mp4", "answer": HOSTILE}
        for i in range(20_000)
    ]
    helpers.write_rows(tmp_path / "predictions.jsonl", many)
    assert cli("report", tmp_path, "--videos", demo.folder).out.strip() == str(
        tmp_path / "report.html"
    )
    texts = page(tmp_path / "report.html")
    assert (
        len(texts("#samples *")) < 500
        and len(texts(".sample img")) == 10
        and texts("#count") == ["10 of 20,000"]
    )
    browser.find_element("id", "more").click()
    assert len(texts(".sample")) == 20
    browser.find_element("id", "filter").send_keys("EVENT 19999!")
    assert texts("#count") == ["1 of 1"] and not browser.find_element("id", "more").is_displayed()
    assert "could not be read" in page(write_report([tmp_path]))("#failures .note")[0]


def test_a_run_that_is_unfinished_or_lacks_the_optional_records(run, page, tmp_path):
    shutil.copy(run / "config.yaml", tmp_path)
    rows = [
        {name: row[name] for name in ("step", "loss", "seconds")}
        for row in helpers.read_rows(run / "metrics.jsonl")
    ]
    with helpers.write_rows(tmp_path / "metrics.jsonl", rows).open("a") as file:
        file.write('{"step": 5, "lo')
    texts = page(write_report([tmp_path]))
    assert (
        "4 steps, not finished" in texts(".note")[0] and "Nothing was scored" in texts("#better")[0]
    )
    assert len(texts("#course img")) == 1


def test_a_comparison_gets_its_table_and_chart(demo, cli, page, tmp_path):
    job = flags(
        student=demo.student,
        data=demo.one,
        val_data=demo.one,
        steps=1,
        batch_size=1,
        seeds=1,
        out=tmp_path,
    )
    cli("compare", *job, "--methods", "sft,grpo", report=True)
    texts = page(tmp_path / "report.html")
    assert texts("#better td:first-child") == ["sft", "grpo"] and len(texts("#better img")) == 1
