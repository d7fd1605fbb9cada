"""A real comparison of two variants with two seeds each, and what a second call does with it."""

import json
import shutil
from types import SimpleNamespace

import helpers
import pytest
from helpers import flags
from PIL import Image

from video_opd import compare
from video_opd.utils.files import lock_dir

VARIANTS = """
steps: 2
variants:
  labels: {method: sft}
  tvdf: {select: 4, sampler: dsus}
"""


@pytest.fixture(scope="module")
def comparison(demo, tmp_path_factory):
    """Return a finished comparison, with the command that repeats it but for the test data."""
    folder = tmp_path_factory.mktemp("comparison")
    file = folder / "variants.yaml"
    file.write_text(VARIANTS)
    settings = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.train,
        "val_data": demo.one,
        "batch_size": 2,
        "seeds": 2,
        "out": folder / "out",
    }

    report = compare(file, **settings, test_data=demo.one)

    return SimpleNamespace(
        out=folder / "out",
        report=report,
        variants=report["variants"],
        command=["compare", file, *flags(**settings)],
    )


@pytest.fixture
def repeat(comparison, cli, tmp_path):
    """Return a function that gives the command again, with further flags. This changes nothing."""
    backup = shutil.copytree(comparison.out, tmp_path / "backup")
    yield lambda *arguments: cli(*comparison.command, *arguments)

    shutil.rmtree(comparison.out)
    backup.rename(comparison.out)


@pytest.fixture
def loaded_models(monkeypatch):
    """Return a list that gets the name of each model whose weights are loaded."""
    from video_opd.models.files import ModelFiles

    names = []
    load_weights = ModelFiles.load_weights

    def note_and_load(files, *arguments, **keywords):
        names.append(files.name)
        return load_weights(files, *arguments, **keywords)

    monkeypatch.setattr(ModelFiles, "load_weights", note_and_load)
    return names


def tvdf_steps(comparison, seed):
    return helpers.read_rows(comparison.out / "tvdf" / f"seed-{seed}" / "metrics.jsonl")


def tvdf_final(comparison, name, seed):
    return comparison.variants["tvdf"]["final"][name]["values"][seed]


def test_a_curve_has_each_seeds_cost_at_each_validation(comparison):
    curve = comparison.variants["labels"]["curve"]

    assert [point["passes"]["values"] for point in curve] == [[0, 0], [2, 2], [4, 4]]


@pytest.mark.parametrize("seed", [0, 1])
def test_each_run_pays_for_the_passes_of_its_own_selection(seed, comparison):
    # Selection puts all 6 videos through both models, and a step does so with its own.
    trained_videos = sum(step["videos"] for step in tvdf_steps(comparison, seed))

    assert tvdf_final(comparison, "passes", seed) == 2 * 6 + 2 * trained_videos


@pytest.mark.parametrize("seed", [0, 1])
def test_a_runs_seconds_are_those_of_its_selection_and_its_steps(seed, comparison):
    steps = tvdf_steps(comparison, seed)
    expected = steps[0]["selection"]["seconds"] + sum(step["seconds"] for step in steps)

    assert tvdf_final(comparison, "seconds", seed) == pytest.approx(expected)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_is_judged_by_its_last_step(seed, comparison):
    last_miou = tvdf_steps(comparison, seed)[-1]["val_miou"]
    test_miou = comparison.variants["tvdf"]["test"]["miou"]["values"][seed]

    assert tvdf_final(comparison, "miou", seed) == last_miou
    assert test_miou == pytest.approx(last_miou)  # the test data is the validation data here


def test_the_result_is_stored_as_it_is_returned(comparison):
    assert json.loads((comparison.out / "compare.json").read_text()) == comparison.report


def test_the_table_has_a_margin_for_each_variants_three_scores(comparison):
    assert (comparison.out / "compare.md").read_text().count("±") == 2 * 3


def test_the_plot_is_written(comparison):
    assert Image.open(comparison.out / "compare.png").size == (1300, 400)


def test_a_second_call_resumes_only_the_run_that_was_stopped(comparison, repeat, loaded_models):
    (comparison.out / "labels" / "seed-1" / "summary.json").unlink()

    done = repeat()

    assert len(loaded_models) == 1
    assert done.out.partition("\n\n")[0].count("±") == 2  # one for each variant's final mIoU


def test_finished_runs_are_printed_as_json_without_a_model(comparison, repeat, loaded_models):
    variants = json.loads(repeat("--json").out)["variants"]

    assert variants["tvdf"]["curve"] == comparison.variants["tvdf"]["curve"]
    assert loaded_models == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", 1], "differs in steps"),
        (["--methods", "opd,dpo"], "'dpo'"),
        (["--methods", "grpo", "--test-data", "absent.csv"], "absent.csv"),
    ],
)
def test_a_mistake_is_refused_before_any_run_starts(arguments, message, repeat, loaded_models):
    assert message in repeat(*arguments).err
    assert loaded_models == []


def test_runs_of_other_models_and_data_are_not_reused(demo, repeat, loaded_models):
    done = repeat("--student", demo.teacher, "--val-data", demo.train)

    assert "differs in the student's weights, the samples" in done.err
    assert loaded_models == []


def test_a_folder_that_another_job_writes_to_is_refused(comparison, repeat, loaded_models):
    with lock_dir(comparison.out):
        done = repeat()

    assert "Another job" in done.err
    assert loaded_models == []
