"""Training changes a model of any family as it should, and the saved model is the trained one."""

from types import SimpleNamespace

import helpers
import peft
import pytest
import torch
from tiny import weights
from training.runs import changed_weights, train_in
from transformers import AutoModelForImageTextToText

from video_opd import Grounder, evaluate
from video_opd.engine.session import Completion
from video_opd.models.saving import save_model
from video_opd.models.tuning import make_trainable

FAMILIES = ["qwen3_vl", "smolvlm", "qwen2_5_vl", "qwen3_5", "llava_onevision"]
COMPLETIONS = [Completion("the red square", (5, 6))]


@pytest.mark.parametrize(
    "setting", [{}, {"estimator": "sampled"}, {"lora_rank": 8}, {"dtype": "bfloat16"}], ids=str
)
def test_distillation_lowers_the_kl_on_held_out_videos(setting, opd_job, demo, tmp_path):
    job = opd_job | {"steps": 20, "batch_size": 3, "rollouts": 4}
    summary = train_in(tmp_path / "run", job, val_data=demo.test, val_every=20, **setting).summary
    assert summary["best"]["kl"] < 0.8 * summary["start"]["kl"]


def test_sft_learns_to_write_a_label_in_the_answer_format(demo, tmp_path):
    row = {"video": str(demo.video), "query": "x", "start": 1.25, "end": 3}
    job = {
        "student": demo.student,
        "method": "sft",
        "data": helpers.write_rows(tmp_path / "row.jsonl", [row]),
        "answer_format": "{start:.2f} to {end}",
        "max_new_tokens": 16,
        "device": "cpu",
    }
    run = train_in(tmp_path / "run", job, learning_rate=5e-3, steps=80)

    (grounding,) = Grounder(run.out).ground(demo.video, "x")
    assert grounding.answer == "1.25 to 3.0"


def test_the_reference_of_grpo_is_the_start(opd_job, tmp_path):
    job = opd_job | {"method": "grpo", "teacher": None, "rollouts": 2, "learning_rate": 3e-3}
    free_losses = train_in(tmp_path / "free", job).metric("loss")
    anchored_losses = train_in(tmp_path / "anchored", job, reference_kl=5).metric("loss")

    assert anchored_losses[0] == pytest.approx(free_losses[0], abs=1e-4)
    assert anchored_losses[1] > free_losses[1] + 0.5


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_saves_and_evaluates(
    family, lora_rank, random_model, opd_job, demo, tmp_path
):
    student = random_model(family)
    rows_of_two_videos = helpers.read_rows(demo.train)[3:5]
    data = helpers.write_rows(tmp_path / "rows.jsonl", rows_of_two_videos)
    job = opd_job | {"student": student, "teacher": random_model(family, 1), "data": data}
    small_inputs = {"max_new_tokens": 3, "max_frames": 4, "prompt": "{query}"}
    memory = {"lora_rank": lora_rank, "activation_checkpointing": True}
    run = train_in(tmp_path / "run", job, **small_inputs, **memory)

    _, loading = AutoModelForImageTextToText.from_pretrained(run.model, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]

    trained_names = " ".join(changed_weights(student, run.model))
    assert "q_proj" in trained_names
    assert ("embed_tokens" in trained_names) == (lora_rank == 0)
    for frozen_part in ("vis", "connector", "projector"):
        assert frozen_part not in trained_names

    assert evaluate(run.model, data, demo.folder)["samples"] == 2


def test_lora_alpha_scales_the_change(opd_job, demo, tmp_path):
    def total_change(alpha):
        run = train_in(tmp_path / str(alpha), opd_job, lora_rank=2, lora_alpha=alpha, steps=1)
        before = weights(demo.student)
        after = weights(run.model)
        return sum((after[name] - before[name]).abs().sum() for name in before)

    assert total_change(8) / total_change(2) == pytest.approx(4, rel=0.02)


@pytest.fixture(scope="module")
def lora(demo, load, watch, tmp_path_factory):
    """Return a model with a random LoRA, the folder that it was saved to, and its scores before."""
    (model,) = load(demo.student)
    start_log_probs = watch(model, demo.video).log_probs(COMPLETIONS)

    torch.manual_seed(0)
    for weight in make_trainable(model, 4, 12, checkpointing=False):
        torch.nn.init.normal_(weight, std=0.05)
    log_probs = watch(model, demo.video).log_probs(COMPLETIONS)
    assert (log_probs - start_log_probs).abs().max() > 0.1

    folder = tmp_path_factory.mktemp("lora") / "model"
    save_model(model, folder, "")
    return SimpleNamespace(model=model, folder=folder, log_probs=log_probs)


def test_saving_a_lora_leaves_the_model_in_training_as_it_is(lora, demo, watch):
    assert torch.equal(watch(lora.model, demo.video).log_probs(COMPLETIONS), lora.log_probs)


def test_a_saved_lora_scores_as_the_one_in_training(lora, demo, load, watch):
    (saved,) = load(lora.folder)
    log_probs = watch(saved, demo.video).log_probs(COMPLETIONS)
    torch.testing.assert_close(log_probs, lora.log_probs, atol=1e-4, rtol=0)


def test_peft_merges_the_saved_adapter_into_the_saved_weights(lora, demo, load):
    (start,) = load(demo.student)
    adapted = peft.PeftModel.from_pretrained(start.network, lora.folder / "adapter")
    merged = adapted.merge_and_unload().state_dict()

    expected = {name: merged[name] for name in weights(demo.student)}
    torch.testing.assert_close(weights(lora.folder), expected)
