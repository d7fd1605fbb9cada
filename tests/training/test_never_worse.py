"""If no step beats the start, the run says so and its model is the start."""

import shutil

import helpers
import pytest
import torch
from tiny import weights
from training.runs import train_in

from video_opd import write_report


@pytest.fixture(scope="module")
def harmful_job(demo, tmp_path_factory):
    """Return a job that teaches the demo's teacher one span for every query."""
    rows = [row | {"start": 0, "end": 8} for row in helpers.read_rows(demo.train)]
    return {
        "student": demo.teacher,
        "method": "sft",
        "data": helpers.write_rows(tmp_path_factory.mktemp("harmful") / "rows.jsonl", rows),
        "videos": demo.folder,
        "val_data": demo.test,
        "steps": 4,
        "val_every": 4,
        "batch_size": 2,
        "learning_rate": 5e-3,
    }


@pytest.fixture(scope="module")
def ruined(harmful_job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("ruined") / "run", harmful_job)


def assert_holds_weights_of(model, start):
    """Assert that the weights are equal, although the start may be stored in another precision."""
    torch.testing.assert_close(weights(model), weights(start), atol=0, rtol=0, check_dtype=False)


def test_the_model_has_the_starting_weights(ruined, demo):
    assert_holds_weights_of(ruined.model, demo.teacher)


def test_the_summary_names_the_start_as_the_best(ruined):
    assert ruined.summary["best"] == ruined.summary["start"]


def test_the_command_says_so_beside_both_baselines(ruined, harmful_job, cli):
    printed = cli("train", *helpers.flags(**harmful_job, out=ruined.out)).out
    assert "so the model is the start" in printed
    assert "always none" in printed
    assert "always the same span" in printed


def test_the_report_says_so_beside_both_baselines(ruined):
    page = write_report(ruined.out).read_text()
    assert "No. No step beat both the start and the baselines" in page
    assert page.count("(baseline)") == 2


def test_a_lora_run_keeps_the_start_with_no_adapter(harmful_job, demo, tmp_path):
    run = train_in(tmp_path / "run", harmful_job, lora_rank=4)
    assert_holds_weights_of(run.model, demo.teacher)
    assert not (run.model / "adapter").exists()


def test_a_continued_run_keeps_the_checkpoint_that_it_started_from(harmful_job, demo, tmp_path):
    first_job = {"student": demo.teacher, "method": "sft", "data": demo.another, "steps": 1}
    first = train_in(tmp_path / "first", first_job)
    second = train_in(tmp_path / "second", harmful_job, continue_from=first.out)
    assert_holds_weights_of(second.model, first.model)


def test_a_resumed_run_whose_stored_best_is_worse_than_its_start_ends_with_the_start(
    ruined, harmful_job, demo, tmp_path
):
    stopped = ruined.copy_to(tmp_path / "run", without=["summary.json"])
    shutil.copy(stopped.checkpoint(4) / "model.safetensors", stopped.model)
    ruined_miou = ruined.metric("val_miou")[-1]
    helpers.edit_json(stopped.out / "validation" / "best.json", step=4, miou=ruined_miou)

    resumed = train_in(stopped.out, harmful_job)
    assert resumed.summary["best"] == ruined.summary["start"]
    assert_holds_weights_of(resumed.model, demo.teacher)


def test_the_start_is_measured_and_kept_at_its_own_frame_rate(harmful_job, ruined, demo, tmp_path):
    # Events this brief make the plan raise the frame rate from the model's own 2.
    rows = [row | {"end": row["start"] + 0.3} for row in helpers.read_rows(demo.another)]
    data = helpers.write_rows(tmp_path / "brief.jsonl", rows)
    run = train_in(tmp_path / "run", harmful_job, data=data, steps=1)

    assert run.config["fps"] == 8
    assert run.summary["start"] == ruined.summary["start"]
    assert run.input_spec["fps"] == 2
