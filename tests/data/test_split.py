"""`split` divides data into three parts, with no video in two of them."""

import json
from pathlib import Path

import helpers
import pytest

import video_opd
from video_opd import load_samples, split
from video_opd.utils.errors import UserError

PARTS = ("train", "val", "test")


def make_rows(video_count):
    """Return two labelled rows for each video. Thirty people share the videos among them."""
    rows = []
    for number in range(video_count):
        for query in ("x", "y"):
            row = {"video": f"{number}.mp4", "query": query, "start": 1, "end": 2}
            rows.append(row | {"Person": f"p{number % 30}"})
    return rows


ROWS = make_rows(300)


def values_by_part(folder, column="video"):
    """Return the values that each part's file has in a column."""
    values = {}
    for part in PARTS:
        values[part] = {row[column] for row in helpers.read_rows(folder / f"{part}.jsonl")}
    return values


def test_no_video_is_in_two_parts(tmp_path):
    split(ROWS, tmp_path)

    sizes = [len(videos) for videos in values_by_part(tmp_path).values()]
    assert sum(sizes) == 300


def test_the_parts_have_about_their_shares_and_the_report_counts_them(cli, tmp_path):
    data = helpers.write_rows(tmp_path / "all.jsonl", ROWS)

    report = json.loads(cli("split", data, "--out", tmp_path / "a", "--val", 0.2, "--json").out)

    sizes = [len(videos) for videos in values_by_part(tmp_path / "a").values()]
    assert sizes == pytest.approx([210, 60, 30], abs=21)
    assert [report[part]["videos"] for part in PARTS] == sizes


def test_every_row_is_written_once_with_all_its_columns(tmp_path):
    report = split(ROWS, tmp_path)

    written = []
    for part in PARTS:
        for row in helpers.read_rows(Path(report[part]["out"])):
            written.append([row[column] for column in ROWS[0]])
    assert sorted(written) == sorted(list(row.values()) for row in ROWS)


def test_adding_and_reordering_rows_moves_no_video(tmp_path):
    split(ROWS[:200], tmp_path / "few")
    split(ROWS[::-1], tmp_path / "all")

    few_videos = values_by_part(tmp_path / "few")
    all_videos = values_by_part(tmp_path / "all")
    for part in PARTS:
        assert few_videos[part] < all_videos[part]


def test_another_seed_gives_other_parts(tmp_path):
    split(ROWS, tmp_path / "first", seed=0)
    split(ROWS, tmp_path / "second", seed=1)

    first = values_by_part(tmp_path / "first")
    second = values_by_part(tmp_path / "second")
    for part in PARTS:
        assert first[part] != second[part]


def test_unlabelled_videos_go_to_training(tmp_path):
    unlabelled = [{"video": f"unlabelled {number}.mp4", "query": "x"} for number in range(99)]

    report = split(ROWS[:20] + unlabelled, tmp_path)

    counts = [report[part]["samples"] - report[part]["labelled"] for part in PARTS]
    assert counts == [99, 0, 0]


def test_by_a_column_no_value_is_in_two_parts(tmp_path):
    split(ROWS, tmp_path, by="Person")

    sizes = [len(people) for people in values_by_part(tmp_path, "Person").values()]
    assert sum(sizes) == 30


def test_by_a_column_that_the_rows_lack_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"600 of 600 samples .* have no 'site'"):
        split(ROWS, tmp_path, by="site")


@pytest.mark.parametrize("by", [None, "Source", "ID"])
def test_columns_that_are_named_like_ours_are_read_back(by, tmp_path):
    rows = []
    expected = []
    for number in range(9):
        row = {"Video": "x", "Video file": f"{number}.mp4", "Query": "y"}
        rows.append(row | {"Source": number, "ID": number, "Query ID": 1})
        expected.append((f"{number}.mp4", str(number)))

    report = split(rows, tmp_path, by=by)

    samples = load_samples([report[part]["out"] for part in PARTS])
    assert sorted((sample.video, sample.source) for sample in samples) == expected


def rows_with_three_names(folder, stems):
    """Make an empty video for each stem, and return rows that call each by three names."""
    (folder / "v").mkdir()
    rows = []
    for stem in stems:
        (folder / "v" / f"{stem}.mp4").touch()
        for name in (stem, f"v/{stem}.mp4", f"{stem}.mp4"):
            rows.append({"video": name, "query": "x"})
    return rows


def test_three_videos_fill_the_three_parts_whatever_the_rows_call_them(tmp_path):
    rows = rows_with_three_names(tmp_path, "abc")

    report = split(rows, tmp_path / "out", videos=tmp_path)

    for part in PARTS:
        paths = {sample.path for sample in load_samples(report[part]["out"])}
        assert len(paths) == 1


def test_two_videos_are_too_few_for_three_parts(tmp_path):
    rows = rows_with_three_names(tmp_path, "ab")

    with pytest.raises(UserError, match="3 parts need as many videos, and there are 2"):
        split(rows, tmp_path / "out", videos=tmp_path)


def test_it_replaces_its_own_files(tmp_path):
    split(ROWS[:100], tmp_path)
    split(ROWS, tmp_path)

    sizes = [len(videos) for videos in values_by_part(tmp_path).values()]
    assert sum(sizes) == 300


def test_it_does_not_replace_its_input(tmp_path):
    split(ROWS, tmp_path)

    with pytest.raises(UserError, match="would replace the input"):
        split(tmp_path / "train.jsonl", tmp_path)


def test_it_does_not_replace_a_file_that_the_user_changed(tmp_path):
    split(ROWS, tmp_path)
    (tmp_path / "val.jsonl").write_text("mine")

    with pytest.raises(UserError, match="not ours to replace"):
        split(ROWS, tmp_path)


def test_a_share_in_percent_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"shares such as 0\.1"):
        split(ROWS, tmp_path, val=10)


def half_labelled_rows(demo):
    """Return the rows of the demo's four test videos, with labels for the first two alone."""
    rows = helpers.read_rows(demo.test)
    unlabelled = [{"video": row["video"], "query": row["query"]} for row in rows[8:]]
    return rows[:8] + unlabelled


def train_one_step(demo, out, **settings):
    rows = half_labelled_rows(demo)
    return video_opd.train(
        student=demo.student,
        method="sft",
        data=rows,
        videos=demo.folder,
        steps=1,
        out=out,
        **settings,
    )


def test_train_holds_out_a_labelled_video_by_itself(demo, tmp_path, caplog):
    summary = train_one_step(demo, tmp_path, val_share=0.1)

    validated_rows = helpers.read_rows(tmp_path / "validation" / "before.jsonl")
    (held_out_video,) = {row["video"] for row in validated_rows}
    assert held_out_video in {row["video"] for row in half_labelled_rows(demo)[:8]}
    assert "miou" in summary["best"]
    assert helpers.metrics(tmp_path, "videos") == [1]
    assert "share videos" not in caplog.text


def test_train_warns_of_a_validation_video_that_is_a_copy_of_a_training_one(demo, tmp_path, caplog):
    duplicate = tmp_path / "copy.mp4"
    duplicate.write_bytes(demo.video.read_bytes())
    val_row = half_labelled_rows(demo)[0] | {"video": duplicate}

    train_one_step(demo, tmp_path / "run", val_data=[val_row])

    assert "share videos" in caplog.text
    assert "copy.mp4" in caplog.text
