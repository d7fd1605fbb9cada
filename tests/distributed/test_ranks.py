"""Real ranks, with gloo on the loopback interface, give the results of one process."""

import json
from signal import SIGKILL, SIGTERM

import helpers
import pytest
import torch
import transformers as hf
from helpers import flags, metrics
from processes import finish, launch, torchrun
from tiny import weights

from video_opd import train
from video_opd.objectives.presets import PRESETS

SHARDED = {"shard_student": True, "shard_teacher": True}
PLACEMENTS = {"replicated": {}, "sharded": SHARDED}

MEASURES = ("loss", "grad_norm", "reward", "val_miou", "val_kl")
COUNTS = (
    "step",
    "videos",
    "answers",
    "trained",
    "answer_tokens",
    "student_passes",
    "teacher_passes",
)


def train_on_two_ranks(**settings):
    """Return the run's summary."""
    return json.loads(finish("train", *flags(**settings), "--json", ranks=2).out)


def measures(run, name):
    """Return a metric of each step, with 0 for a step that has none."""
    return [value or 0 for value in metrics(run, name)]


def assert_same_run(run, reference_run, tolerance=1e-3):
    """Check that two runs' folders hold the same metrics and weights, but for rounding."""
    for name in COUNTS:
        assert metrics(run, name) == metrics(reference_run, name), name
    for name in MEASURES:
        expected = pytest.approx(measures(reference_run, name), rel=tolerance, abs=1e-5)
        assert measures(run, name) == expected, name

    # AdamW turns a gradient's rounding error into a whole step where the gradient is near zero.
    # So it is the mean difference of a tensor that is bounded.
    run_weights = weights(run / "model")
    reference_weights = weights(reference_run / "model")
    assert run_weights.keys() == reference_weights.keys()
    for name, weight in run_weights.items():
        assert (weight - reference_weights[name]).abs().float().mean() < tolerance / 100, name


# Training


@pytest.fixture(scope="module", params=list(PRESETS))
def one_process_run(request, run_settings, tmp_path_factory):
    """Return the settings of a run with each method, and its folder."""
    settings = run_settings | {"method": request.param, "reference_kl": 0.1}
    out = tmp_path_factory.mktemp("one")
    train(**settings, out=out)
    return settings, out


def test_two_ranks_align_the_features_as_one(demo, tmp_path):
    settings = {"student": demo.student, "method": "sft", "data": demo.test, "device": "cpu"}
    settings |= {"align_features": True, "steps": 1, "batch_size": 2, "weight_decay": 10}
    train(**settings, out=tmp_path / "one")

    train_on_two_ranks(**settings, out=tmp_path / "two")

    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_two_ranks_train_as_one(placement, one_process_run, tmp_path):
    settings, reference_run = one_process_run

    summary = train_on_two_ranks(**settings, **PLACEMENTS[placement], out=tmp_path)

    assert list(summary["bad_videos"]) == ["unreadable.mp4"]
    assert_same_run(tmp_path, reference_run)


@pytest.mark.parametrize(
    ("changes", "tolerance", "saved_dtype"),
    [
        ({"lora_rank": 4, "activation_checkpointing": True}, 1e-3, torch.float32),
        ({"engine": "plain", "activation_checkpointing": True}, 1e-3, torch.float32),
        ({"dtype": "bfloat16", "steps": 1}, 0.02, torch.bfloat16),
    ],
    ids=["a LoRA", "the plain path", "bf16"],
)
def test_shards_of_every_kind_train_as_one_and_save_a_stock_model(
    changes, tolerance, saved_dtype, run_settings, tmp_path
):
    settings = run_settings | changes
    train(**settings, out=tmp_path / "one")

    summary = train_on_two_ranks(**settings, **SHARDED, out=tmp_path / "two")

    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance)
    network, report = hf.AutoModelForImageTextToText.from_pretrained(
        summary["model"], output_loading_info=True
    )
    assert not report["missing_keys"]
    assert network.config.architectures == ["Qwen3VLForConditionalGeneration"]
    assert network.dtype == saved_dtype


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_two_cuda_ranks_train_as_one(placement, run_settings, tmp_path):
    settings = run_settings | {"device": "cuda", "dtype": "float32"}
    train(**settings, out=tmp_path / "one")

    train_on_two_ranks(**settings, **PLACEMENTS[placement], out=tmp_path / "two")

    assert_same_run(tmp_path / "two", tmp_path / "one", tolerance=0.02)


