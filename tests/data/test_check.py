"""`check` tells what an annotation file holds, and lists each problem with its line."""

import json

import helpers
import pytest

from video_opd import check

TABLE = """video,query,start,end,duration
good,fine,1,2,4
good,reversed,3,2,4
good,ends late,1,9,4
good,unlabelled,,,4
longer,x,1,2,30
absent,x,1,2,
broken,x,1,2,
twice,x,1,2,
"""

# A part of the message about each faulty line of that table.
PROBLEM_OF_LINE = {
    3: "not before its end",
    4: "ends at 9 s, after the end of good at 4.0 s (kept)",
    6: "is 4.0 s long, and the file says 30.0 s (kept)",
    7: "not found",
    8: "not a video",
    9: "could be",
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Return the table's file, which has its videos beside it."""
    folder = tmp_path_factory.mktemp("check")
    for name in ("good.mp4", "longer.mp4", "twice.mp4", "twice.mkv"):
        helpers.steady(folder / name, seconds=4, rate=5)
    (folder / "broken.mp4").touch()

    path = folder / "a.csv"
    path.write_text(TABLE)
    return path


@pytest.fixture
def repeated_query(tmp_path):
    """Return a table whose lines 2 and 4 have one video, and one query typed in two ways."""
    path = tmp_path / "a.csv"
    path.write_text("video,query,start,end\na,A dog,1,2\nb,a dog,1,2\na,a dog.,5,6\n")
    return path


def test_it_counts_the_videos_and_the_samples(cli, table):
    report = json.loads(cli("check", table, "--json").out)

    assert report["format"] == "csv"
    assert report["videos"] == 5
    assert report["total"] == 8
    assert report["samples"] == 7
    assert report["labelled"] == 6


def test_without_videos_only_the_rows_are_checked(table):
    (problem,) = check(table)["problems"]

    assert problem["line"] == 3


def test_with_videos_each_problem_is_listed_with_its_line(cli, table):
    output = cli("check", table, "--videos", table.parent).out

    listed = [text for text in output.splitlines() if text.startswith("a.csv")]
    for text, (line, message) in zip(listed, PROBLEM_OF_LINE.items(), strict=True):
        assert text.startswith(f"a.csv, line {line}: ")
        assert message in text


def test_problems_make_samples_unusable_and_do_not_fail_the_command(cli, table):
    result = cli("check", table, "--videos", table.parent)

    assert result.code == 0
    assert "usable     4" in result.out


def test_a_video_under_two_names_counts_once(table):
    label = {"query": "x", "start": 1, "end": 2}
    rows = [label | {"video": "good"}, label | {"video": "good.mp4"}]

    assert check(rows, table.parent)["videos"] == 1


def test_a_joined_label_is_unsure_if_one_of_its_rows_is(table):
    label = {"query": "x", "start": 1, "end": 2, "labelled_by": "model:m"}
    rows = [
        label | {"video": "good", "confidence": 0.2},
        label | {"video": "good.mp4", "confidence": 0.9},
        label | {"video": "longer", "confidence": 0.9},
    ]

    assert check(rows, table.parent)["unsure"] == 1


def test_absent_and_unlabelled_samples_are_counted_apart(cli, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("video,query,start,end\na,x,1,2\na,y,none,\na,z,,\n")

    report = json.loads(cli("check", path, "--json").out)

    assert report["labelled"] == 2
    assert report["absent"] == 1
    assert report["unlabelled"] == 1
    assert report["problems"] == []


def test_the_rows_of_one_query_are_joined(repeated_query):
    report = check(repeated_query)

    assert report["samples"] == 2
    assert report["problems"] == []


def test_the_rows_of_one_query_get_a_remark_if_they_are_kept_apart(cli, repeated_query):
    report = json.loads(cli("check", repeated_query, "--no-join-rows", "--json").out)

    (problem,) = report["problems"]
    assert problem["line"] == 4
    assert problem["kept"]
    assert "line 2" in problem["message"]


def test_join_rows_can_be_given_by_position(repeated_query):
    assert check(repeated_query, None, False)["samples"] == 3
