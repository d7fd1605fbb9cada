"""Whole runs, through real files."""

import json
import shutil
from functools import partial
from unittest.mock import Mock

import helpers
import peft
import pytest
import tiny
import torch
import transformers as hf
import yaml
from helpers import metrics
from huggingface_hub import ModelCard
from tiny import weights

from video_opd import Grounder, TrainConfig, evaluate, load_samples, train
from video_opd.config.yaml_files import read_settings
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles
from video_opd.models.saving import save_model
from video_opd.models.tuning import make_trainable
from video_opd.training.batches import Round
from video_opd.training.validation import Validation
from video_opd.utils.errors import UserError
from video_opd.utils.files import lock_dir


@pytest.fixture
def run(demo, tmp_path):
    def run(name="run", **settings):
        basics = {
            "student": demo.student,
            "teacher": demo.teacher,
            "data": demo.train,
            "videos": demo.folder,
        }
        train(
            **basics
            | {"out": tmp_path / name, "steps": 2, "batch_size": 2, "device": "cpu"}
            | settings
        )
        return tmp_path / name

    return run


def changed(before, after):
    before, after = weights(before), weights(after)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


def unlabelled(source, target):
    return helpers.write_rows(
        target,
        [{"video": row["video"], "query": row["query"]} for row in helpers.read_rows(source)],
    )


def test_steps_repeat_the_data_and_the_folder_is_whole(run, demo):
    out = run(steps=5, batch_size=4, save_every=2, fps=1.5, prompt="Find {query}.")
    assert metrics(out, "step") == [1, 2, 3, 4, 5]
    assert metrics(out, "videos") == [4, 2, 4, 2, 4]
    assert all(value > 0 for value in metrics(out, "loss") + metrics(out, "seconds"))
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-4", "step-5"]
    assert yaml.safe_load((out / "config.yaml").read_text())["resolved"]["learning_rate"] == 5.1e-4
    assert changed(demo.student, out / "model") == {
        name for name in weights(demo.student) if "visual" not in name
    }
    assert type(hf.AutoProcessor.from_pretrained(out / "model")) is hf.Qwen3VLProcessor
    protocol = evaluate(out / "model", demo.test)["protocol"]
    assert (protocol["fps"], protocol["prompt"], protocol["max_new_tokens"]) == (
        1.5,
        "Find {query}.",
        8,
    )


@pytest.mark.parametrize(
    ("schedule", "shares"), [("cosine", [0.5, 1, 1, 0.5]), ("constant", [0.5, 1, 1, 1])]
)
def test_each_round_follows_the_schedule(schedule, shares, run):
    at_random = {
        "method": "sft",
        "teacher": None,
        "select": 2,
        "trpv": False,
        "dbtp": False,
        "rounds": 2,
    }
    out = run(**at_random, steps=8, batch_size=1, learning_rate=1e-3, warmup=0.5, schedule=schedule)
    assert metrics(out, "learning_rate") == pytest.approx([1e-3 * share for share in shares] * 2)


def test_every_epoch_takes_all_videos_in_an_order_of_its_own(demo):
    config = TrainConfig(student="s", method="sft", data="d", out="o", epochs=3, batch_size=6)
    epochs = [
        [g[0].video for g in batch]
        for batch in Round.over(load_samples(demo.train), 1, config).batches(config)
    ]
    assert len(set(map(tuple, epochs))) == 3 and {tuple(sorted(order)) for order in epochs} == {
        tuple(sorted(epochs[0]))
    }
    assert len(set(epochs[0])) == 6


def test_validation_measures_the_same_kl_whatever_the_run_trains_on(run, demo, caplog):
    def kl(name, **settings):
        """The teacher answers rightly, so it plays the student, and coupling would skip nearly all its answers."""
        out = run(
            name,
            student=demo.teacher,
            teacher=demo.student,
            val_data=demo.one,
            steps=1,
            batch_size=1,
            **settings,
        )
        return json.loads((out / "summary.json").read_text())["start"]["kl"]

    assert (
        kl("opd")
        == kl("coupled", coupling=True, estimator="sampled")
        == kl("labels", method="op-rkd", temperature=2)
    )
    assert kl("opd") > 1
    assert "do nothing in this op-rkd run: temperature" in caplog.text


