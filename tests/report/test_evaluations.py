"""The report on evaluations: which model is which, what got worse, and the list of samples."""

import shutil

import helpers
import pytest
from helpers import flags

from video_opd import evaluate, write_report

pytestmark = pytest.mark.slow

# It has half of a surrogate pair too, which JSON allows.
HOSTILE_ANSWER = "</script><img src=x onerror=\"document.title='run'\"> {{ 7*7 }} & \ud83d $x^$"


@pytest.fixture(scope="module")
def mixed_progress(tmp_path_factory):
    """Return a report on 40 samples. Training lost the 3 about "falls", and won all the others."""
    folder = tmp_path_factory.mktemp("progress")
    for name, solved_query in {"before": "falls", "after": "rises"}.items():
        rows = []
        for index in range(40):
            query = "falls" if index < 3 else "rises"
            label = [[index, 2 * index + 4]]
            rows.append(
                {
                    "format_version": 1,
                    "video": f"{index}.mp4",
                    "query": query,
                    "labels": label,
                    "duration": 100,
                    "source": "ab"[index % 2],
                    "status": "ok",
                    "spans": label if query == solved_query else [[98, 99]],
                }
            )

        (folder / name).mkdir()
        helpers.write_rows(folder / name / "predictions.jsonl", rows)
        for file in ("scores.json", "protocol.json"):
            (folder / name / file).write_text('{"protocol": {"data_hash": "same"}}')
    return write_report(folder)


@pytest.fixture(scope="module")
def evaluation(demo, tmp_path_factory):
    """Return the folder of the student's evaluation on 16 samples."""
    out = tmp_path_factory.mktemp("evaluation")
    evaluate(demo.student, demo.test, out=out)
    return out


def with_moved_videos(evaluation, folder, sample_count):
    """Return a copy of an evaluation with so many samples, whose stored paths lead nowhere."""
    shutil.copytree(evaluation, folder, dirs_exist_ok=True)
    real_rows = helpers.read_rows(evaluation / "predictions.jsonl")

    rows = []
    for index in range(sample_count):
        row = real_rows[index % len(real_rows)] | {"index": index, "query": f"event {index}!"}
        rows.append(row | {"video_path": str(folder / "gone.mp4"), "answer": HOSTILE_ANSWER})
    helpers.write_rows(folder / "predictions.jsonl", rows)
    return folder


@pytest.fixture(scope="module")
def large_report(evaluation, demo, tmp_path_factory):
    """Return a report on 20,000 samples."""
    folder = with_moved_videos(evaluation, tmp_path_factory.mktemp("large"), 20_000)
    return write_report(folder, videos=demo.folder)


def test_a_gain_with_some_losses_is_a_gain_on_average(mixed_progress, open_page):
    texts = open_page(mixed_progress)

    assert texts(".verdict b") == ["On average, yes."]


def test_the_samples_that_changed_are_counted(mixed_progress, open_page):
    (paragraph,) = open_page(mixed_progress)(".change-counts")

    assert " ".join(paragraph.split()) == (
        "Of 40 samples, 37 got better and 3 got worse. "
        "At IoU 0.5, 37 went from miss to hit and 3 from hit to miss. "
        "Answers with IoU 0 went from 37 to 3."
    )


def test_the_samples_that_got_worse_are_listed(mixed_progress, open_page):
    texts = open_page(mixed_progress)

    assert texts(".regressions td:first-child") == ["falls 0.mp4", "falls 1.mp4", "falls 2.mp4"]


def test_the_breakdown_starts_with_the_query_that_lost_most(mixed_progress, open_page):
    texts = open_page(mixed_progress)

    assert texts(".breakdown td")[:6] == ["falls", "3", "100.0", "0.0", "-100.0", "3"]


def test_the_breakdown_has_the_sources_and_equal_parts_by_length(mixed_progress, open_page):
    texts = open_page(mixed_progress)

    labels = texts(".breakdown td:first-child")
    assert labels[2:4] == ["a", "b"]
    assert labels[4:8] == ["4 to 13 s", "14 to 23 s", "24 to 33 s", "34 to 43 s"]
    assert texts(".breakdown td:nth-child(2)")[4:] == ["10"] * 8  # by length, and by position


