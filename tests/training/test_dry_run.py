"""The dry run's estimates, checked against real runs and on the sizes of the paper's models."""

import json
import re
import shlex
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import helpers
import pytest
import torch
from helpers import flags
from real_sizes import save_real_size

from benchmarks.speed.shapes import SHAPES, save_model
from video_opd import dry_run, train
from video_opd.engine.prefill import prefill
from video_opd.models.files import ModelFiles
from video_opd.models.footprint import Footprint
from video_opd.models.tuning import make_trainable
from video_opd.training.dry_run import estimate

pytestmark = pytest.mark.slow

README = Path(__file__).parents[2] / "README.md"


@pytest.fixture(scope="module")
def job(demo):
    """Return the settings of a distillation of four steps, each of which is saved."""
    return {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.test,
        "epochs": 2,
        "batch_size": 3,
        "save_every": 1,
    }


@pytest.fixture(scope="module")
def real_run(job, tmp_path_factory):
    """Return the job's real run."""
    out = tmp_path_factory.mktemp("real") / "run"

    # By default two checkpoints are kept, so there are three at the moment of writing one.
    summary = train(**job, keep_checkpoints=3, out=out)
    return SimpleNamespace(out=out, steps=summary["steps"])


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Return a model's folder. It has many layers, since the last one does less than the others."""
    folder = tmp_path_factory.mktemp("deep")
    save_model(folder, SHAPES["toy"]._replace(layers=12), 0)
    return folder


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """Return the paper's models without their weights, and data whose videos are absent."""
    folder = tmp_path_factory.mktemp("paper")
    models = {size: save_real_size(folder / size, size) for size in ("8B", "32B")}

    labelled = {"video": "absent.mp4", "query": "x", "start": 1, "end": 2}
    unlabelled = {"video": "absent.mp4", "query": "y"}
    more_labelled = [labelled | {"video": f"absent-{index}.mp4"} for index in range(4)]
    return SimpleNamespace(
        models=models,
        data=helpers.write_rows(folder / "a.jsonl", [labelled, unlabelled]),
        more_labels=helpers.write_rows(folder / "b.jsonl", [*more_labelled, labelled, unlabelled]),
    )


def plan_paper_run(paper, **settings):
    """Return the dry run of distilling the 32B model into the 8B one."""
    models = paper.models
    return dry_run(student=models["8B"], teacher=models["32B"], data=paper.data, **settings)


def readme_flags(changes):
    """Return the flags of the README's training command, with those of a row of its table."""
    command = re.search(r"video-opd train (.*?)```", README.read_text(), re.DOTALL)[1]
    words = shlex.split(command.replace("\\\n", "")) + re.findall(r"[^`\s]+", changes)
    return dict(zip(words[::2], words[1::2], strict=False))


def unrounded(function_name, **settings):
    """Return what one of the dry run's functions gives. The report rounds a tiny model's to 0."""
    function = getattr(estimate, function_name)
    with mock.patch.object(estimate, function_name, wraps=function) as spy:
        dry_run(**settings)
    return function(*spy.call_args.args)


def bytes_kept_for_backward(model, video):
    """Return the bytes that a forward pass over a video keeps, other than the weights."""
    storages = {}

    def note(tensor):
        # Holding the tensor keeps its address from being used again.
        storages[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        prefill(model, video, train=True)

    for parameter in model.network.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())


def test_a_dry_run_loads_no_weights_and_writes_nothing(job, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))

    done = cli("train", *flags(**job, out=tmp_path / "run"), "--dry-run")

    assert "It should fit" in done.out
    assert not (tmp_path / "run").exists()


def test_the_steps_are_the_real_runs(job, real_run, cli):
    done = cli("train", *flags(**job), "--dry-run", "--json")

    assert json.loads(done.out)["steps"] == real_run.steps


def test_the_video_tokens_are_about_the_real_runs(job, real_run, demo, load, prefix):
    (model,) = load(demo.student)
    tokens_per_video = prefix(model, demo.video).inputs["input_ids"].shape[1]
    real_tokens = tokens_per_video * sum(helpers.metrics(real_run.out, "videos"))

    assert real_tokens == pytest.approx(dry_run(**job)["video_tokens"], rel=0.3)


def test_the_disk_space_is_what_the_real_run_writes(job, real_run):
    written_bytes = sum(path.stat().st_size for path in real_run.out.rglob("*.safetensors"))

    assert 1e9 * unrounded("disk_gb", **job) == pytest.approx(written_bytes, rel=0.1)


def test_a_faster_gpu_takes_fewer_hours(job):
    assert unrounded("gpu_hours", **job, gpu="H100") < unrounded("gpu_hours", **job, gpu="A100")


def test_two_gpus_take_half_the_hours(job):
    hours_on_one = unrounded("gpu_hours", **job, gpus=1, gpu="H100")

    assert unrounded("gpu_hours", **job, gpus=2, gpu="h100") == hours_on_one / 2


