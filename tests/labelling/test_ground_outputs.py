"""What `ground` writes: tables, JSON Lines, subtitles and clips, and that others can read them."""

import csv
import json
import shutil
from fractions import Fraction

import av
import helpers
import numpy as np
import pytest

from video_opd import evaluate, ground, load_samples, read_video, score
from video_opd.data.writers.text import subtitles
from video_opd.grounding.spans import Span
from video_opd.video.clip_ref import ClipRef
from video_opd.video.clips import cut

RED = "the red square"
WHITE = "the white square"
FORMULA = '=cmd|"é",x'


@pytest.fixture(scope="module")
def table(footage, tmp_path_factory):
    """Return the CSV file of a search for a query that occurs thrice, an absent one and a third."""
    out = tmp_path_factory.mktemp("table") / "found.csv"
    ground(footage.model, footage.a, [RED, WHITE, FORMULA], out=out)
    return out


@pytest.fixture(scope="module")
def table_rows(table):
    with table.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def lines(footage, tmp_path_factory):
    """Return the JSON Lines file of a search for a query that occurs thrice, and an absent one."""
    out = tmp_path_factory.mktemp("lines") / "found.jsonl"
    ground(footage.model, footage.a, [RED, WHITE], out=out)
    return out


@pytest.fixture(scope="module")
def event(demo):
    """Return the label of one event in the demo's first test video."""
    return helpers.read_rows(demo.one)[1]


@pytest.fixture(scope="module")
def subtitled(demo, event, tmp_path_factory):
    """Return a folder in which two copies of a video, both a.mp4, got subtitles and clips twice."""
    folder = tmp_path_factory.mktemp("subtitled")
    videos = [folder / "x", folder / "y"]
    for video_folder in videos:
        video_folder.mkdir()
        shutil.copy(demo.video, video_folder / "a.mp4")

    for _ in range(2):
        ground(demo.teacher, videos, event["query"], out=folder / "s.srt", clips=folder / "clips")
    return folder


def test_a_table_has_a_row_for_each_span_and_one_for_an_absence(table_rows):
    assert [row["query"] for row in table_rows[:4]] == [RED, RED, RED, WHITE]
    assert table_rows[3]["start"] == "none"


def test_a_table_names_the_model(table_rows):
    assert table_rows[0]["labelled_by"] == "model:searcher"


def test_a_spreadsheet_cannot_take_a_query_for_a_formula(table_rows):
    assert table_rows[4]["query"] == "'" + FORMULA


def test_a_table_is_read_back_as_labels(table):
    samples = load_samples(table)

    assert [sample.query for sample in samples[2:5]] == [RED, WHITE, FORMULA]
    assert samples[3].absent
    assert samples[0].confidence >= 0.5


def test_json_lines_are_read_back_as_labels(lines):
    red, white = load_samples(lines)

    assert len(red.spans) == 3
    assert not red.absent
    assert white.absent


def test_json_lines_are_read_back_as_predictions(lines, footage):
    labels = [row for row in helpers.read_rows(footage.data)[:6] if row["query"] in (RED, WHITE)]

    assert score(lines, data=labels)["set_iou"] > 80


def test_a_search_scores_the_same_from_ground_as_from_eval(footage, demo, tmp_path):
    rows = [row | {"video": str(footage.a)} for row in helpers.read_rows(footage.data)[:3]]
    queries = [row["query"] for row in rows]
    settings = {"window": 8, "min_confidence": 0.1}

    entries = ground(demo.student, footage.a, queries, out=tmp_path / "found.jsonl", **settings)
    scores_from_ground = score(tmp_path / "found.jsonl", data=rows)
    scores_from_eval = evaluate(demo.student, rows, **settings)

    # The model is weak, so that the order of time, in which `ground` writes, is not of confidence.
    confidence_lists = [entry["confidences"] for entry in entries]
    assert any(values != sorted(values, reverse=True) for values in confidence_lists)
    for name in ("miou", "map", "vue_tr"):
        assert scores_from_ground[name] == scores_from_eval[name]


