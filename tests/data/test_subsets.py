"""Rows for training and for testing are never read together unless the user asks for both."""

from pathlib import Path

import helpers
import pytest
from exported_files import save

from video_opd import check, load_samples, split
from video_opd.data.readers import ReaderOptions, load_queries, load_test_samples
from video_opd.training.config import RunConfig
from video_opd.training.held_out import read_rows
from video_opd.utils.errors import UserError

COIN = Path(__file__).parent / "annotation_files" / "coin_subsets.json"
EVENT = {"query": "x", "start": 1, "end": 2}


def rows_with(column, *values):
    return [{"video": f"v{index}", column: value} | EVENT for index, value in enumerate(values)]


def videos_of(samples):
    return [sample.video for sample in samples]


MIXTURES = {
    "split": rows_with("Split", "Train", "val_1"),
    "an unusual name": rows_with("Teil", "training", "testing"),
    "beside another value": rows_with("partition", "train", "spare", "dev"),
    "yes and no": rows_with("is_train", True, False),
    "one object down": rows_with("info", {"split": "train"}, {"split": "test"}),
    "keys": {"train": rows_with("n", 1), "test": rows_with("n", 2)},
    "a published set": {
        "a": {"subset": "training", "sentences": ["x"], "timestamps": [[1, 2]]},
        "b": {"subset": "validation", "sentences": ["x"], "timestamps": [[1, 2]]},
    },
    "far down": rows_with("split", *["train"] * 1500, "test"),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_is_refused(name, tmp_path):
    with pytest.raises(UserError, match=r"mixes rows for training and for .* --columns 'where "):
        check(save(tmp_path, MIXTURES[name]))


def test_a_folder_whose_files_are_of_several_subsets_is_refused(tmp_path):
    save(tmp_path, rows_with("split", "train"), "a.json")
    save(tmp_path, rows_with("split", "test"), "b.json")

    with pytest.raises(UserError, match="mixes rows"):
        load_samples(tmp_path)


@pytest.mark.parametrize("names", [("train", "val"), ("charades_train", "charades_test")])
def test_a_folder_whose_files_are_named_for_subsets_is_not_trained_on(names, tmp_path):
    for name in names:
        save(tmp_path, [{"video": name} | EVENT], f"{name}.json")

    with pytest.raises(UserError, match=rf"by name, such as .*{names[0]}\.json"):
        load_queries(tmp_path, None, ReaderOptions())


def test_the_folder_that_split_wrote_can_be_split_again(tmp_path):
    split(rows_with("n", *range(9)), tmp_path / "first")

    report = split(tmp_path / "first", tmp_path / "second")

    assert sum(part["samples"] for part in report.values()) == 9


@pytest.mark.parametrize(
    "rows",
    [
        rows_with("split", "val_1", "val_2"),
        rows_with("place", "train", "test", "bus"),
        [{"video": "a", "label": "train"}, {"video": "a", "label": "test"}],
    ],
    ids=["one subset", "other words too", "queries"],
)
def test_what_is_no_mixture_is_read(rows):
    assert len(load_samples(rows)) == len(rows)


@pytest.mark.parametrize("command", ["train", "eval", "split"])
def test_a_command_refuses_a_mixture(command, cli, demo, tmp_path):
    arguments = {
        "train": helpers.flags(student=demo.student, data=COIN, method="sft"),
        "eval": helpers.flags(model=demo.student, data=COIN),
        "split": [COIN],
    }

    result = cli(command, *arguments[command], "--out", tmp_path / "out")

    assert result.code == 2
    assert "where subset=training" in result.err


def test_the_filter_chooses_a_subset():
    assert videos_of(load_samples(COIN, columns="where subset=testing")) == ["bbbbbbbbbbb"]


def test_the_user_may_ask_for_several_subsets():
    assert len(load_samples(COIN, columns="where subset=training|testing")) == 3


def test_subsets_that_were_split_anew_on_request_are_read_back(tmp_path):
    rows = rows_with("split", *["train", "val"] * 10)
    report = split(rows, tmp_path, columns="where split=train|val")

    assert len(load_samples(tmp_path / "train.jsonl")) == report["train"]["samples"]


def test_a_filter_on_a_column_that_is_not_there_is_refused():
    with pytest.raises(UserError, match=r"no column 'tier'.* 'Level'"):
        load_samples(rows_with("Level", "a"), columns="where tier=a")


def test_a_filter_that_compares_sizes_is_refused():
    with pytest.raises(UserError, match="compares only with = and !="):
        load_samples(rows_with("score", 1, 2), columns="where score>=1")


def test_a_filter_that_keeps_nothing_lists_the_values():
    with pytest.raises(UserError, match="which has 'training', 'testing'"):
        load_samples(COIN, columns="where subset=train")


def test_validation_data_gives_its_validation_rows_whatever_is_trained_on():
    rows = rows_with("split", "train", "val", "test")

    samples = load_queries(rows, None, ReaderOptions("where split=train", held_out="val"))

    assert videos_of(samples) == ["v1"]


def test_a_run_trains_and_validates_on_the_subsets_of_one_file(tmp_path):
    path = save(tmp_path, rows_with("split", "train", "val", "test"))
    config = RunConfig.from_flat(
        student="s", data=path, val_data=path, columns="where split=train", method="sft", out="o"
    )

    rows = read_rows(config)

    assert videos_of(rows.train) == ["v0"]
    assert videos_of(rows.validation) == ["v1"]


def test_test_data_gives_its_test_rows_whatever_is_trained_on():
    assert videos_of(load_test_samples(COIN, None, "where subset=training")) == ["bbbbbbbbbbb"]


def test_validation_data_with_no_validation_rows_is_refused():
    with pytest.raises(UserError, match=r"none for validation\. Give --val-share"):
        load_queries(COIN, None, ReaderOptions("where subset=training", held_out="val"))