def test_the_hours_are_called_a_rough_estimate(job, cli):
    assert "rough estimate" in cli("train", *flags(**job), "--dry-run", "--gpu", "H100").out


def test_an_unknown_gpu_is_refused_with_the_known_ones(job, cli):
    assert "one of H200" in cli("train", *flags(**job), "--dry-run", "--gpu", "Voodoo").err


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_footprint_counts_the_real_weights(lora_rank, deep_model, load):
    (model,) = load(deep_model)
    footprint = Footprint.of(model.files)
    assert footprint.weights == sum(parameter.numel() for parameter in model.network.parameters())

    trained = make_trainable(model, lora_rank, 8, checkpointing=False)

    expected = lora_rank * footprint.lora if lora_rank else footprint.language
    assert sum(parameter.numel() for parameter in trained) == expected


# On a CPU, the norms of a bfloat16 model keep more in float32 than on a GPU.
@pytest.mark.parametrize(("dtype", "max_ratio"), [("float32", 1.1), ("bfloat16", 1.2)])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_footprint_is_about_what_a_real_pass_keeps(
    dtype, max_ratio, lora_rank, deep_model, demo, load, prefix
):
    (model,) = load(deep_model, dtype=dtype)
    footprint = Footprint.of(model.files)
    video = prefix(model, demo.video)
    make_trainable(model, lora_rank, 8, checkpointing=False)

    bytes_per_token = footprint.activations(model.dtype.itemsize, checkpointing=False)
    estimated_bytes = video.inputs["input_ids"].shape[1] * bytes_per_token

    assert 0.75 < bytes_kept_for_backward(model, video) / estimated_bytes < max_ratio


@pytest.mark.parametrize(("seconds", "budget"), [(6, 100), (40, 200), (150, 300)])
def test_no_prompt_is_longer_than_the_longest(seconds, budget, demo, load, prefix, tmp_path):
    (model,) = load(demo.student, video_tokens=budget)
    video = helpers.steady(tmp_path / "a.mp4", seconds, 2, size=(256, 256))

    video_tokens = prefix(model, video).inputs["input_ids"].shape[1]
    question_tokens = len(model.prompt_builder.question("the red square"))
    answer_tokens = 6  # the most that `load` allows

    assert video_tokens + question_tokens + answer_tokens <= model.prompt_builder.longest


def test_the_papers_models_take_two_bytes_a_weight(paper):
    gb = plan_paper_run(paper, gpus=8, gpu_gb=85)["gb"]

    assert gb["student"] == pytest.approx(17.5, abs=0.1)
    assert gb["teachers"] == pytest.approx(66.7, abs=0.1)


@pytest.mark.parametrize(
    ("gpus", "gpu_gb", "advice"),
    [
        (8, 85, "With --shard-student, --shard-teacher it"),
        (1, 85, "With --lora-rank 32, --teacher-bits 8 it"),
        (1, 16, "No setting makes it fit. Choose a smaller student"),
    ],
)
def test_a_run_that_does_not_fit_gets_the_mildest_advice(gpus, gpu_gb, advice, paper):
    report = plan_paper_run(paper, gpus=gpus, gpu_gb=gpu_gb)

    assert not report["fits"]
    assert report["advice"].startswith(advice)


def test_the_papers_run_fits_eight_gpus_when_both_models_are_sharded(paper):
    assert plan_paper_run(paper, gpus=8, gpu_gb=65, shard_student=True, shard_teacher=True)["fits"]


def test_training_the_papers_teacher_fits_sixteen_h100s(paper):
    settings = {"student": paper.models["32B"], "method": "grpo", "shard_student": True}

    assert dry_run(**settings, data=paper.data, gpus=16, gpu="H100")["fits"]


@pytest.mark.parametrize("gpu_gb", [24, 80])
def test_the_readmes_run_takes_the_memory_that_it_states(gpu_gb, paper, cli, tmp_path):
    row = re.search(rf"\| {gpu_gb} GB \| (?:none|(.*)) \| (\d+) GB \|", README.read_text())
    settings = readme_flags(row[1] or "") | {"--data": paper.more_labels, "--out": tmp_path / "run"}
    del settings["--val-data"]
    for flag in ("--student", "--teacher"):
        size = settings[flag][-2:]
        settings[flag] = save_real_size(tmp_path / settings[flag], f"Qwen3.5-{size}")

    hardware = flags(gpus=1, gpu_gb=gpu_gb)
    done = cli("train", *chain(*settings.items()), *hardware, "--dry-run", "--json")

    report = json.loads(done.out)
    assert "fine-tuning the teacher" in report["gb"]
    assert report["total_gb"] == pytest.approx(int(row[2]), abs=0.6)
    assert report["fits"]
    assert "Warning: The licence" not in done.err
