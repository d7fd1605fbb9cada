import json
from itertools import pairwise
from pathlib import Path

import helpers
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import load_samples, read_video
from video_opd.data.filters import tile_windows, window_samples, with_negatives
from video_opd.data.samples import Sample
from video_opd.grounding.sets import merge_spans
from video_opd.grounding.spans import Span
from video_opd.video.clip_ref import ClipRef
from video_opd.video.decoding import FramePlan, open_clip
from video_opd.video.stream import Grid, Stream


@pytest.mark.parametrize("none", ["none,", "None,none", "N/A,N/A", "[],", "n/a,"])
def test_absent_is_a_label_and_an_empty_cell_is_not(none, cli, tmp_path):
    (file := tmp_path / "a.csv").write_text(f"video,query,start,end\na,x,1,2\na,y,{none}\na,z,,\n")
    assert [(s.absent, s.labelled) for s in load_samples(file)] == [
        (False, True),
        (True, True),
        (False, False),
    ]
    result = json.loads(cli("check", file, "--json").out)
    assert [result[name] for name in ("labelled", "absent", "unlabelled", "problems")] == [
        2,
        1,
        1,
        [],
    ]


def test_an_empty_list_and_a_window_of_zeros_are_absent(tmp_path):
    rows = [
        {"video": "a", "query": "x", "spans": spans}
        for spans in ([[1, 2], [5, 6]], [], [[0, 0]], None)
    ]
    samples = load_samples(helpers.write_rows(tmp_path / "a.jsonl", rows))
    assert [(len(s.spans), s.absent, s.problem) for s in samples] == [
        (2, False, None),
        *[(0, True, None)] * 2,
        (0, False, None),
    ]


def test_rows_of_one_query_are_joined_or_else_get_a_remark(cli, tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "video,query,start,end\na,A dog,1,2\nb,a dog,1,2\na,a dog.,5,6\n"
    )
    (problem,) = json.loads(cli("check", file, "--no-join-rows", "--json").out)["problems"]
    assert (problem["line"], problem["kept"]) == (4, True) and "line 2" in problem["message"]
    result = json.loads(cli("check", file, "--json").out)
    assert (result["samples"], result["problems"]) == (2, [])


@given(st.floats(0.1, 500), st.floats(1, 60))
def test_tiles_have_the_windows_length_and_cover_the_video(duration, window):
    spans = tile_windows(duration, window)
    assert spans == [(0, duration)] or all(
        span.length == pytest.approx(window, abs=1e-5) for span in spans
    )
    assert spans[0].start == 0 and spans[-1].end == pytest.approx(duration, abs=1e-4)
    assert all(one.start < other.start <= one.end + 1e-5 for one, other in pairwise(spans))


@given(
    st.sets(st.integers(0, 80), min_size=2, max_size=10).map(sorted),
    st.sampled_from([None, Span(100, 180)]),
)
def test_windows_hold_all_of_a_label_in_their_own_time_and_no_more_empty_ones_than_others(
    times, clip
):
    sample = Sample("a", "x", tuple(map(Span, times[::2], times[1::2])), clip)
    cut = window_samples([sample], 8, {sample.clip_id: 80})
    back = merge_spans(
        [span.shifted(s.clip.start - (clip.start if clip else 0)) for s in cut for span in s.spans]
    )
    assert tuple(back) == sample.spans and all(s.absent != bool(s.spans) for s in cut)
    assert min(1, 10 - sum(not s.absent for s in cut)) <= sum(s.absent for s in cut) <= len(cut) / 2


def test_a_sliver_at_a_windows_edge_is_neither_there_nor_absent():
    cut = window_samples([Sample("a", "x", (Span(5, 8.2),)), Sample("a", "y")], 8, {"a": 16})
    assert [(s.query, s.clip.start, s.spans, s.absent) for s in cut] == [
        ("x", 0, ((5, 8),), False),
        ("y", 0, (), False),
        ("y", 8, (), False),
    ]


def test_negatives_are_other_videos_queries_and_are_called_guesses(caplog):
    samples = [
        Sample(video, query, (Span(0, 1),)) for video, query in ["ax", "ay", "bX", "bz", "cw"]
    ]
    guessed = with_negatives(samples, 5)[5:]
    assert sorted(s.video + s.query.lower() for s in guessed) == [
        "aw",
        "az",
        "bw",
        "by",
        "cx",
        "cy",
        "cz",
    ]
    assert all(s.absent and s.labelled_by == "guess" for s in guessed) and "guesses" in caplog.text
    assert len(with_negatives(samples, 1)) == 10


@pytest.mark.parametrize("since", [0, 13])
def test_a_streams_windows_are_the_clips_that_they_stand_for(since, footage):
    source = open_clip(ClipRef(Path(footage.a)))
    grid = Grid.of(
        source, 8, lambda length, size: FramePlan(tuple(np.arange(0, length, 0.5)), size)
    )
    stream = Stream(source, [grid], since, held=16)
    for first in (30, 38, 33, grid.last):
        window, clip = stream.window(grid, first), read_video(footage.a, clip=grid.span(first))
        assert (window.times, window.duration) == (clip.times, 8) and np.array_equal(
            window.frames, clip.frames
        )
        assert len(stream._frames[grid]) <= 34


def test_a_correction_that_leaves_two_labels_in_a_row_is_a_problem(tmp_path):
    (file := tmp_path / "a.csv").write_text(
        'video,query,start,end,spans,labelled_by\na,x,5,8,none,\na,y,,,"[[1,2]]",\n'
    )
    both, one = load_samples(file)
    assert "empty one or the other" in both.problem and one.spans == (Span(1, 2),)
