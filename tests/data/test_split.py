"""`split` divides data into three parts, with no video in two of them."""

import json
import shutil
from pathlib import Path

import helpers
import pytest
from data.small_videos import labelled_row, parts_in, write_videos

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


# Groups

# The benchmarks on real footage depend on these, for the values 0 to 11 and p0 to p11.
PARTS_OF_NUMBERS = "test train val test val test val val train test train val"
PARTS_OF_TEXTS = "val train test test test test val test train test train train"


@pytest.mark.parametrize(
    "spellings",
    [
        lambda number: (number, float(number)),
        lambda number: (f"{number}", f"{number}.0"),
        lambda number: (f"{number:03}", number),
        lambda number: (f"P {number}", f" p  {number} "),
        lambda number: (f"p {number}", f"p{number}"),
        lambda number: (f"Jos\u00e9 {number}", f"Jose\u0301 {number}"),
    ],
    ids=["number", "text", "zeros", "case", "spaces", "accents"],
)
def test_two_spellings_of_a_value_are_one_group(spellings, tmp_path):
    rows = []
    for number in range(40):
        for side, person in zip("ab", spellings(number), strict=True):
            rows.append(labelled_row(f"{number}{side}.mp4", person=person))

    split(rows, tmp_path, val=0.3, test=0.3, by="person")

    part_of = parts_in(tmp_path)
    for number in range(40):
        assert part_of[f"{number}a.mp4"] == part_of[f"{number}b.mp4"]


@pytest.mark.parametrize(
    ("group", "expected"),
    [(str, PARTS_OF_NUMBERS), (float, PARTS_OF_NUMBERS), ("p{}".format, PARTS_OF_TEXTS)],
)
def test_the_part_of_a_plain_value_never_changes(group, expected, tmp_path):
    rows = [labelled_row(f"{number}.mp4", group=group(number)) for number in range(12)]

    split(rows, tmp_path, val=0.3, test=0.3, by="group")

    part_of = parts_in(tmp_path)
    assert " ".join(part_of[row["video"]] for row in rows) == expected


def test_a_video_with_two_values_joins_their_groups(tmp_path):
    rows = [labelled_row(f"{number}.mp4", person=number) for number in range(40)]
    for number in range(0, 40, 2):
        rows.append(labelled_row(f"{number}.mp4", person=number + 1))

    split(rows, tmp_path, val=0.3, test=0.3, by="person")

    part_of = parts_in(tmp_path)
    for number in range(0, 40, 2):
        assert part_of[f"{number}.mp4"] == part_of[f"{number + 1}.mp4"]


# Videos on disk


@pytest.fixture
def videos(tmp_path):
    return tmp_path / "videos"


@pytest.fixture
def rows(videos):
    """Return a labelled row for each of twelve videos, each of another person."""
    names = write_videos(videos, 12)
    return [labelled_row(name, person=name) for name in names]


@pytest.fixture
def split_into(videos, tmp_path):
    """Return a function that splits data into a folder, and gives each video's part."""

    def split_into(name, data, **settings):
        settings = {"val": 0.3, "test": 0.3, "videos": videos} | settings
        split(data, tmp_path / name, **settings)
        return parts_in(tmp_path / name)

    return split_into


def copies_of(rows, videos):
    """Copy each row's video, and return a row for each copy, of yet another person."""
    copies = []
    for row in rows:
        name = f"copy of {row['video']}"
        shutil.copy(videos / row["video"], videos / name)
        copies.append(labelled_row(name, person=name))
    return copies


@pytest.mark.parametrize("by", [None, "person"])
def test_a_copy_is_in_the_part_of_its_original(by, rows, videos, split_into):
    part_of = split_into("out", rows + copies_of(rows, videos), by=by)

    for row in rows:
        assert part_of[f"copy of {row['video']}"] == part_of[row["video"]]


def test_rows_with_full_paths_get_the_parts_of_rows_with_names(rows, videos, split_into):
    # `label` writes such rows.
    with_paths = [row | {"video_path": str(videos / row["video"])} for row in rows]

    assert split_into("paths", with_paths) == split_into("names", rows)


def test_the_folder_of_videos_that_are_away_does_not_count(tmp_path):
    for folder in ("here", "there"):
        rows = [labelled_row(f"/absent/{folder}/{number}.mp4") for number in range(40)]
        split(rows, tmp_path / folder)

    assert parts_in(tmp_path / "here") == parts_in(tmp_path / "there")


