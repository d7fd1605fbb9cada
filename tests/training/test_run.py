"""Whole runs through real files: what they write, and which settings change their result."""

import helpers
import pytest
import transformers
from tiny import weights
from training.runs import assert_same_weights, changed_weights, train_in, without_labels

from video_opd import TrainConfig, evaluate, train
from video_opd.config.yaml_files import read_settings
from video_opd.utils.errors import UserError


@pytest.fixture(scope="module")
def five_steps(opd_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("five-steps") / "run"
    inputs = {"fps": 1.5, "prompt": "Find {query}."}
    return train_in(out, opd_job, **inputs, steps=5, batch_size=4, save_every=2)


def test_every_step_is_logged(five_steps):
    assert five_steps.metric("step") == [1, 2, 3, 4, 5]
    assert five_steps.metric("videos") == [4, 2, 4, 2, 4]
    assert min(five_steps.metric("loss")) > 0
    assert min(five_steps.metric("seconds")) > 0


def test_the_last_two_checkpoints_are_kept(five_steps):
    assert five_steps.checkpoint_names() == ["step-4", "step-5"]


def test_the_default_learning_rate_is_recorded(five_steps):
    assert five_steps.config["resolved"]["learning_rate"] == 5.1e-4


def test_every_weight_is_trained_but_the_vision_towers(five_steps, demo):
    language_weights = {name for name in weights(demo.student) if "visual" not in name}
    assert changed_weights(demo.student, five_steps.model) == language_weights


def test_transformers_loads_the_models_processor(five_steps):
    processor = transformers.AutoProcessor.from_pretrained(five_steps.model)
    assert type(processor) is transformers.Qwen3VLProcessor


def test_the_model_is_evaluated_with_the_inputs_that_it_was_trained_on(five_steps, demo):
    protocol = evaluate(five_steps.model, demo.one)["protocol"]
    assert protocol["fps"] == 1.5
    assert protocol["prompt"] == "Find {query}."
    assert protocol["max_new_tokens"] == 8


def test_a_runs_config_serves_another_run_with_changes(one_step, tmp_path):
    stored = read_settings(one_step.out / "config.yaml")
    del stored["out"]
    run = train_in(tmp_path / "run", stored, steps=None, lora_rank=2)

    assert run.metric("videos") == [2, 2, 2]
    assert max(run.metric("learning_rate")) == 2e-3  # LoRA's default, not the first run's


def test_keywords_override_a_configuration_object(demo, tmp_path):
    job = {"student": demo.student, "teacher": demo.teacher, "data": demo.one}
    config = TrainConfig(**job, out=tmp_path / "run", steps=9)
    assert train(config, steps=1)["steps"] == 1


def test_each_round_follows_the_schedule_from_its_start(opd_job, tmp_path):
    job = opd_job | {"method": "sft", "teacher": None, "steps": 8, "batch_size": 1}
    random_rounds = {"select": 2, "trpv": False, "dbtp": False, "rounds": 2}
    run = train_in(tmp_path / "run", job, **random_rounds, learning_rate=1e-3, warmup=0.5)
    assert run.metric("learning_rate") == pytest.approx([5e-4, 1e-3, 1e-3, 5e-4] * 2)


@pytest.fixture(scope="module")
def one_step_job(opd_job):
    return opd_job | {"steps": 1}


@pytest.fixture(scope="module")
def one_step(one_step_job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("one-step") / "run", one_step_job)


def test_labels_and_workers_do_not_change_opd(one_step, one_step_job, demo, tmp_path):
    rows = without_labels(helpers.read_rows(demo.train))
    data = helpers.write_rows(tmp_path / "unlabelled.jsonl", rows)
    run = train_in(tmp_path / "run", one_step_job, data=data, workers=0)
    assert_same_weights(run.model, one_step.model)


@pytest.mark.parametrize(
    "setting",
    [{"seed": 1}, {"temperature": 2.0}, {"estimator": "sampled"}, {"rollouts": 2}],
    ids=str,
)
def test_a_setting_of_the_rollouts_changes_the_model(setting, one_step, one_step_job, tmp_path):
    run = train_in(tmp_path / "run", one_step_job, **setting)
    assert changed_weights(run.model, one_step.model)


def test_a_finished_run_is_not_overwritten(one_step, one_step_job):
    losses = one_step.metric("loss")
    with pytest.raises(UserError, match=r"already holds a run that differs in seed.*--out"):
        train_in(one_step.out, one_step_job, seed=1)
    assert one_step.metric("loss") == losses


@pytest.fixture(scope="module")
def with_bad_rows(opd_job, demo, tmp_path_factory):
    """Return a run of one epoch whose data has a broken video, a missing one, and a bad label."""
    folder = tmp_path_factory.mktemp("bad-rows")
    (folder / "broken.mp4").write_text("not a video")
    bad_rows = [
        {"video": "broken.mp4", "query": "x"},
        {"video": "absent.mp4", "query": "x"},
        {"video": "videos/train-0000.mp4", "query": "x", "start": 5, "end": 2},
    ]
    data = helpers.write_rows(folder / "rows.jsonl", helpers.read_rows(demo.train) + bad_rows)
    return train_in(folder / "run", opd_job, data=data, steps=7, batch_size=1)


def test_a_broken_video_costs_only_its_own_step(with_bad_rows):
    assert sorted(with_bad_rows.metric("answers")) == [0, 4, 4, 4, 4, 4, 4]


def test_bad_videos_are_listed_in_the_summary(with_bad_rows):
    assert set(with_bad_rows.summary["bad_videos"]) == {"broken.mp4", "absent.mp4"}


def test_a_bad_label_is_named_by_its_line(with_bad_rows):
    assert "line 27" in with_bad_rows.log


@pytest.fixture(scope="module")
def cut_short(one_step_job, tmp_path_factory):
    """Return a run of grpo with no room for its answers, and two settings that it ignores."""
    out = tmp_path_factory.mktemp("cut-short") / "run"
    return train_in(out, one_step_job, method="grpo", max_new_tokens=2, estimator="sampled")


def test_answers_that_are_cut_are_counted_and_log_a_warning(cut_short):
    assert cut_short.metric("answers") == [64]
    assert cut_short.metric("cut") == [64]
    assert "raise --max-new-tokens" in cut_short.log


def test_unused_settings_log_a_warning(cut_short):
    assert "grpo run: teacher, estimator" in cut_short.log


@pytest.fixture(scope="module")
def thinking(one_step_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("thinking") / "run"
    return train_in(out, one_step_job, thinking=True, max_new_tokens=4)


def test_the_model_stores_that_it_thinks(thinking):
    assert thinking.input_spec["thinking"]


def test_a_model_that_thinks_is_not_trained_on_labels(thinking, opd_job, tmp_path):
    with pytest.raises(UserError, match="hold no reasoning"):
        train_in(tmp_path / "run", opd_job, student=thinking.out, method="sft", teacher=None)
