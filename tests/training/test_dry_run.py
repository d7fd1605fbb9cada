"""The dry run against real runs, and on the paper's models."""

import json

import pytest
import tiny
import torch
from tiny import flags, metrics

from benchmarks.speed.shapes import SHAPES, save_model
from video_opd import TrainConfig, train
from video_opd.demo.blank import small_tokenizer
from video_opd.engine.prefill import prefill
from video_opd.models.footprint import Footprint
from video_opd.models.source import ModelSource
from video_opd.models.tuning import make_trainable
from video_opd.training.dry_run import dry_run


def test_steps_and_tokens_are_the_real_runs(demo, cli, load, prefix, tmp_path, monkeypatch):
    settings = {"student": demo.student, "teacher": demo.teacher, "data": demo.test, "epochs": 2, "batch_size": 3}
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "load_weights", lambda *_: pytest.fail("loaded weights"))
        plan = json.loads(cli("train", *flags(**settings, out=tmp_path / "run"), "--dry-run", "--json").out)
        assert "It should fit" in cli("train", *flags(**settings), "--dry-run").out
    assert not (tmp_path / "run").exists()
    assert train(**settings, out=tmp_path / "run")["steps"] == plan["steps"]
    length = prefix(load(demo.student)[0], demo.video).inputs["input_ids"].shape[1]
    assert length * sum(metrics(tmp_path / "run", "videos")) == pytest.approx(plan["video_tokens"], rel=0.3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [0, 4])
def test_the_footprint_is_what_a_real_pass_holds(dtype, lora, demo, load, prefix):
    (model,) = load(demo.teacher, dtype=dtype)
    size, seen = Footprint.of(model.source), prefix(model, demo.video)
    assert size.weights == sum(parameter.numel() for parameter in model.network.parameters())
    assert sum(p.numel() for p in make_trainable(model, lora, 8, False)) == (lora * size.lora or size.language)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        prefill(model, seen, train=True)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.network.parameters()}
    held = sum(tensor.untyped_storage().nbytes() for place, tensor in kept.items() if place not in weights)
    assert held == pytest.approx(
        seen.inputs["input_ids"].shape[1] * size.activations(model.dtype.itemsize, False), rel=0.2
    )


def test_advice_for_the_papers_models(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.speed.shapes._tokenizer", lambda _: small_tokenizer())  # it takes no GPU memory
    for name in ("8B", "32B"):
        save_model(tmp_path / name, SHAPES[name], 0, weights=False)
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"video": "absent.mp4", "query": "x"}])

    def plan(gpus, gb, **settings):
        return dry_run(
            TrainConfig(student=tmp_path / "8B", teacher=tmp_path / "32B", data=data, out=".", **settings), gpus, gb
        )

    eight = plan(8, 85)
    assert (eight["gb"]["student"], eight["gb"]["teachers"]) == (
        pytest.approx(17.5, abs=0.1),
        pytest.approx(66.7, abs=0.1),
    )
    assert not eight["fits"] and eight["advice"].startswith("With --shard-student, --shard-teacher it")
    assert plan(8, 85, shard_student=True, shard_teacher=True)["fits"]
    assert plan(1, 85)["advice"].startswith("With --lora-rank 32, --teacher-bits 8 it")
    assert "smaller student" in plan(1, 16)["advice"]
