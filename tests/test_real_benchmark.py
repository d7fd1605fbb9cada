"""The benchmark on real footage, with generated videos and small models put in."""

import shutil
from statistics import fmean

import helpers
import pytest
import torch

from benchmarks.real import __main__ as benchmark
from benchmarks.real.baselines import blind_guess, pixel_regression
from benchmarks.real.datasets import prepare_dataset
from benchmarks.real.entries import Entry
from benchmarks.real.runs import Run, _curve, run_entry
from benchmarks.real.siglip import _fit_head
from video_opd.demo.videos import make_footage


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Ten groups of two videos, each with one red square at some time."""
    data = tmp_path_factory.mktemp("data")
    rows = []
    for index in range(20):
        red = make_footage(
            data / "squares" / "videos", f"{index}.mp4", 8, {"red": 1}, seed=0, longest=3
        )[0]
        (start, end), group = red["spans"][0], f"group {index // 2}"
        rows.append(
            {
                "video": red["video"],
                "query": red["query"],
                "start": start,
                "end": end,
                "group": group,
            }
        )
    helpers.write_rows(data / "squares" / "labels.jsonl", rows)
    return prepare_dataset(data, "squares", tmp_path_factory.mktemp("out"))


def test_no_group_is_in_two_parts(dataset):
    parts = [
        {row["group"] for row in helpers.read_rows(dataset.file(part))}
        for part in ("train", "val", "test")
    ]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 10


def test_distilling_into_fewer_tokens_sees_no_label(dataset):
    assert len(helpers.read_rows(dataset.file("unlabelled"))) == len(dataset.labelled("train"))
    assert dataset.labelled("unlabelled") == []


def test_the_quarter_keeps_every_video_and_a_quarter_of_the_labels(dataset):
    train_count = len(dataset.labelled("train"))
    assert len(helpers.read_rows(dataset.file("quarter"))) == train_count
    assert len(dataset.labelled("quarter")) == round(train_count / 4)


def test_the_pixel_regression_sees_what_the_blind_guess_cannot(dataset):
    assert (
        fmean(pixel_regression(dataset, "train").test_ious)
        > fmean(blind_guess(dataset, "train").test_ious) + 0.3
    )


def test_the_head_finds_a_span_that_its_features_show(dataset):
    samples = dataset.labelled("train") + dataset.labelled("val")
    times = torch.arange(32) / 4
    features = {}
    for sample in samples:
        start, end = sample.spans[0]
        features[sample.path.name] = (
            ((start <= times) & (times <= end)).float()[:, None].expand(-1, 4)
        )

    predict = _fit_head(
        dataset.labelled("train"), features, learning_rate=3e-3, dropout=0.0, epochs=10
    )
    assert fmean(sample.iou([predict(sample)]) for sample in dataset.labelled("val")) > 0.8


def test_an_entry_trains_its_teacher_first_and_is_measured_once(dataset, demo):
    teacher = Run("teacher", "train", 2)
    run = Run("opd-exact", "train", 2, {"method": "opd", "teacher": teacher})
    entry = Entry(run.name, "", lambda dataset, shared: run_entry(dataset, run, shared))
    small = {"student": demo.student, "dtype": "float32", "fps": 2, "frame_size": 64}

    benchmark.measure(dataset, entry, small)
    assert (dataset.folder / "runs" / "teacher").is_dir()

    shutil.rmtree(dataset.folder / "runs")
    benchmark.measure(dataset, entry, small)
    assert not (dataset.folder / "runs").exists()

    benchmark.write_tables([dataset], dataset.folder)
    rows = (dataset.folder / "real.md").read_text().splitlines()
    assert "not run" not in next(row for row in rows if "`opd`, exact" in row)
    assert "not run" in next(row for row in rows if "`grpo`" in row)


def test_a_trial_is_charged_for_a_selection_that_it_found_cached(tmp_path):
    for trial, selection_seconds in {"first": 400.0, "second": 0.1}.items():
        step = {"step": 1, "seconds": 2.0, "val_miou": 60.0}
        (tmp_path / trial).mkdir()
        rows = [step | {"selection": {"seconds": selection_seconds}}]
        helpers.write_rows(tmp_path / trial / "metrics.jsonl", rows)

    curve = _curve(tmp_path / "second", {"start": {"miou": 50.0}})

    assert curve[-1]["seconds"] == 402.0