def test_the_list_can_show_only_the_samples_that_got_worse(mixed_progress, open_page, page):
    texts = open_page(mixed_progress)

    page.click("#worse")

    assert texts("#count") == ["3 of 3"]
    assert texts(".sample .name")[:3] == ["label", "before", "student"]


def test_a_run_tells_which_evaluation_is_of_which_model(run, demo, open_page, tmp_path):
    evaluate(demo.teacher, demo.one, out=tmp_path / "a")
    evaluate(run, demo.one, out=tmp_path / "b")
    evaluate(demo.student, demo.one, out=tmp_path / "c", fps=1)

    texts = open_page(write_report([tmp_path / "a", tmp_path / "b", tmp_path / "c", run]))

    assert texts("#better td:first-child")[:3] == ["c (before)", "b", "a (teacher)"]
    assert "differ in fps" in texts(".warning")[0]


def test_no_verdict_is_given_where_the_order_is_unknown(demo, tmp_path):
    folders = [tmp_path / "distilled-from-teacher", tmp_path / "base"]
    evaluate(demo.teacher, demo.one, out=folders[0])
    evaluate(demo.student, demo.one, out=folders[1])

    page = write_report(folders).read_text()

    assert "base minus distilled-from-teacher is -" in page
    assert "<b>" not in page


def test_a_model_with_one_answer_to_everything_is_called_out(demo, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "video_opd.processing.prompt_builder.PromptBuilder.text", lambda *_: "0 - 2"
    )

    done = cli("eval", *flags(model=demo.student, data=demo.test, out=tmp_path), report=True)

    assert "All 16 spans are 0 - 2 s" in done.err
    assert "All 16 spans are 0 - 2 s" in (tmp_path / "report.html").read_text()


def test_a_sound_model_is_only_warned_of_its_few_videos(demo, cli, tmp_path):
    done = cli("eval", *flags(model=demo.student, data=demo.test, out=tmp_path))

    assert "owes nothing" not in done.err
    assert "so few videos" in done.out


def test_each_listed_sample_has_a_film_strip(evaluation, open_page):
    texts = open_page(write_report(evaluation))

    assert len(texts(".sample img")) == 10


def test_without_a_before_the_examples_are_of_answers(evaluation, open_page):
    titles = open_page(write_report(evaluation))(".example strong")

    assert titles == ["The best answer:", "The median answer:", "The worst answer:"]


def test_no_example_is_shown_without_its_footage(mixed_progress, open_page):
    assert open_page(mixed_progress)("h2")[0] == "Did it get better?"


def test_videos_that_have_moved_are_mentioned(evaluation, open_page, tmp_path):
    texts = open_page(write_report(with_moved_videos(evaluation, tmp_path, 16)))

    assert "could not be read" in texts("#failures .note")[0]


def test_the_command_finds_videos_that_have_moved(evaluation, demo, cli, open_page, tmp_path):
    with_moved_videos(evaluation, tmp_path, 16)

    done = cli("report", tmp_path, "--videos", demo.folder)

    assert done.out.strip() == str(tmp_path / "report.html")
    assert len(open_page(tmp_path / "report.html")(".sample img")) == 10


def test_20000_samples_enter_the_page_ten_at_a_time(large_report, open_page, page):
    texts = open_page(large_report)
    assert texts("#count") == ["10 of 20,000"]
    assert len(texts(".sample img")) == 10
    assert len(texts("#samples *")) < 500

    page.click("#more")

    assert len(texts(".sample")) == 20


def test_the_filter_finds_one_of_20000_samples(large_report, open_page, page):
    texts = open_page(large_report)

    page.fill("#filter", "EVENT 19999!")

    assert texts("#count") == ["1 of 1"]
    assert page.is_hidden("#more")