def test_a_sharded_teacher_and_expert_of_another_family_train_as_one(
    run_settings, random_model, demo, tmp_path
):
    # Every third row goes to the expert, so that the ranks need the two at different times.
    rows = helpers.read_rows(run_settings["data"])
    for index, row in enumerate(rows):
        row["source"] = "b" if index % 3 == 1 else "a"
    settings = run_settings | {
        "student": random_model("smolvlm"),
        "teacher": random_model("smolvlm", 1),
        "experts": f"b={random_model('smolvlm', 2)}",
        "data": helpers.write_rows(tmp_path / "a.jsonl", rows),
        "videos": demo.folder,
        "prompt": "{query}",
        "max_frames": 2,
        "max_new_tokens": 3,
    }
    train(**settings, out=tmp_path / "one")

    train_on_two_ranks(**settings, **SHARDED, out=tmp_path / "two")

    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize(("family", "lora_rank"), [("qwen3_5", 4), ("qwen3_5_moe", 0)])
def test_sharded_linear_attention_trains_as_one(
    family, lora_rank, run_settings, random_model, tmp_path
):
    settings = run_settings | {
        "student": random_model(family),
        "teacher": random_model(family, 1),
        "lora_rank": lora_rank,
        "activation_checkpointing": True,
        "learning_rate": 1e-4,
        "prompt": "{query}",
        "max_frames": 4,
        "max_new_tokens": 3,
    }
    train(**settings, out=tmp_path / "one")

    train_on_two_ranks(**settings, **SHARDED, out=tmp_path / "two")

    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_fast_path_that_fails_on_one_rank_is_off_on_all(run_settings, tmp_path):
    train(**run_settings, engine="plain", out=tmp_path / "one")
    failure = {"status": "failed", "reason": "only here"}
    report = {"shared_prefix": failure, "fused_attention": failure}
    command = flags(**run_settings, **SHARDED, out=tmp_path / "two", json=True)

    result = finish("train", *command, ranks=2, fault=("engine.self_check._checked", 1, report))

    assert json.loads(result.out)["fast_paths"]["shared_prefix"] == failure
    for name in ("student_passes", "loss", "grad_norm"):
        expected = pytest.approx(measures(tmp_path / "one", name), rel=1e-3)
        assert measures(tmp_path / "two", name) == expected


@pytest.fixture(scope="module")
def run_with_skipped_rollouts(run_settings, demo, tmp_path_factory):
    """Return the settings and folder of a run that trains on no answer about its first video."""
    # With coupling, right answers are skipped. The demo's teacher answers rightly, so it plays the
    # student, and only the one label that is wrong is left to train on.
    demo_rows = helpers.read_rows(demo.train)
    wrong_row = demo_rows[4] | {"start": 7.9, "end": 8}
    unreadable_row = helpers.read_rows(run_settings["data"])[-1]

    folder = tmp_path_factory.mktemp("skipped")
    settings = run_settings | {
        "student": demo.teacher,
        "teacher": demo.student,
        "data": helpers.write_rows(folder / "a.jsonl", [*demo_rows[:4], wrong_row, unreadable_row]),
        "videos": demo.folder,
        "coupling": True,
        "temperature": 0.3,
        "learning_rate": 1e-5,
    }
    train(**settings, out=folder / "one")
    return settings, folder / "one"


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_rank_whose_rollouts_are_all_skipped_still_takes_part(
    placement, run_with_skipped_rollouts, tmp_path
):
    settings, reference_run = run_with_skipped_rollouts

    train_on_two_ranks(**settings, **PLACEMENTS[placement], out=tmp_path)

    assert metrics(tmp_path, "answers") == [5, 5]
    assert metrics(tmp_path, "trained") == [1, 1]
    assert_same_run(tmp_path, reference_run)


