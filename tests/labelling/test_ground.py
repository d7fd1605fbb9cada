import csv
import json
import shutil
from fractions import Fraction

import av
import helpers
import numpy as np
import pytest

from video_opd import load_samples, read_video
from video_opd.cli.arguments import videos_and_queries
from video_opd.data.writers.text import subtitles
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference import sliding_windows as search
from video_opd.inference.predictor import Found
from video_opd.video.clips import cut

RED, WHITE = "the red square", "the white square"


@pytest.fixture
def ground(demo, cli):
    """On short videos, which take one look."""
    return lambda *more: cli("ground", *more, "--model", demo.teacher)


@pytest.mark.parametrize(
    ("words", "videos", "queries"),
    [
        (["b.mp4", "day2", "a dog"], 3, ["a dog"]),
        (["a dog", "b.mp4"], 2, ["a dog"]),
        (["dog"], 1, ["dog"]),
        (["empty", "a cat"], 1, ["empty", "a cat"]),
        (["typo.MP4", "a dog"], 2, ["a dog"]),
        (["he opens notes.mp4", "x" * 5000], 1, ["he opens notes.mp4", "x" * 5000]),
    ],
)
def test_videos_are_told_from_queries(words, videos, queries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.mp4", "b.mp4", "day2/c.mp4", "dog/d.mp4", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = videos_and_queries(tmp_path / "a.mp4", words, False)
    assert (len(found[0]), found[1]) == (videos, queries)


def test_a_folder_is_searched_past_a_bad_video_and_each_file_once(demo, ground, tmp_path):
    for name in ("a.mp4", "inner/b.MOV", ".hidden/c.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(demo.video, tmp_path / name)
    (tmp_path / "bad.mp4").write_text("no")
    done = ground(tmp_path, tmp_path / "a.mp4", RED, WHITE, "--json")
    entries = json.loads(done.out)
    assert [(e["video"].removeprefix(f"{tmp_path}/"), e["status"]) for e in entries[::2]] == [
        ("a.mp4", "ok"),
        ("bad.mp4", "failed"),
        ("inner/b.MOV", "ok"),
    ]
    assert all(len(e["confidences"]) == len(e["spans"]) for e in entries) and "bad.mp4" in done.err
    assert "bad.mp4 is not a video" in ground(tmp_path, RED).out


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["gone.mp4", RED], "no video file at gone.mp4"),
        ([RED, "--out", "a.txt"], ".csv, .jsonl or .srt"),
        ([RED, "--out", "mine.csv"], "not ours to replace"),
        ([RED, "--clips", "mine.csv"], "is a file"),
        ([RED, "--window", 0.5], "1 second or more"),
        ([RED, "--confidence", "none", "--min-confidence", 0.5], "does nothing"),
    ],
)
def test_a_mistake_shows_before_any_work(more, cause, demo, ground, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("video_opd.labelling.run.load_model", lambda *_: pytest.fail("loaded"))
    (tmp_path / "mine.csv").write_text("mine")
    done = ground(demo.video, *more)
    assert (
        done.code == 2
        and cause in done.err
        and [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    )


def test_a_stopped_search_goes_on_to_the_same_result_and_a_finished_one_loads_no_model(
    footage, cli, tmp_path, monkeypatch
):
    def job(name, *more):
        return cli(
            "ground",
            footage.a,
            RED,
            WHITE,
            "--model",
            footage.model,
            "--out",
            tmp_path / name,
            "--json",
            *more,
        )

    calls, ask = [], search.with_confidence
    monkeypatch.setattr(search, "with_confidence", lambda *given: calls.append(1) or ask(*given))
    whole, needed = job("whole.jsonl").out, len(calls)
    calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr(
            search,
            "with_confidence",
            lambda *g: calls.append(1) or (ask(*g) if len(calls) < 7 else exit(1)),
        )
        assert job("parts.jsonl").code == 1 and not (tmp_path / "parts.jsonl").exists()
    assert job("parts.jsonl").out == whole and len(calls) <= needed + 2
    assert (tmp_path / "parts.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    monkeypatch.setattr("video_opd.labelling.run.load_model", lambda *_: pytest.fail("loaded"))
    assert job("parts.jsonl").out == whole
    assert job("parts.jsonl", "--min-confidence", 0.9).code == 0
    assert [(len(s.spans), s.absent) for s in load_samples(tmp_path / "whole.jsonl")] == [
        (3, False),
        (0, True),
    ]
    labels = helpers.write_rows(
        tmp_path / "l.jsonl", [helpers.read_rows(footage.data)[at] for at in (0, 5)]
    )
    assert (
        json.loads(cli("score", tmp_path / "whole.jsonl", "--data", labels, "--json").out)[
            "set_iou"
        ]
        > 80
    )


def test_a_changed_video_is_searched_again_and_an_edited_output_stays(demo, ground, tmp_path):
    video, out = shutil.copy(demo.video, tmp_path / "a.mp4"), tmp_path / "found.csv"
    queries = [row["query"] for row in helpers.read_rows(demo.one)]
    first = ground(video, *queries, "--out", out).out
    shutil.copy(demo.other_video, video)
    assert first != ground(video, *queries, "--out", out).out == ground(video, *queries).out
    out.write_text(edited := out.read_text() + "my,own,row\n")
    assert ground(video, *queries, "--out", out).code == 2 and out.read_text() == edited


def test_a_table_has_a_row_a_span_and_no_formula_and_is_read_back(footage, cli, tmp_path):
    out, queries = tmp_path / "found.csv", [RED, WHITE, '=cmd|"é",x']
    cli("ground", footage.a, *queries, "--model", footage.model, "--out", out)
    rows = list(csv.DictReader(out.open(encoding="utf-8-sig")))
    assert [row["query"] for row in rows[:5]] == [RED] * 3 + [WHITE, "'" + queries[2]]
    assert (rows[3]["start"], rows[0]["labelled_by"]) == ("none", "model:searcher")
    samples = load_samples(out)
    assert (
        [s.query for s in samples[2:5]] == queries
        and samples[3].absent
        and samples[0].confidence >= 0.5
    )


def test_each_video_gets_subtitles_that_ffmpeg_reads_and_clips_of_its_moments(
    demo, ground, tmp_path
):
    for folder in "xy":
        (tmp_path / folder).mkdir()
        shutil.copy(demo.video, tmp_path / folder / "a.mp4")
    row = helpers.read_rows(demo.one)[1]
    for _ in range(2):
        ground(
            tmp_path / "x",
            tmp_path / "y",
            row["query"],
            "--out",
            tmp_path / "s.srt",
            "--clips",
            tmp_path / "clips",
        )
    files = list(tmp_path.glob("s-a-*.srt"))
    assert len(files) == 2
    with av.open(str(files[0])) as file:
        cue = next(file.demux())
        assert (cue.pts, cue.duration) == (1000 * row["start"], 1000 * (row["end"] - row["start"]))
        assert row["query"].encode() in bytes(cue)
    (clip,) = (tmp_path / "clips").iterdir()
    ours, theirs = read_video(clip), read_video(demo.video, clip=(row["start"], row["end"]))
    assert ours.duration == pytest.approx(theirs.duration, abs=0.01)
    assert np.abs(ours.frames.astype(int) - theirs.frames).mean() < 5


def test_overlapping_moments_share_their_cues_and_text_is_no_markup():
    assert subtitles(
        [(Span(3661, 3663.5), "<b>a</b>\n\n{\\an8}"), (Span(3662, 3665), "b --> c")]
    ) == (
        "1\n01:01:01,000 --> 01:01:02,000\n‹b›a‹/b› (∖an8)\n\n"
        "2\n01:01:02,000 --> 01:01:03,500\n‹b›a‹/b› (∖an8)\nb --› c\n\n"
        "3\n01:01:03,500 --> 01:01:05,000\nb --› c\n\n"
    )


def test_a_clip_has_its_own_stretch_of_the_sound(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        picture = file.add_stream("ffv1", 10, width=33, height=17, pix_fmt="yuv444p")
        sound = file.add_stream("pcm_s16le", 8000, layout="mono")
        for tenth in range(60):
            file.mux(
                picture.encode(
                    av.VideoFrame.from_ndarray(np.full((17, 33, 3), 4 * tenth, np.uint8), "rgb24")
                )
            )
            tone = (9000 * np.sin(np.arange(800) / 2) * (30 <= tenth < 35)).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
            frame.sample_rate, frame.time_base, frame.pts = 8000, Fraction(1, 8000), 800 * tenth
            file.mux(sound.encode(frame))
        file.mux(picture.encode())
    cut(tmp_path / "a.mkv", Span(2.5, 4), tmp_path / "b.mp4")
    with av.open(str(tmp_path / "b.mp4")) as file:
        heard = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    loud = np.flatnonzero(np.abs(heard) > 0.1) / 48000
    assert (loud[0], loud[-1], len(heard) / 48000) == pytest.approx((0.5, 1, 1.5), abs=0.03)
    assert read_video(tmp_path / "b.mp4").frames.mean((1, 2, 3)) == pytest.approx(
        [100, 120, 140], abs=3
    )


def test_clips_beside_the_footage_are_not_searched_the_next_time(footage, cli, tmp_path):
    (tmp_path / "a.mp4").symlink_to(footage.a)
    (file := tmp_path / "q.txt").write_text("the blue square\nthe blue square\n")
    job = [
        "ground",
        tmp_path,
        "--queries",
        file,
        "--model",
        footage.model,
        "--clips",
        tmp_path / "clips",
        "--json",
    ]
    first, second = (json.loads(cli(*job, "--out", tmp_path / "a.csv").out) for _ in range(2))
    assert first == second and len(first) == 1 == len(list((tmp_path / "clips").iterdir()))


def test_a_span_that_is_held_back_is_not_called_a_denial_and_a_path_as_a_query_is_noticed(
    demo, cli
):
    done = cli(
        "ground",
        demo.video,
        "the purple square",
        "my video.mp4",
        "--model",
        demo.student,
        "--min-confidence",
        1,
    )
    assert "no span is sure enough" in done.out and "says the model" not in done.out
    assert "'my video.mp4' is taken for a query" in done.err


def test_a_search_scores_the_same_from_ground_as_from_eval(footage, demo, cli, tmp_path):
    """A weak model, so that the order of time is not that of confidence."""
    rows = [row | {"video": str(footage.a)} for row in helpers.read_rows(footage.data)[:3]]
    data, how = (
        helpers.write_rows(tmp_path / "a.jsonl", rows),
        ["--window", 8, "--min-confidence", 0.1, "--json"],
    )
    cli(
        "ground",
        footage.a,
        *(r["query"] for r in rows),
        "--model",
        demo.student,
        *how,
        "--out",
        tmp_path / "b.jsonl",
    )
    assert any(
        row["confidences"] != sorted(row["confidences"])[::-1]
        for row in helpers.read_rows(tmp_path / "b.jsonl")
    )
    scored = json.loads(cli("score", tmp_path / "b.jsonl", "--data", data, "--json").out)
    evaluated = json.loads(
        cli("eval", "--model", demo.student, "--data", data, *how, "--out", tmp_path / "c").out
    )
    assert all(scored[name] == evaluated[name] for name in ("miou", "map", "vue_tr"))
    nothing = helpers.write_rows(tmp_path / "none.jsonl", [row | {"spans": []} for row in rows])
    assert "always answering none would score 33.3" in cli("score", nothing, "--data", data).err


def test_none_is_in_doubt_when_a_span_only_just_fell_short():
    def none(confidence):
        return Found.of_search([ScoredSpan(Span(1, 2), confidence)], 60).kept(None)

    assert (none(0.48).status, none(0.48).confidence, none(0.1).confidence) == ("absent", 0.04, 0.8)
