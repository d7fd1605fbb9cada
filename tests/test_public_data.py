"""Published annotations, predictions and video files give their published figures.

Their licences keep them out of the project. These tests look in $VIDEO_OPD_DATA, or else in
../shared/data, and are skipped where that is absent.
"""

import functools
import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from video_opd import load_samples, read_video
from video_opd.data.check import check
from video_opd.evaluation.formats import read_predictions
from video_opd.evaluation.score import score

DATA = Path(os.environ.get("VIDEO_OPD_DATA", Path(__file__).parents[2] / "shared" / "data"))
ANNOTATIONS = DATA / "annotations"
PREDICTIONS = DATA / "predictions"
VIDEOS = DATA / "videos" / "formats"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data is absent")


# Annotations


@dataclass(frozen=True)
class PublishedSet:
    """An annotation file, with its published counts."""

    file: str
    format: str
    videos: int
    samples: int
    problems: int = 0
    clips: int = 0  # samples about a part of their video
    multi_span: int = 0  # samples with more than one span


PUBLISHED_SETS = [
    PublishedSet("charades_sta_test.txt", "charades-sta", videos=1334, samples=3720),
    PublishedSet("activitynet_val_2.json", "activitynet", videos=4885, samples=17031),
    PublishedSet("tacos_test.json", "tacos", videos=25, samples=4001),
    PublishedSet(
        "qvhighlights_val.jsonl", "qvhighlights", videos=1519, samples=1550, multi_span=530
    ),
    PublishedSet("didemo_test.json", "didemo", videos=1037, samples=4021, multi_span=4021),
    PublishedSet("time_r1_train.json", "time-r1", videos=2475, samples=2500, clips=665),
    PublishedSet("tvgbench.json", "tvgbench", videos=462, samples=800, problems=11, clips=252),
    PublishedSet("tempcompass_multi_choice.json", "tempcompass", videos=410, samples=1580),
    PublishedSet("mvbench_action_sequence.json", "mvbench", videos=179, samples=200, clips=200),
    PublishedSet("mvbench_episodic_reasoning.json", "mvbench", videos=166, samples=200, clips=200),
    PublishedSet("videomme_test.parquet", "video-mme", videos=900, samples=2700),
]

each_published_set = pytest.mark.parametrize(
    "published", PUBLISHED_SETS, ids=lambda published: published.file
)


def count_multi_span(samples):
    return sum(len(sample.spans) > 1 for sample in samples)


@each_published_set
def test_check_reports_the_published_counts(published):
    report = check(ANNOTATIONS / published.file)

    assert report["format"] == published.format
    assert report["videos"] == published.videos
    assert report["labelled"] == published.samples - published.problems
    assert len(report["problems"]) == published.problems


@each_published_set
def test_loading_gives_the_published_counts(published):
    samples = load_samples(ANNOTATIONS / published.file)

    assert len(samples) == published.samples
    assert sum(sample.clip is not None for sample in samples) == published.clips
    assert count_multi_span(samples) == published.multi_span


def test_a_set_for_generalized_retrieval_has_its_absent_queries():
    report = check(ANNOTATIONS / "soccer_gmr_val.jsonl")

    assert report["videos"] == 127
    assert report["labelled"] == 465
    assert report["absent"] == 210


def test_a_set_for_generalized_retrieval_has_its_repeated_events():
    samples = load_samples(ANNOTATIONS / "soccer_gmr_val.jsonl")

    assert count_multi_span(samples) == 90


# Predictions


@pytest.mark.parametrize(
    ("predictions", "labels", "official_scores"),
    [
        (
            "moment_detr_qvhighlights_val.jsonl",
            "qvhighlights_val.jsonl",
            {"r@0.5": 53.94, "r@0.7": 34.84, "map": 32.2},
        ),
        (
            "timechat_charades_test.json",
            "charades_sta_test.txt",
            {"r@0.3": 48.28, "r@0.5": 29.62, "r@0.7": 13.25},
        ),
    ],
)
def test_scores_are_the_official_ones(predictions, labels, official_scores):
    scores = score([PREDICTIONS / predictions], ANNOTATIONS / labels)

    assert {name: round(scores[name], 2) for name in official_scores} == official_scores


