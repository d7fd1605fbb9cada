"""`ground` on the command line: which videos and queries it takes, and how it resumes."""

import json
import shutil

import pytest
from scripted import ScriptedModel, find_colour, write_video

import video_opd
from video_opd.cli.arguments import videos_and_queries

LONG_VIDEO = ".rr...rrrr.............bb............rrr"  # nine windows of 8 s


def answers(result):
    return [entry["answer"] for entry in json.loads(result.out)]


@pytest.mark.parametrize(
    ("words", "video_count", "expected_queries"),
    [
        (["b.mp4", "day2", "a dog"], 3, ["a dog"]),
        (["a dog", "b.mp4"], 2, ["a dog"]),
        (["dog"], 1, ["dog"]),
        (["empty", "a cat"], 1, ["empty", "a cat"]),
        (["typo.MP4", "a dog"], 2, ["a dog"]),
        (["he opens notes.mp4", "x" * 5000], 1, ["he opens notes.mp4", "x" * 5000]),
    ],
)
def test_videos_are_told_from_queries(words, video_count, expected_queries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.mp4", "b.mp4", "day2/c.mp4", "dog/d.mp4", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    videos, queries = videos_and_queries(tmp_path / "a.mp4", words, has_more_queries=False)

    assert len(videos) == video_count
    assert queries == expected_queries


def test_a_path_that_is_taken_for_a_query_is_warned_of(ground):
    result = ground("a.mp4", "red", "my video.mp4", model=ScriptedModel(lambda question: "none"))

    assert "'my video.mp4' is taken for a query" in result.err


def test_a_folder_is_searched_at_any_depth_and_each_file_once(ground, tmp_path):
    for name in ("inner/b.MOV", ".hidden/c.mp4"):
        (tmp_path / name).parent.mkdir()
        shutil.copy("a.mp4", name)

    entries = json.loads(ground(tmp_path, "a.mp4", "red", "--json").out)

    videos = [entry["video"] for entry in entries]
    assert videos == [str(tmp_path / "a.mp4"), str(tmp_path / "inner" / "b.MOV")]


def test_a_bad_video_fails_and_the_others_are_answered(ground, tmp_path):
    (tmp_path / "bad.mp4").write_text("no")
    shutil.copy("a.mp4", "c.mp4")

    result = ground(tmp_path, "red", "--json")

    entries = json.loads(result.out)
    assert [entry["status"] for entry in entries] == ["ok", "failed", "ok"]
    assert [entry["confidences"] for entry in entries] == [[1], [], [1]]
    assert "bad.mp4" in result.err
    assert "bad.mp4 is not a video" in ground(tmp_path, "red").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.mp4", "red"], "no video file at gone.mp4"),
        (["red", "--out", "a.txt"], ".csv, .jsonl or .srt"),
        (["red", "--out", "mine.csv"], "not ours to replace"),
        (["red", "--clips", "mine.csv"], "is a file"),
        (["red", "--clips", "mine.csv/a/b"], "is a file"),
        (["red", "--out", "mine.csv/a.csv"], "is a file"),
        (["red", "--out", "b.csv", "--clips", "b.csv"], "cannot hold clips"),
        (["red", "--out", "b" * 250 + ".csv"], "too long"),
        (["red", "--window", 0.5], "1 second or more"),
        (["red", "--confidence", "none", "--min-confidence", 0.5], "does nothing"),
    ],
)
def test_a_mistake_shows_before_any_work(arguments, cause, ground, tmp_path):
    (tmp_path / "mine.csv").write_text("mine")

    result = ground("a.mp4", *arguments, model=None)

    assert result.code == 2
    assert cause in result.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "mine.csv"]
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_a_span_below_the_threshold_is_not_called_a_denial(ground):
    unsure_model = ScriptedModel(lambda question: "5-6" if question.seed else "2-4")

    result = ground("a.mp4", "red", "--min-confidence", 1, model=unsure_model)

    assert "no span is sure enough" in result.out
    assert "says the model" not in result.out


