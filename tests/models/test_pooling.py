"""Averaging SmolVLM2's neighbouring tokens, with --pooled-tokens."""

import json
from unittest import mock

import pytest
import torch
from training.runs import assert_same_weights, train_in

from video_opd.config.model import ModelOptions
from video_opd.engine.session import Completion
from video_opd.models.files import ModelFiles
from video_opd.models.footprint import Footprint
from video_opd.models.pooling import pool, pooling_factor
from video_opd.models.saving import save_model
from video_opd.models.tuning import make_trainable
from video_opd.utils.errors import UserError

COMPLETIONS = [Completion("the red square", (5, 6, 7))]
FRAMES = {"frame_size": 128, "subsecond_times": True, "max_frames": 4}
POOLED = FRAMES | {"pooled_tokens": 4}


@pytest.fixture(scope="module")
def smolvlm(random_model):
    return random_model("smolvlm")


def files_of(folder, **settings):
    return ModelFiles(str(folder), ModelOptions.from_flat(**settings))


def loss(_slice, log_probs):
    return -log_probs[:, 5].sum()


def frame_tokens(model):
    return model.prompt_builder.geometry.fixed_tokens


@pytest.mark.parametrize(
    ("tokens", "limit", "factor"),
    [(64, 16, 2), (64, 63, 2), (64, 15, 4), (64, 64, 1), (64, 1, 8), (81, 20, 3), (1, 1, 1)],
)
def test_the_squares_are_the_smallest_that_tile_the_frame(tokens, limit, factor):
    assert pooling_factor(tokens, limit) == factor


def test_a_frame_that_can_only_pool_to_far_fewer_tokens_is_refused():
    with pytest.raises(UserError, match="or --pooled-tokens 1"):
        pooling_factor(49, 16)


def test_a_token_is_averaged_with_its_neighbours_beside_and_below():
    four_by_four = torch.arange(16.0).reshape(1, 16, 1)

    assert pool(four_by_four, 2).flatten().tolist() == [2.5, 4.5, 10.5, 12.5]


def test_the_student_is_pooled_and_its_teacher_is_not(smolvlm, pair):
    models = pair(smolvlm, str(smolvlm), **POOLED)

    assert frame_tokens(models.student) == 4
    assert frame_tokens(models.teacher) == 16


def test_the_fast_path_has_the_plain_ones_values_and_gradients(smolvlm, demo, load, watch):
    results = {}
    for engine in ("auto", "plain"):
        (model,) = load(smolvlm, engine=engine, **POOLED)
        make_trainable(model, lora_rank=0, lora_alpha=0, checkpointing=False)
        total = watch(model, demo.video, train=True).backward(loss, COMPLETIONS)
        results[engine] = (total, [weight.grad.to_dense() for weight in model.trainable])

    torch.testing.assert_close(results["auto"], results["plain"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pooled_tokens", [4, 1])
def test_the_saved_model_pools_in_stock_transformers(
    pooled_tokens, smolvlm, demo, load, watch, tmp_path
):
    (model,) = load(smolvlm, **FRAMES, pooled_tokens=pooled_tokens)
    # A run saves its model many times.
    save_model(model, tmp_path / "earlier", card="")
    save_model(model, tmp_path / "model", card="")

    (saved,) = load(tmp_path / "model", engine="plain")

    assert saved.files.pooling == 1
    assert frame_tokens(saved) == pooled_tokens
    expected = watch(model, demo.video).log_probs(COMPLETIONS)
    log_probs = watch(saved, demo.video).log_probs(COMPLETIONS)
    torch.testing.assert_close(log_probs, expected, atol=1e-4, rtol=1e-4)


def test_a_pooled_model_takes_its_features_from_the_unpooled_ones_cache(
    smolvlm, demo, load, prefix, tmp_path
):
    (whole,) = load(smolvlm, feature_cache=tmp_path, **FRAMES)
    features = whole.features(prefix(whole, demo.video))
    (pooled,) = load(smolvlm, feature_cache=tmp_path, **POOLED)

    with mock.patch.object(pooled.family, "encode", side_effect=AssertionError):
        pooled_features = pooled.features(prefix(pooled, demo.video))

    torch.testing.assert_close(pooled_features, pool(features, 2))


def test_pooling_changes_the_key_of_stored_answers_only_if_it_changes_the_tokens(smolvlm):
    def key(**settings):
        return files_of(smolvlm, **FRAMES, **settings).spec.cache_settings()

    assert key(pooled_tokens=4) != key()
    assert key(pooled_tokens=16) == key()


def test_the_keys_of_stored_searches_do_not_name_a_pooling_that_is_off(smolvlm):
    assert "pooled_tokens" not in files_of(smolvlm).spec.all_settings()


def test_a_dry_run_counts_the_towers_work_on_every_patch(smolvlm):
    whole = Footprint.of(files_of(smolvlm, **FRAMES))
    pooled = Footprint.of(files_of(smolvlm, **POOLED))

    assert pooled.tower == 4 * whole.tower


def test_another_family_says_that_it_does_not_pool(demo, load, caplog):
    (model,) = load(demo.student, pooled_tokens=1)

    assert "do nothing for this model's frames: pooled_tokens" in caplog.text
    assert model.files.spec.pooled_tokens is None


@pytest.fixture(scope="module")
def job(smolvlm, demo):
    training = {"method": "sft", "lora_rank": 2, "schedule": "constant", "steps": 2}
    return {"student": smolvlm, "data": demo.one, "max_new_tokens": 2, **training, **POOLED}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    return train_in(tmp_path_factory.mktemp("run"), job)


def test_a_trained_model_is_not_pooled_a_second_time(run):
    assert "pooled_tokens" not in json.loads((run.model / "video_opd.json").read_text())
    assert frame_tokens(files_of(run.model, pooled_tokens=4)) == 4


def test_no_adapter_is_saved_that_would_lack_the_pooling(run):
    card = (run.model / "README.md").read_text()

    assert not (run.model / "adapter").exists()
    assert "adapter/" not in card
    assert "--pooled-tokens 4" in card


def test_a_pooled_run_resumes(run, job, tmp_path):
    train_in(tmp_path, job, steps=1)

    assert_same_weights(train_in(tmp_path, job).model, run.model)


def test_a_run_that_continues_from_a_pooled_one_is_pooled_and_validates(run, demo, tmp_path):
    continuing = {"continue_from": run.out, "data": demo.one, "val_data": demo.another, "steps": 1}

    continued = train_in(tmp_path, continuing)

    assert frame_tokens(files_of(continued.model)) == 4


@pytest.mark.parametrize("change", [{"pooled_tokens": 16}, {"frame_size": 64}])
def test_a_run_that_continues_cannot_change_the_pooling(change, run, demo, tmp_path):
    with pytest.raises(UserError, match="must be as there"):
        train_in(tmp_path, {"continue_from": run.out, "data": demo.one}, **change)
