"""Times that the videos show to be no seconds are refused, and a single late label is not."""

import helpers
import pytest

from video_opd import check, load_samples
from video_opd.utils.errors import UserError

MISFITS = {
    "milliseconds": [(1000, 2500), (3000, 4000)],
    "frames": [(25, 75), (100, 150)],
    "timecodes that begin at one hour": [("1:00:01", "1:00:03"), ("1:00:04", "1:00:05")],
    "shares of the video": [(0.1, 0.3), (0.4, 0.5), (0.6, 0.9)],
}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Return a folder with a.mp4, which lasts 8 s."""
    folder = tmp_path_factory.mktemp("videos")
    helpers.steady(folder / "a.mp4", 8, 1)
    return folder


def rows_of(spans):
    return [{"video": "a.mp4", "query": "x", "start": start, "end": end} for start, end in spans]


@pytest.mark.parametrize("name", MISFITS)
def test_times_that_are_no_seconds_are_refused(name, videos):
    with pytest.raises(UserError, match=r"line 1, .* though a\.mp4 lasts 8\.0 s"):
        load_samples(rows_of(MISFITS[name]), videos)


def test_check_lists_times_that_are_no_seconds(videos):
    report = check(rows_of(MISFITS["milliseconds"]), videos)

    assert "start_ms=NAME" in report["problems"][0]["message"]


def test_naming_the_unit_reads_the_file(videos):
    samples = load_samples(
        rows_of(MISFITS["milliseconds"]), videos, columns="start_ms=start,end_ms=end"
    )

    assert samples[0].spans == ((1, 2.5),)


def test_one_mistyped_time_does_not_cost_the_file(videos):
    assert len(load_samples(rows_of([(1, 2), (3, 400)]), videos)) == 2