def test_a_stopped_search_resumes_to_the_same_result(ground, tmp_path):
    def stop_at_the_seventh_pass(question):
        if len(stopped_model.videos_read) == 7:
            raise SystemExit(1)
        return find_colour(question)

    write_video(tmp_path / "long.mp4", LONG_VIDEO)
    job = ["long.mp4", "red", "green", "--json", "--out"]
    whole_model = ScriptedModel(window=8)
    whole = ground(*job, "whole.jsonl", model=whole_model)

    stopped_model = ScriptedModel(stop_at_the_seventh_pass, window=8)
    assert ground(*job, "parts.jsonl", model=stopped_model).code == 1
    assert not (tmp_path / "parts.jsonl").exists()

    resumed_model = ScriptedModel(window=8)
    assert ground(*job, "parts.jsonl", model=resumed_model).out == whole.out
    assert (tmp_path / "parts.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert len(resumed_model.videos_read) < len(whole_model.videos_read)


def test_a_finished_search_keeps_its_answers_and_not_its_windows(ground, tmp_path):
    write_video(tmp_path / "long.mp4", LONG_VIDEO)

    ground("long.mp4", "red", "--out", "found.csv")

    (cache_file,) = (tmp_path / ".found.csv.journal" / "answers").iterdir()
    assert cache_file.name.startswith("predictions-")


def test_a_finished_job_loads_no_model_even_for_another_threshold(ground):
    job = ["a.mp4", "red", "--json", "--out", "found.csv"]
    first = ground(*job)

    assert ground(*job, model=None).out == first.out
    assert ground(*job, "--min-confidence", 0.9, model=None).code == 0


def test_a_further_query_is_the_only_one_that_is_asked(ground):
    ground("a.mp4", "red", "--out", "found.csv")
    model = ScriptedModel()

    result = ground("a.mp4", "blue", "red", "--json", "--out", "found.csv", model=model)

    assert set(model.greedy_queries) == {"blue"}
    assert answers(result) == ["6-7", "2-4"]


@pytest.mark.parametrize("change", [["--fps", 1], ["--confidence", "shift"]])
def test_other_settings_do_not_reuse_the_answers(change, ground):
    ground("a.mp4", "red", "--out", "found.csv")
    model = ScriptedModel()

    ground("a.mp4", "red", "--out", "found.csv", *change, model=model)

    assert model.videos_read


def test_a_changed_video_is_asked_again(ground, tmp_path):
    ground("a.mp4", "red", "--out", "found.csv")
    write_video(tmp_path / "a.mp4", "r.......")

    assert answers(ground("a.mp4", "red", "--json", "--out", "found.csv")) == ["0-1"]


def test_an_output_that_the_user_has_edited_stays(ground, tmp_path):
    out = tmp_path / "found.csv"
    ground("a.mp4", "red", "--out", out)
    edited = out.read_text() + "my,own,row\n"
    out.write_text(edited)

    assert ground("a.mp4", "red", "--out", out).code == 2
    assert out.read_text() == edited


def test_clips_beside_the_footage_are_not_searched_the_next_time(ground, tmp_path):
    (tmp_path / "queries.txt").write_text("blue\nblue\n")
    job = [tmp_path, "--queries", "queries.txt", "--clips", "clips", "--out", "a.csv", "--json"]

    first = ground(*job)
    second = ground(*job)

    assert answers(first) == ["6-7"]
    assert second.out == first.out
    assert len(list((tmp_path / "clips").glob("*.mp4"))) == 1


def test_a_guess_at_an_absent_query_in_a_short_video_is_no_hit(demo):
    colours = ["red", "green", "blue", "yellow", "purple", "white"]

    entries = video_opd.ground(
        demo.teacher, demo.video, [f"the {colour} square" for colour in colours]
    )

    assert sorted(entry["status"] for entry in entries) == ["absent"] * 2 + ["ok"] * 4