def test_predictions_that_all_say_none_are_warned_of(footage, cli, tmp_path):
    rows = [row | {"video": str(footage.a)} for row in helpers.read_rows(footage.data)[:3]]
    data = helpers.write_rows(tmp_path / "a.jsonl", rows)
    denials = helpers.write_rows(tmp_path / "none.jsonl", [row | {"spans": []} for row in rows])

    result = cli("score", denials, "--data", data, "--json")

    assert json.loads(result.out)["set_iou"] == pytest.approx(100 / 3, abs=0.1)
    assert "always answering none would score 33.3" in result.err


def test_each_video_gets_subtitles_that_ffmpeg_reads(subtitled, event):
    files = list(subtitled.glob("s-[xy]-a.srt"))
    assert len(files) == 2

    with av.open(str(files[0])) as file:
        cue = next(file.demux())
        assert cue.pts == 1000 * event["start"]
        assert cue.duration == 1000 * (event["end"] - event["start"])
        assert event["query"].encode() in bytes(cue)


def test_an_event_is_cut_once_into_a_clip_with_its_frames(subtitled, demo, event):
    (path,) = (subtitled / "clips").glob("*.mp4")

    clip = read_video(path)
    original = read_video(demo.video, clip=(event["start"], event["end"]))

    assert clip.duration == pytest.approx(original.duration, abs=0.01)
    assert np.abs(clip.frames.astype(int) - original.frames).mean() < 5


def test_overlapping_events_share_their_cues_and_text_is_no_markup():
    cues = [(Span(3661, 3663.5), "<b>a</b>\n\n{\\an8}"), (Span(3662, 3665), "b --> c")]

    assert subtitles(cues) == (
        "1\n01:01:01,000 --> 01:01:02,000\n‹b›a‹/b› (∖an8)\n\n"
        "2\n01:01:02,000 --> 01:01:03,500\n‹b›a‹/b› (∖an8)\nb --› c\n\n"
        "3\n01:01:03,500 --> 01:01:05,000\nb --› c\n\n"
    )


def write_video_with_a_tone(path):
    """Write 6 s that brighten by 40 a second, and are silent but for a tone from 3 to 3.5 s."""
    tone = (9000 * np.sin(np.arange(800) / 2)).astype(np.int16)
    silence = np.zeros_like(tone)

    with av.open(str(path), "w") as file:
        picture = file.add_stream("ffv1", 10, width=33, height=17, pix_fmt="yuv444p")
        sound = file.add_stream("pcm_s16le", 8000, layout="mono")
        for tenth in range(60):
            pixels = np.full((17, 33, 3), 4 * tenth, np.uint8)
            file.mux(picture.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))

            waveform = tone if 30 <= tenth < 35 else silence
            frame = av.AudioFrame.from_ndarray(waveform[None], "s16", "mono")
            frame.sample_rate = 8000
            frame.time_base = Fraction(1, 8000)
            frame.pts = 800 * tenth
            file.mux(sound.encode(frame))
        file.mux(picture.encode())


def test_a_clip_has_its_own_stretch_of_the_sound_and_the_picture(tmp_path):
    write_video_with_a_tone(tmp_path / "a.mkv")

    cut(ClipRef(tmp_path / "a.mkv", Span(2.5, 4)), tmp_path / "b.mp4")

    with av.open(str(tmp_path / "b.mp4")) as file:
        waveform = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    loud_times = np.flatnonzero(np.abs(waveform) > 0.1) / 48000
    brightness = read_video(tmp_path / "b.mp4").frames.mean((1, 2, 3))

    assert len(waveform) / 48000 == pytest.approx(1.5, abs=0.03)
    assert (loud_times[0], loud_times[-1]) == pytest.approx((0.5, 1), abs=0.03)
    assert brightness == pytest.approx([100, 120, 140], abs=3)
