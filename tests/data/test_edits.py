"""A label file is read as the person who edited it meant, and as it was written if nobody did."""

import json

import helpers
import pytest
from label_files import MODEL, Row, make_videos, read_table, trained_on, write_labels, write_table

from video_opd import load_samples, split
from video_opd.utils.errors import UserError

UNSURE = Row("red", ((24.5, 28.2),), 0.1, window=(24, 32))
SURE = Row("blue", ((1.25, 3.75),), 0.9, video="b.mp4")


@pytest.fixture
def videos(tmp_path):
    return make_videos(tmp_path)


@pytest.fixture
def table(videos, tmp_path):
    """Return a function that writes a table, types cells into its first row, and returns it."""

    def table(*rows, columns=None, **typed):
        (path,) = write_labels(tmp_path / "out" / "labels.csv", videos, rows or [UNSURE, SURE])
        first, *others = read_table(path)
        write_table(path, [first | typed, *others], columns)
        return path

    return table


def test_a_table_holds_the_players_times(table):
    row = read_table(table())[0]

    assert (row["start"], row["end"]) == ("24.5", "28.2")


def test_a_corrected_time_is_trained_on_in_its_window(table):
    sample = trained_on(table(start=25, end=28))[0]

    assert sample.clip == (24, 32)
    assert sample.spans == ((1, 4),)
    assert not sample.by_model


def test_one_time_typed_as_its_own_rounding_is_a_correction(table):
    assert not load_samples(table(end=28))[0].by_model


def test_a_correction_shows_with_only_the_familiar_columns_left(table):
    path = table(start=26, columns=["video", "query", "start", "end", "confidence", "labelled_by"])

    assert [sample.labelled_by for sample in load_samples(path)] == ["", MODEL]


def test_rounding_one_column_alone_corrects_nothing(table):
    path = table()
    write_table(path, [row | {"end": round(float(row["end"]))} for row in read_table(path)])

    assert [sample.by_model for sample in load_samples(path)] == [True, True]


def test_a_time_typed_into_a_rounded_column_leaves_the_other_rows_the_models(table):
    path = table(start=26.25, end=28)
    first, second = read_table(path)
    write_table(path, [first, second | {"start": 1, "end": 4}])

    assert [sample.by_model for sample in load_samples(path)] == [False, True]


@pytest.mark.parametrize(("start", "end", "clip"), [(22, 27, (22, 32)), (50, 55, None)])
def test_the_window_gives_way_to_a_label_outside_it(start, end, clip, table):
    assert load_samples(table(start=start, end=end))[0].clip == clip


def test_a_deleted_column_of_spans_loses_no_label(table):
    several = Row("red", ((1, 2), (5, 6)), 0.7)
    path = table(several, columns=["video", "query", "start", "end", "labelled_by"])

    assert trained_on(path)[0].spans == several.spans


def test_spans_typed_beside_the_times_that_we_wrote_are_the_label(table):
    assert load_samples(table(spans="25-26; 30-31"))[0].spans == ((1, 2), (6, 7))


def test_a_row_with_both_of_its_labels_changed_is_a_problem(table):
    assert "empty one or the other" in load_samples(table(spans="25-26", start=27))[0].problem


def test_an_emptied_labeller_accepts_the_label(table):
    assert trained_on(table(labelled_by=""))[0].query == "red"


def test_a_persons_none_overrules_the_models_row(table):
    path = table(SURE)
    (row,) = read_table(path)
    write_table(path, [row, {"video": "b.mp4", "query": "blue", "start": "none"}])

    assert [sample.absent for sample in trained_on(path)] == [True]


@pytest.mark.parametrize("name", ["b.mp4", "b", "day/a.mp4", "0012.mp4"])
def test_the_video_cell_decides(name, table, videos):
    sample = trained_on(table(video=name))[0]

    assert sample.path == (videos / name).with_suffix(".mp4")


def test_with_no_paths_left_a_namesake_in_another_folder_is_a_correction(table, videos):
    rows = [Row("red", ((1, 2),), 0.1, video="day/a.mp4"), Row("blue", ((1, 2),), 0.9)]
    path = table(*rows, video="a.mp4", columns=["video", "query", "start", "end", "labelled_by"])

    assert [sample.by_model for sample in load_samples(path, videos)] == [False, True]


def test_non_breaking_spaces_in_a_stamp_hide_no_correction(table):
    path = table(start=26)
    path.write_text(path.read_text().replace(" ", "\N{NO-BREAK SPACE}"))

    assert [sample.labelled_by for sample in load_samples(path)] == ["", MODEL]


def test_a_confidence_may_have_wide_digits(table):
    path = table(confidence="\N{FULLWIDTH DIGIT ONE}")

    assert load_samples(path)[0].confidence == 1


def test_corrections_in_elan_are_not_passed_over_for_a_table_in_their_folder(table, videos):
    folder = table().parent
    write_labels(folder / "labels.eaf", videos, [Row("red", ((25, 28),), window=(24, 32))])

    with pytest.raises(UserError, match=r"labels\.eaf has labels that the tables"):
        load_samples(folder)