def test_epochs_and_queries_per_video(run):
    assert metrics(run("split", queries_per_video=2, batch_size=3), "answers") == [6, 6]
    assert metrics(run(steps=None, epochs=2, batch_size=4), "videos") == [4, 2, 4, 2]


def test_labels_and_workers_change_nothing_and_the_seed_does(run, demo, tmp_path):
    run = partial(run, steps=1)
    first = run("first") / "model"
    assert not changed(
        first, run("same", data=unlabelled(demo.train, tmp_path / "a.jsonl"), workers=0) / "model"
    )
    for name, value in {
        "seed": 1,
        "temperature": 2.0,
        "estimator": "sampled",
        "rollouts": 2,
    }.items():
        assert changed(first, run(name, **{name: value}) / "model")


@pytest.mark.parametrize(
    "settings", [{}, {"estimator": "sampled"}, {"lora_rank": 8}, {"dtype": "bfloat16"}], ids=str
)
def test_distillation_lowers_the_kl_on_held_out_videos(settings, run, demo):
    out = run(steps=20, batch_size=3, val_data=demo.test, val_every=20, rollouts=4, **settings)
    summary = json.loads((out / "summary.json").read_text())
    assert summary["best"]["kl"] < 0.8 * summary["start"]["kl"]


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize(
    "family", ["qwen3_vl", "smolvlm", "qwen2_5_vl", "qwen3_5", "llava_onevision"]
)
def test_every_family_trains_saves_and_evaluates(family, lora, random_model, run, demo, tmp_path):
    student, data = (
        random_model(family),
        helpers.write_rows(tmp_path / "a.jsonl", helpers.read_rows(demo.train)[3:5]),
    )
    settings = {
        "max_new_tokens": 3,
        "max_frames": 4,
        "prompt": "{query}",
        "activation_checkpointing": True,
    }
    out = run(
        student=student, teacher=random_model(family, 1), data=data, lora_rank=lora, **settings
    )
    _, report = hf.AutoModelForImageTextToText.from_pretrained(
        out / "model", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    trained = changed(student, out / "model")
    assert any("q_proj" in name for name in trained)
    assert any("embed_tokens" in name for name in trained) != bool(lora)
    assert not any(word in name for name in trained for word in ("vis", "connector", "projector"))
    assert evaluate(out / "model", data, demo.folder)["samples"] == 2


def test_a_saved_lora_scores_as_the_one_in_training(demo, load, watch, tmp_path):
    (model,), branch = load(demo.student), [Completion("the red square", (5, 6))]
    start = watch(model, demo.video).log_probs(branch)
    for parameter in make_trainable(model, 4, 12, checkpointing=False):
        torch.nn.init.normal_(parameter, std=0.05)
    trained = watch(model, demo.video).log_probs(branch)
    save_model(model, tmp_path / "model", "")
    assert (trained - start).abs().max() > 0.1
    assert torch.equal(watch(model, demo.video).log_probs(branch), trained)
    torch.testing.assert_close(
        watch(load(tmp_path / "model")[0], demo.video).log_probs(branch), trained, atol=1e-4, rtol=0
    )
    adapted = peft.PeftModel.from_pretrained(
        load(demo.student)[0].network, tmp_path / "model" / "adapter"
    )
    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(
        weights(tmp_path / "model"), {name: merged[name] for name in weights(demo.student)}
    )


def test_the_model_card_has_the_measured_scores_and_no_paths(run, demo):
    out = run(steps=3, save_every=2, batch_size=1, val_data=demo.one, val_every=3)
    summary, card = (
        json.loads((out / "summary.json").read_text()),
        ModelCard.load(out / "model" / "README.md"),
    )
    assert f"| mIoU | {summary['start']['miou']:.2f} | {summary['best']['miou']:.2f} |" in card.text
    assert card.data.pipeline_tag == "video-text-to-text" and str(demo.folder) not in card.content
    assert "not validated" in (out / "checkpoints" / "step-2" / "README.md").read_text()


def test_lora_alpha_scales_the_change(run, demo):
    def change(alpha):
        after = weights(run(str(alpha), lora_rank=2, lora_alpha=alpha, steps=1) / "model")
        return sum(
            (after[name] - before).abs().sum() for name, before in weights(demo.student).items()
        )

    assert change(8) / change(2) == pytest.approx(4, rel=0.02)


def test_sft_learns_to_write_labels_in_the_answer_format(run, demo, tmp_path):
    data = helpers.write_rows(
        tmp_path / "a.jsonl", [{"video": str(demo.video), "query": "x", "start": 1.25, "end": 3}]
    )
    settings = {
        "answer_format": "{start:.2f} to {end}",
        "max_new_tokens": 16,
        "learning_rate": 5e-3,
    }
    out = run(method="sft", teacher=None, data=data, steps=80, **settings)
    assert Grounder(out).ground(demo.video, "x")[0].answer == "1.25 to 3.0"


@pytest.mark.parametrize(("metric", "best"), [("auto", 2), ("kl", 1)])
def test_validation_keeps_the_best_model_and_the_last(metric, best, run, demo, monkeypatch):
    scores = iter(
        [
            {"a": {"iou": miou * 16 / 100, "kl": kl, "answers": 1}}
            for miou, kl in [(10, 9), (20, 1), (50, 5), (30, 4)]
        ]
    )
    monkeypatch.setattr(Validation, "measure", lambda *_: next(scores))
    out = run(
        steps=3,
        batch_size=1,
        val_data=demo.test,
        val_every=1,
        val_metric=metric,
        save_every=best,
        keep_checkpoints=0,
    )
    assert metrics(out, "val_miou") == [20, 50, 30]
    assert not changed(out / "model", out / "checkpoints" / f"step-{best}")
    assert changed(out / "model", out / "checkpoints" / "step-3")


def test_validation_agrees_with_eval_and_leaves_training_alone(run, demo, tmp_path):
    run = partial(run, batch_size=1)
    out = run(val_data=demo.test, val_every=2)
    assert metrics(out, "val_miou") == [
        None,
        pytest.approx(evaluate(out / "model", demo.test)["miou"], abs=0.01),
    ]
    assert not changed(out / "model", run("without") / "model")
    blind = run("blind", val_data=unlabelled(demo.test, tmp_path / "a.jsonl"), val_every=2)
    assert (metrics(blind, "val_miou"), metrics(blind, "val_kl")) == (
        [None, None],
        metrics(out, "val_kl"),
    )


def test_bad_videos_and_samples_are_left_out_and_listed(run, demo, tmp_path, caplog):
    (tmp_path / "broken.mp4").write_text("not a video")
    more = [{"video": name, "query": "x"} for name in ("broken.mp4", "absent.mp4")]
    more.append({"video": "videos/train-0000.mp4", "query": "x", "start": 5, "end": 2})
    out = run(
        data=helpers.write_rows(tmp_path / "a.jsonl", helpers.read_rows(demo.train) + more),
        steps=7,
        batch_size=1,
    )
    assert sorted(metrics(out, "answers")) == [0, 4, 4, 4, 4, 4, 4]
    assert set(json.loads((out / "summary.json").read_text())["bad_videos"]) == {
        "broken.mp4",
        "absent.mp4",
    }
    assert "line 27" in caplog.text


def test_mistakes_show_before_weights_load(run, demo, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "load_weights", lambda *_: pytest.fail("loaded weights"))
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")
    blind = unlabelled(demo.train, tmp_path / "blind.jsonl")
    (tmp_path / "broken.mp4").touch()
    for settings, message in [
        (
            {"data": shutil.copy(demo.train, tmp_path), "videos": None},
            "6 of 6 videos were not found",
        ),
        (
            {
                "data": helpers.write_rows(
                    tmp_path / "a.jsonl", [{"video": "broken.mp4", "query": "x"}]
                )
            },
            "cannot be read",
        ),
        ({"val_data": tmp_path / "absent.jsonl"}, "absent.jsonl"),
        ({"val_data": blind, "val_metric": "miou"}, "has no labels"),
        ({"data": blind, "method": "sft", "teacher": None}, "needs labels"),
        ({"teacher": tmp_path / "absent"}, "no model folder"),
        ({"out": tmp_path / "taken"}, "already holds files"),
    ]:
        with pytest.raises(UserError, match=message):
            run(**settings)
    assert (tmp_path / "taken" / "notes.txt").read_text() == "mine"


def test_a_finished_run_is_not_overwritten(run):
    before = (run() / "metrics.jsonl").read_text()
    with pytest.raises(UserError, match="already holds a run that differs in seed") as refused:
        run(seed=1)
    assert before.count("\n") == 2 and "--out" in str(refused.value)


def test_a_loss_that_is_not_finite_names_the_video(run, demo, copy):
    teacher = copy(demo.teacher)
    tiny.edit_network(teacher, lambda network: network.get_decoder().norm.weight.fill_(torch.nan))
    with pytest.raises(UserError, match=r"loss on videos/train-\d+\.mp4 in step 1 is not finite"):
        run(teacher=teacher)
    assert (run() / "model").is_dir()  # the folder of a run that made no step can be used again


def test_a_student_that_diverges(run):
    with pytest.raises(UserError, match=r"not finite.*--learning-rate"):
        run(learning_rate=1e20, steps=4)


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ("models.source.ModelFiles.load_weights", "smaller model"),
        ("inference.video.prefill", "Lower --video-tokens"),
        ("training.optimizer.Optimizer.step", "--lora-rank"),
    ],
)
def test_running_out_of_memory_names_the_remedy(place, advice, run, monkeypatch):
    monkeypatch.setattr(f"video_opd.{place}", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(UserError, match=advice):
        run()


def test_a_running_jobs_folder_is_refused(run, tmp_path):
    with lock_dir(tmp_path / "run"), pytest.raises(UserError, match="Another job"):
        run()


def test_a_runs_config_can_be_used_with_changes(run):
    stored = read_settings(run(steps=None) / "config.yaml")
    again = run(
        "again", **stored | {"epochs": 2, "lora_rank": 2, "out": stored["out"] + "-again"}
    ).with_name("run-again")
    assert (len(metrics(again, "step")), max(metrics(again, "learning_rate"))) == (6, 2e-3)


def test_cut_answers_and_idle_settings_draw_warnings(run, caplog):
    out = run(max_new_tokens=2, method="grpo", estimator="sampled")
    assert metrics(out, "cut") == metrics(out, "answers") == [64, 64]
    assert "raise --max-new-tokens" in caplog.text and "grpo run: teacher, estimator" in caplog.text


def test_grpos_reference_is_the_start(run):
    settings = {"method": "grpo", "teacher": None, "rollouts": 2, "learning_rate": 3e-3}
    free, held = run("free", **settings), run("held", **settings, reference_kl=5)
    assert metrics(held, "loss")[0] == pytest.approx(metrics(free, "loss")[0], abs=1e-4)
    assert metrics(held, "loss")[1] > metrics(free, "loss")[1] + 0.5


def test_thinking_is_stored_and_labels_cannot_teach_it(run):
    out = run(thinking=True, max_new_tokens=4)
    assert json.loads((out / "model" / "video_opd.json").read_text())["thinking"]
    with pytest.raises(UserError, match="hold no reasoning"):
        run("sft", student=out, method="sft", teacher=None)


def test_a_configuration_object_with_changes(demo, tmp_path):
    config = TrainConfig(
        student=demo.student, teacher=demo.teacher, data=demo.train, out=tmp_path, steps=9
    )
    assert train(config, steps=1)["steps"] == 1


def test_trackers_get_each_step_once_across_a_stop(run, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "SILENT": "true",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    sent, log = [], wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, row: sent.append((run.id, row["loss"])) or log(run, row)
    )
    settings = {
        "steps": 4,
        "batch_size": 1,
        "save_every": 2,
        "tensorboard": True,
        "wandb": "project",
    }
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            "video_opd.training.trainer.learning_rate_at", lambda step, *_: 1e-4 + 0 / (4 - step)
        )
        run(**settings)
    losses = metrics(run(**settings), "loss")
    wandb.teardown()
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx(losses)
    assert [loss for _, loss in sent] == [*losses[:3], *losses[2:]] and len(
        {name for name, _ in sent}
    ) == 1