def test_a_run_resumes_on_other_numbers_of_ranks(run_settings, demo, tmp_path):
    settings = run_settings | {
        "steps": 6,
        "select": 4,
        "rounds": 2,
        "val_data": demo.one,
        "val_every": 3,
        "save_every": 1,
    }
    train(**settings, out=tmp_path / "one" / "run")
    command = ["train", *flags(**settings, out=tmp_path / "many" / "run")]
    kill_in_second_step = ("training.trainer.train_step", 2, SIGKILL)
    stop_in_first_step = ("training.optimizer.Optimizer.step", 1, SIGTERM)

    on_one = launch(*command, fault=kill_in_second_step)
    assert on_one.codes == [-SIGKILL]

    on_two_shards = launch(*command, *flags(**SHARDED), ranks=2, fault=kill_in_second_step)
    assert "after step 1" in on_two_shards.err
    assert on_two_shards.codes == [2, -SIGKILL]
    assert "Another rank has ended" in on_two_shards.err

    on_three_shards = launch(*command, *flags(**SHARDED), ranks=3, fault=stop_in_first_step)
    assert "after step 2" in on_three_shards.err
    assert on_three_shards.codes == [128 + SIGTERM] * 3

    on_two_replicas = finish(*command, ranks=2)
    assert "after step 3" in on_two_replicas.err
    assert_same_run(tmp_path / "many" / "run", tmp_path / "one" / "run")


# Selecting and evaluating


@pytest.mark.parametrize("shard_teacher", [None, True], ids=list(PLACEMENTS))
def test_two_ranks_select_as_one(shard_teacher, demo, cli, tmp_path):
    pool = flags(student=demo.student, teacher=demo.teacher, data=demo.train, count=2, device="cpu")
    reference_file = tmp_path / "one" / "selection"
    reference_summary = json.loads(cli("select", *pool, "--json", "--out", reference_file).out)

    file = tmp_path / "two" / "selection"
    output_flags = flags(shard_teacher=shard_teacher, json=True, out=file)
    summary = json.loads(finish("select", *pool, *output_flags, ranks=2).out)

    assert summary["dropped"]["skipped"]
    assert summary["dropped"] == reference_summary["dropped"]
    assert file.read_text() == reference_file.read_text()


@pytest.fixture
def eval_command(run_settings):
    """Return an evaluation's command line, to which only its folder must be added."""
    settings = flags(model=run_settings["student"], data=run_settings["data"], device="cpu")
    return ["eval", *settings, "--json", "--out"]


def read_predictions(folder):
    return (folder / "predictions.jsonl").read_text()


def test_torchrun_evaluates_as_one_process(eval_command, cli, tmp_path):
    reference_scores = json.loads(cli(*eval_command, tmp_path / "one").out)

    code, out = torchrun(*eval_command, tmp_path / "two")

    assert code == 0
    assert json.loads(out) == reference_scores
    assert read_predictions(tmp_path / "two") == read_predictions(tmp_path / "one")


def test_two_ranks_resume_an_evaluation_that_one_process_began(eval_command, cli, tmp_path):
    cli(*eval_command, tmp_path / "one")
    kill_in_second_video = ("inference.predictor.Predictor.run", 2, SIGKILL)
    launch(*eval_command, tmp_path / "two", fault=kill_in_second_video)

    resumed = finish(*eval_command, tmp_path / "two", ranks=2)

    assert "1 of 8 answers are stored already" in resumed.err
    assert read_predictions(tmp_path / "two") == read_predictions(tmp_path / "one")