def test_a_misspelt_video_does_not_fall_back_to_the_old_one(table):
    assert load_samples(table(video="nowhere.mp4"))[0].path is None


def test_a_moved_folder_makes_no_label_a_persons(table, videos, tmp_path):
    path = table()
    moved = videos.rename(tmp_path / "moved")
    path.write_text(path.read_text().replace(str(videos), str(moved)))

    assert [sample.by_model for sample in load_samples(path)] == [True, True]


def test_in_a_users_own_table_the_path_still_decides(videos, tmp_path):
    row = {"video": "My film", "video_path": "videos/b.mp4", "query": "x", "labelled_by": "Ann"}

    (sample,) = load_samples(helpers.write_rows(tmp_path / "mine.jsonl", [row]))

    assert sample.path == videos / "b.mp4"


@pytest.mark.parametrize(("cell", "confidence"), [("0%", 0), ("97,5 %", 0.975), ("", 0.1)])
def test_a_confidence_is_read_in_any_number_format(cell, confidence, table):
    assert load_samples(table(confidence=cell))[0].confidence == confidence


@pytest.mark.parametrize("cell", ["high", "969", "-", "#REF!", "-0.2"])
def test_an_unreadable_confidence_is_a_problem(cell, table):
    assert "not a number from 0 to 1" in load_samples(table(confidence=cell))[0].problem


def test_a_corrected_row_needs_no_confidence(table):
    assert load_samples(table(start=26, confidence="checked"))[0].problem is None


def test_a_row_with_clip_start_counts_from_its_clip_and_stays_the_models(videos, tmp_path):
    row = {"format_version": 1, "video": "a.mp4", "query": "x", "start": 4.0, "end": 8.0}
    row |= {"confidence": 0.969, "clip_start": 12.0, "clip_end": 20.0, "labelled_by": MODEL}
    row["video_path"] = str(videos / "a.mp4")

    (sample,) = load_samples(helpers.write_rows(tmp_path / "labels.jsonl", [row]))

    assert sample.video == row["video_path"]
    assert sample.label_in_video == ((16, 20),)
    assert sample.confidence == 0.969


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.eaf", "a.json"])
def test_unread_footage_is_marked_and_never_called_absent(name, videos, tmp_path):
    paths = write_labels(tmp_path / name, videos, [Row("red", (), 1.0, unread=((40, 60),))])

    (sample,) = load_samples(paths)

    assert sample.unread == ((40, 60),)
    assert not sample.labelled


def test_split_keeps_corrections_and_unread_footage(table, tmp_path):
    partly_read = Row("green", ((1, 2),), 1.0, video="0012.mp4", unread=((40, 60),))
    split(table(UNSURE, SURE, partly_read, start=26), tmp_path / "parts")

    parts = [tmp_path / "parts" / f"{part}.jsonl" for part in ("train", "val", "test")]
    samples = {sample.query: sample for sample in trained_on(parts)}

    assert samples["red"].label_in_video == ((26, 28.2),)
    assert samples["green"].unread == ((40, 60),)


MIXED = [
    UNSURE,
    Row("green", ((2.013, 5.5),)),
    Row("blue", (), 0.8),
    Row("white", (), window=(8, 16)),
]


def described(data):
    return sorted(
        (sample.query, sample.label_in_video, sample.clip, sample.labelled_by, sample.confidence)
        for sample in load_samples(data)
    )


@pytest.mark.parametrize("name", ["a.eaf", "a.json"])
def test_a_timeline_keeps_labellers_windows_and_absence(name, videos, tmp_path):
    rows = write_labels(tmp_path / "a.jsonl", videos, MIXED)

    assert described(write_labels(tmp_path / name, videos, MIXED)) == described(rows)


@pytest.mark.parametrize(
    "export",
    [
        {"annotations": [], "predictions": [7]},
        {"annotations": [{"was_cancelled": True, "result": []}]},
        {"predictions": [{"model_version": "another", "result": []}]},
    ],
)
def test_a_task_that_nobody_submitted_comes_back_as_written(export, videos, tmp_path):
    (path,) = write_labels(tmp_path / "a.json", videos, MIXED)
    as_written = described(path)

    (task,) = json.loads(path.read_text())
    path.write_text(json.dumps([task | export]))

    assert described(path) == as_written


def test_label_studios_short_export_has_the_submitted_labels(videos, tmp_path):
    (path,) = write_labels(tmp_path / "a.json", videos, MIXED)
    (task,) = json.loads(path.read_text())

    regions = [region["value"] for region in task["predictions"][0]["result"]]
    path.write_text(json.dumps([task["data"] | {"moments": regions, "annotation_id": 1}]))

    assert [sample.by_model for sample in trained_on(path)] == [False] * 4


def test_in_label_studio_the_video_decides_too(videos, tmp_path):
    (path,) = write_labels(tmp_path / "a.json", videos, [UNSURE])
    (task,) = json.loads(path.read_text())

    task["data"]["video"] = task["data"]["video"].replace("a.mp4", "b.mp4")
    path.write_text(json.dumps([task]))

    assert trained_on(path)[0].path == videos / "b.mp4"
