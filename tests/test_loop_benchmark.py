"""The scores by which the benchmark of the loop compares searches."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.archive.loop_scores import HeldOut, average_precision, compare, mean_iou
from video_opd.data.samples import Sample
from video_opd.grounding.spans import Span
from video_opd.retrieval.hits import Hit

EVENTS = [Sample(video, "x", (Span(0, 4),), path=Path(video)) for video in "ab"]
HELD_OUT = HeldOut(EVENTS, {"a": "first", "b": "second", "c": "third"})
EVERY_GROUP_ONCE = np.ones((1, 3))

# The first and the last are right. The second finds the first one's event again.
HITS = [
    Hit("x", video, 0, end, score=0, best_time=0, duration=9)
    for video, end in [("a", 4), ("a", 3), ("c", 4), ("b", 2)]
]


def test_average_precision_counts_an_event_once():
    precision = average_precision(HITS, HELD_OUT, EVERY_GROUP_ONCE)

    assert precision == pytest.approx([(1 / 1 + 2 / 4) / 2])


def test_mean_iou_takes_the_best_ranked_hit_and_counts_no_hit_as_a_miss():
    assert mean_iou(HITS[:3], HELD_OUT, EVERY_GROUP_ONCE) == pytest.approx([(1 + 0) / 2])


def test_the_interval_of_a_lead_is_paired():
    scores = compare({"one": HITS, "same": HITS}, HELD_OUT, rivals=["one"])

    assert scores["same"]["miou"]["over one"] == "0.0 (0.0 to 0.0)"
