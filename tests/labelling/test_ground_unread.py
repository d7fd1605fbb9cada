"""Every output of `ground` marks a video that could be read only in part."""

import csv
import json

import av
import pytest
from scripted import sample_of, write_video

from video_opd import load_samples
from video_opd.cli.formatting.predictions import format_groundings
from video_opd.grounding.spans import ScoredSpan, Span
from video_opd.inference.prediction import Prediction, Status
from video_opd.labelling.ground_clips import cut_clips
from video_opd.labelling.ground_outputs import footage_notes, output_texts, to_entry
from video_opd.report.failures import failure_section
from video_opd.report.sources import Evaluation

REMARK = "The frame rate is a guess."
NOTE = "Only partly searched: the video could not be read from 6.0 to 16.0 s."


@pytest.fixture
def predictions(tmp_path):
    """Return a hit and a miss, in a video that breaks off after 6 s."""
    video = write_video(tmp_path / "a.mp4", "..rr....")
    footage = {"duration": 8.0, "unread": [Span(6, 16)], "remarks": [REMARK]}
    hit = [ScoredSpan(Span(2, 4), 1.0)]
    return [
        Prediction(sample_of(video, "red"), Status.OK, "2-4", hit, 1.0, **footage),
        Prediction(sample_of(video, "blue"), Status.INCOMPLETE, "none", (), 0.0, **footage),
    ]


@pytest.fixture
def write(predictions, tmp_path):
    def write(name):
        path = tmp_path / name
        path.write_text(output_texts(predictions, {"a.mp4": path}, "model:a")[path])
        return path

    return write


def test_the_terminal_tells_what_was_not_read(predictions):
    lines = format_groundings([to_entry(prediction) for prediction in predictions]).splitlines()

    assert lines[1:4] == ["blue: not found in the part that could be read", NOTE, REMARK]
    assert lines[-1] == "." * 18 + "?" * 30 + "  blue"


def test_a_whole_video_has_neither_key(predictions):
    entry = to_entry(Prediction(predictions[0].sample, Status.ABSENT, "none", duration=8.0))

    assert entry.keys().isdisjoint({"unread", "remarks"})


def test_a_table_says_why_a_video_failed(predictions, tmp_path):
    failed = Prediction(predictions[0].sample, Status.FAILED, error="a.mp4 is empty.")
    path = tmp_path / "f.csv"

    text = output_texts([failed], {"a.mp4": path}, "model:a")[path]

    (row,) = csv.DictReader(text.splitlines())
    assert row["error"] == "a.mp4 is empty."


def test_json_lines_have_the_unread_footage_and_the_remarks(write):
    for line in write("f.jsonl").read_text().splitlines():
        assert json.loads(line)["unread"] == [[6, 16]]
        assert json.loads(line)["remarks"] == [REMARK]


def test_a_table_has_the_unread_footage_and_the_remarks(write):
    for row in csv.DictReader(write("f.csv").read_text().splitlines()):
        assert row["unread"] == "[[6, 16]]"
        assert row["remarks"] == REMARK


@pytest.mark.parametrize("name", ["f.csv", "f.jsonl"])
def test_a_miss_is_not_read_back_as_absent(name, write):
    samples = load_samples(write(name))

    assert [(sample.query, sample.absent) for sample in samples] == [
        ("red", False),
        ("blue", False),
    ]


def test_subtitles_begin_with_the_notes(write):
    first_cue = write("f.srt").read_text().partition("\n\n")[0]

    assert first_cue.splitlines()[2:] == [f"[{NOTE}]", f"[{REMARK}]"]


def test_a_clip_has_the_notes_as_its_comment(predictions, tmp_path):
    cut_clips(predictions, tmp_path / "clips", None)

    (clip,) = (tmp_path / "clips").glob("*.mp4")
    with av.open(str(clip)) as file:
        assert file.metadata["comment"] == f"{NOTE} {REMARK}"


def test_the_report_has_the_notes_beside_each_sample(predictions):
    for prediction in predictions:
        prediction.sample.spans = (Span(2, 4),)

    section = failure_section([Evaluation("a", "after", predictions, {})])

    assert section.partly_read_count == 1
    assert [row.notes for row in section.rows] == [[NOTE, REMARK]] * 2


def test_unread_footage_of_unknown_length_is_named_by_its_start():
    assert footage_notes([Span(8, 8)], [])[0].endswith("could not be read from 8.0 s on.")