def test_geminis_vue_tr_figures_are_the_official_ones():
    scores = score([PREDICTIONS / "gemini_vue_tr.json"], ANNOTATIONS / "vue_tr.json")

    areas = {name: round(area, 2) for name, area in scores["vue_tr"].items()}
    assert areas == {"precision": 39.31, "recall": 28.91, "iou": 15.19}
    assert scores["samples"] == 1598


@pytest.fixture(scope="module")
def rated_answers():
    """Return each of Gemini's TempCompass answers as our prediction, and as the set's entry."""
    path = PREDICTIONS / "gemini_tempcompass_rated.json"

    entries = []
    for entries_by_aspect in json.loads(path.read_text()).values():
        for aspect_entries in entries_by_aspect.values():
            entries += aspect_entries
    return list(zip(read_predictions(path).predictions, entries, strict=True))


def test_the_option_matcher_agrees_with_each_rating_that_tempcompass_made_by_rule(rated_answers):
    outcomes = Counter()
    for prediction, entry in rated_answers:
        if entry["match_success"]:
            outcomes[prediction.score, entry["rating"]] += 1

    # Their rules rated 1,458 answers, and 940 of them as right.
    assert outcomes == {(1, 1): 940, (0, 0): 1458 - 940}


def test_the_option_matcher_differs_from_tempcompass_only_where_its_judge_erred(rated_answers):
    disputed = []
    for prediction, entry in rated_answers:
        if prediction.score != entry["rating"]:
            disputed.append((prediction.option, prediction.sample.choice.correct))

    # A language model rated what the rules could not. It once gave "C" a point where A is right.
    assert disputed == [(2, 0)]


# Videos

# Each file's (height, width) as it is displayed, and its duration in seconds.
REAL_VIDEOS = {
    "av1_video.mkv": ((360, 640), 5),
    "edts.mp4": ((480, 853), 9),
    "frag-buck-bunny.mp4": ((180, 320), 5),
    "frames.webm": ((1080, 1080), 3.333),
    "h265_10bits.mp4": ((200, 200), 1),
    "h265_video.mp4": ((128, 128), 1),
    "hevc.ts": ((1080, 1920), 5),
    "sar_2x1.mp4": ((360, 1280), 5),
    "var_fps_video.mp4": ((128, 128), 14.967),
    "video_0.mov": ((320, 568), 0.1),
    "video_180.mov": ((320, 568), 0.1),
    "video_90.mov": ((568, 320), 0.1),
}
LONGER_THAN_2_S = [file for file, (_, duration) in REAL_VIDEOS.items() if duration > 2]


@pytest.fixture(scope="module")
def read_whole_video():
    """Return a function that decodes a file, and keeps the video for the next test that asks."""
    return functools.cache(lambda file: read_video(VIDEOS / file))


@pytest.mark.parametrize("file", REAL_VIDEOS)
def test_a_real_video_has_its_size_and_times_and_logs_nothing(file, read_whole_video, caplog):
    size, duration = REAL_VIDEOS[file]

    video = read_whole_video(file)

    assert video.frames.shape[1:3] == size
    assert video.duration == pytest.approx(duration, abs=0.002)
    assert video.times == pytest.approx(np.arange(0, duration, 0.5), abs=0.07)
    assert not caplog.text


@pytest.mark.parametrize("file", LONGER_THAN_2_S)
def test_seeking_finds_the_frame_that_decoding_from_the_start_does(file, read_whole_video):
    clip = read_video(VIDEOS / file, clip=(2, 3))

    # At two frames a second, frame 4 is the one at 2 s.
    assert np.array_equal(clip.frames[0], read_whole_video(file).frames[4])