def test_a_misspelt_video_is_left_out_and_named(rows, split_into, caplog):
    part_of = split_into("out", [*rows, labelled_row("vidoe.mp4")])

    assert "vidoe.mp4" not in part_of
    assert "'vidoe.mp4' (line 13), which was not found" in caplog.text


def test_so_it_is_if_the_videos_lie_beside_the_data(rows, videos, split_into):
    data = helpers.write_rows(videos / "all.jsonl", [*rows, labelled_row("vidoe.mp4")])

    assert "vidoe.mp4" not in split_into("out", data, videos=None)


def test_an_unreadable_video_is_left_out_and_named(rows, videos, split_into, caplog):
    (videos / "broken.mp4").write_text("not a video")

    part_of = split_into("out", [*rows, labelled_row("broken.mp4")])

    assert "broken.mp4" not in part_of
    assert "'broken.mp4' (line 13), which cannot be read" in caplog.text


def test_a_wrong_folder_of_videos_is_refused(tmp_path):
    with pytest.raises(UserError, match="300 of 300 videos were not found"):
        split(ROWS, tmp_path / "out", videos=tmp_path)


# Splitting again


def test_a_video_that_is_encoded_anew_keeps_its_part(rows, videos, split_into):
    before = split_into("out", rows)
    write_videos(videos, 12, first_number=100)

    assert split_into("out", rows) == before


def test_a_new_video_does_not_take_the_part_of_one_that_had_its_name(rows, videos, split_into):
    before = split_into("out", rows)
    names = [row["video"] for row in rows]
    for name in names:
        (videos / name).rename(videos / f"old {name}")
    write_videos(videos, 12, first_number=100)

    after = split_into("out", rows + [labelled_row(f"old {name}") for name in names])

    assert {name: after[f"old {name}"] for name in names} == before
    assert {name: after[name] for name in names} != before


def test_a_video_that_gains_a_label_stays_in_training(rows, split_into):
    unlabelled = [{"video": row["video"], "query": "x"} for row in rows[3:]]
    before = split_into("out", rows[:3] + unlabelled)

    assert split_into("out", rows) == before


def test_a_video_that_was_away_comes_back_to_its_part(rows, split_into):
    before = split_into("out", rows[:3])
    split_into("out", rows[1:])

    assert before.items() <= split_into("out", rows).items()


@pytest.fixture
def split_by_names(rows, split_into, tmp_path):
    """Return the parts of a split in out/ that is not by content, and has only its three files."""
    part_of = split_into("out", rows, videos=None)
    (tmp_path / "out" / ".split.journal" / "parts.json").unlink()
    return part_of


def test_the_files_in_the_output_folder_are_enough_to_keep_the_parts(
    split_by_names, rows, split_into
):
    assert split_into("out", rows) == split_by_names


def test_a_split_that_is_the_data_keeps_its_parts(split_by_names, split_into, tmp_path):
    assert split_into("again", tmp_path / "out") == split_by_names


def test_copies_in_two_parts_of_an_earlier_split_go_to_training(
    split_by_names, rows, videos, split_into, caplog
):
    video_in = {part: video for video, part in split_by_names.items()}
    shutil.copy(videos / video_in["train"], videos / video_in["test"])

    part_of = split_into("out", rows)

    assert part_of[video_in["test"]] == "train"
    assert f"{video_in['test']!r} had a copy" in caplog.text


@pytest.mark.parametrize("change", [{"seed": 1}, {"val": 0.2}, {"by": "Person"}])
def test_other_settings_are_refused_in_a_folder_that_holds_a_split(change, tmp_path):
    split(ROWS, tmp_path)

    with pytest.raises(UserError, match=r"made with --val 0\.1 --test 0\.1 --seed 0 and no --by"):
        split(ROWS, tmp_path, **change)


def test_one_part_is_divided_further_only_with_another_seed(tmp_path):
    train = split(ROWS, tmp_path / "first")["train"]["out"]

    with pytest.raises(UserError, match="give another --seed"):
        split(train, tmp_path / "second")
    assert split(train, tmp_path / "second", seed=1)["val"]["videos"] > 10
