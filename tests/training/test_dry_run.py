"""The dry run against real runs, and on the paper's models."""

import json
from unittest import mock

import helpers
import pytest
import torch
from helpers import flags, metrics

from benchmarks.speed.shapes import SHAPES, save_model
from video_opd import TrainConfig, train
from video_opd.demo.blank import small_tokenizer
from video_opd.engine.prefill import prefill
from video_opd.models.files import ModelFiles
from video_opd.models.footprint import Footprint
from video_opd.models.tuning import make_trainable
from video_opd.training import dry_run as dry_run_module
from video_opd.training.dry_run import dry_run


def test_steps_and_tokens_are_the_real_runs(demo, cli, load, prefix, tmp_path, monkeypatch):
    settings = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.test,
        "epochs": 2,
        "batch_size": 3,
    }
    with monkeypatch.context() as patch:
        patch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
        plan = json.loads(
            cli("train", *flags(**settings, out=tmp_path / "run"), "--dry-run", "--json").out
        )
        assert "It should fit" in cli("train", *flags(**settings), "--dry-run").out
    assert not (tmp_path / "run").exists()
    assert train(**settings, out=tmp_path / "run")["steps"] == plan["steps"]
    length = prefix(load(demo.student)[0], demo.video).inputs["input_ids"].shape[1]
    assert length * sum(metrics(tmp_path / "run", "videos")) == pytest.approx(
        plan["video_tokens"], rel=0.3
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [0, 4])
def test_the_footprint_is_what_a_real_pass_holds(dtype, lora, demo, load, prefix, tmp_path):
    save_model(
        tmp_path, SHAPES["toy"]._replace(layers=12), 0
    )  # deep, since the last layer does less
    (model,) = load(tmp_path, dtype=dtype)
    size, seen = Footprint.of(model.files), prefix(model, demo.video)
    assert size.weights == sum(parameter.numel() for parameter in model.network.parameters())
    assert sum(p.numel() for p in make_trainable(model, lora, 8, checkpointing=False)) == (
        lora * size.lora or size.language
    )
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        prefill(model, seen, train=True)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.network.parameters()}
    held = sum(
        tensor.untyped_storage().nbytes() for place, tensor in kept.items() if place not in weights
    )
    estimate = seen.inputs["input_ids"].shape[1] * size.activations(
        model.dtype.itemsize, checkpointing=False
    )
    assert (
        0.75 * estimate < held < (1.1 if dtype == "float32" else 1.2) * estimate
    )  # a CPU's norms keep more in fp32


def test_advice_for_the_papers_models(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "benchmarks.speed.shapes._tokenizer", lambda _: small_tokenizer()
    )  # it takes no GPU memory
    for name in ("2B", "8B", "32B"):
        save_model(tmp_path / name, SHAPES[name], 0, weights=False)
    data = helpers.write_rows(
        tmp_path / "a.jsonl",
        [
            {"video": "absent.mp4", "query": "x", "start": 1, "end": 2},
            {"video": "absent.mp4", "query": "y"},
        ],
    )

    def plan(gpus, gb, **settings):
        return dry_run(
            TrainConfig(
                student=tmp_path / "8B", teacher=tmp_path / "32B", data=data, out=".", **settings
            ),
            gpus,
            gb,
        )

    eight = plan(8, 85)
    assert (eight["gb"]["student"], eight["gb"]["teachers"]) == (
        pytest.approx(17.5, abs=0.1),
        pytest.approx(66.7, abs=0.1),
    )
    assert not eight["fits"] and eight["advice"].startswith(
        "With --shard-student, --shard-teacher it"
    )
    assert plan(8, 65, shard_student=True, shard_teacher=True)["fits"]
    large = TrainConfig(
        student=tmp_path / "32B", method="grpo", data=data, out=".", shard_student=True
    )
    assert dry_run(large, 16, gpu="H100")["fits"]
    readme = {
        "student": tmp_path / "2B",
        "teacher": tmp_path / "8B",
        "lora_rank": 32,
        "teacher_bits": 8,
    }
    readme |= {"video_tokens": 4096, "min_frame_tokens": 64}
    assert dry_run(TrainConfig(**readme, method="mixed", data=data, out="."), 1, 24)["fits"]
    # With more labels the teacher is fine-tuned, for which the README's command needs 4 bits.
    labelled = [
        {"video": f"absent-{index}.mp4", "query": "x", "start": 1, "end": 2} for index in range(4)
    ]
    more = helpers.write_rows(tmp_path / "b.jsonl", labelled + helpers.read_rows(data))
    vetted = dry_run(
        TrainConfig(**readme | {"teacher_bits": 4}, method="mixed", data=more, out="."), 1, 24
    )
    assert "fine-tuning the teacher" in vetted["gb"]
    assert vetted["fits"]
    assert plan(1, 85)["advice"].startswith("With --lora-rank 32, --teacher-bits 8 it")
    assert "smaller student" in plan(1, 16)["advice"]


@pytest.mark.parametrize(("seconds", "budget"), [(6, 100), (40, 200), (150, 300)])
def test_no_prompt_is_longer_than_the_longest(seconds, budget, demo, load, prefix, tmp_path):
    (model,) = load(demo.student, video_tokens=budget)
    real = (
        prefix(model, helpers.steady(tmp_path / "a.mp4", seconds, 2, size=(256, 256)))
        .inputs["input_ids"]
        .shape[1]
    )
    assert (
        real + len(model.prompt_builder.question("the red square")) + 6
        <= model.prompt_builder.longest
    )


def test_disk_is_what_a_run_writes_and_hours_follow_the_gpus(demo, cli, tmp_path):
    job = {
        "student": demo.student,
        "teacher": demo.teacher,
        "data": demo.one,
        "steps": 4,
        "save_every": 1,
    }
    seen = {}

    def note(name):
        real = getattr(dry_run_module, name)
        return mock.patch.object(
            dry_run_module, name, lambda *given: seen.setdefault(name, real(*given))
        )

    def plan(*machine):
        seen.clear()
        with note("hours"), note("disk_gb"):
            dry_run(TrainConfig(**job, out="."), *machine)
        return dict(seen)

    train(
        **job, keep_checkpoints=3, out=tmp_path
    )  # as many as there are at the moment of writing one
    written = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert 1e9 * plan()["disk_gb"] == pytest.approx(written, rel=0.1)
    assert (
        plan(1, None, "A100")["hours"]
        > plan(1, None, "H100")["hours"]
        == 2 * plan(2, None, "h100")["hours"]
    )
    assert "rough estimate" in cli("train", *flags(**job), "--dry-run", "--gpu", "H100").out
    assert "one of H200" in cli("train", *flags(**job), "--dry-run", "--gpu", "Voodoo").err
