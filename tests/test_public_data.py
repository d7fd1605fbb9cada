"""Published annotations, predictions and video files against their published figures.

Their licences keep them out of the project. These tests look in $VIDEO_OPD_DATA, else ../shared/data,
and skip where it is absent.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from video_opd import load_samples, read_video
from video_opd.data.check import check
from video_opd.evaluation.formats import read_predictions
from video_opd.evaluation.score import score

DATA = Path(os.environ.get("VIDEO_OPD_DATA", Path(__file__).parents[2] / "shared" / "data"))
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data is absent")


@pytest.mark.parametrize(
    ("file", "form", "videos", "samples", "problems", "clips", "several_windows"),
    [
        ("charades_sta_test.txt", "charades-sta", 1334, 3720, 0, 0, 0),
        ("activitynet_val_2.json", "activitynet", 4885, 17031, 0, 0, 0),
        ("tacos_test.json", "tacos", 25, 4001, 0, 0, 0),
        ("qvhighlights_val.jsonl", "qvhighlights", 1519, 1550, 0, 0, 530),
        ("didemo_test.json", "didemo", 1037, 4021, 0, 0, 4021),
        ("time_r1_train.json", "time-r1", 2475, 2500, 0, 665, 0),
        ("tvgbench.json", "tvgbench", 462, 800, 11, 252, 0),
        ("tempcompass_multi_choice.json", "tempcompass", 410, 1580, 0, 0, 0),
        ("mvbench_action_sequence.json", "mvbench", 179, 200, 0, 200, 0),
        ("mvbench_episodic_reasoning.json", "mvbench", 166, 200, 0, 200, 0),
        ("videomme_test.parquet", "video-mme", 900, 2700, 0, 0, 0),
    ],
)
def test_published_annotations_have_their_published_counts(
    file, form, videos, samples, problems, clips, several_windows
):
    report, loaded = check(DATA / "annotations" / file), load_samples(DATA / "annotations" / file)
    assert (report["format"], report["videos"], len(loaded)) == (form, videos, samples)
    assert (report["labelled"], len(report["problems"])) == (samples - problems, problems)
    assert (sum(bool(s.clip) for s in loaded), sum(len(s.spans) > 1 for s in loaded)) == (
        clips,
        several_windows,
    )


@pytest.mark.parametrize(
    ("predictions", "labels", "official"),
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
def test_scores_are_the_official_ones(predictions, labels, official):
    result = score([DATA / "predictions" / predictions], DATA / "annotations" / labels)
    assert {name: round(result[name], 2) for name in official} == official


def test_a_set_for_generalized_retrieval_has_its_absent_queries():
    file = DATA / "annotations" / "soccer_gmr_val.jsonl"
    report = check(file)
    assert (report["videos"], report["labelled"], report["absent"]) == (127, 465, 210)
    assert sum(len(sample.spans) > 1 for sample in load_samples(file)) == 90


def test_geminis_vue_tr_figures_are_the_official_ones():
    result = score(
        [DATA / "predictions" / "gemini_vue_tr.json"], DATA / "annotations" / "vue_tr.json"
    )
    areas = {name: round(area, 2) for name, area in result["vue_tr"].items()}
    assert (result["samples"], areas) == (1598, {"precision": 39.31, "recall": 28.91, "iou": 15.19})


def test_the_option_matcher_agrees_with_tempcompass():
    path = DATA / "predictions" / "gemini_tempcompass_rated.json"
    theirs = [
        entry
        for video in json.loads(path.read_text()).values()
        for part in video.values()
        for entry in part
    ]
    pairs = list(zip(read_predictions(path).predictions, theirs, strict=True))
    by_rule = [(ours.score, entry["rating"]) for ours, entry in pairs if entry["match_success"]]
    assert (by_rule.count((1, 1)), by_rule.count((0, 0))) == (940, 1458 - 940)
    # A language model rated the rest. It once gave a point to "C" where the answer is A.
    assert [
        (p.option, p.sample.choice.correct) for p, entry in pairs if p.score != entry["rating"]
    ] == [(2, 0)]


@pytest.mark.parametrize(
    ("file", "size", "duration"),
    [
        ("av1_video.mkv", (360, 640), 5),
        ("edts.mp4", (480, 853), 9),
        ("frag-buck-bunny.mp4", (180, 320), 5),
        ("frames.webm", (1080, 1080), 3.333),
        ("h265_10bits.mp4", (200, 200), 1),
        ("h265_video.mp4", (128, 128), 1),
        ("hevc.ts", (1080, 1920), 5),
        ("sar_2x1.mp4", (360, 1280), 5),
        ("var_fps_video.mp4", (128, 128), 14.967),
        ("video_0.mov", (320, 568), 0.1),
        ("video_180.mov", (320, 568), 0.1),
        ("video_90.mov", (568, 320), 0.1),
    ],
)
def test_real_videos_have_their_size_and_times(file, size, duration, caplog):
    video = read_video(DATA / "videos" / "formats" / file)
    assert (video.frames.shape[1:3], video.duration) == (size, pytest.approx(duration, abs=0.002))
    assert video.times == pytest.approx(np.arange(0, duration, 0.5), abs=0.07)
    assert not caplog.text
    if duration > 2:  # seeking finds the frame that decoding from the start does
        assert np.array_equal(
            read_video(DATA / "videos" / "formats" / file, clip=(2, 3)).frames[0], video.frames[4]
        )
