"""The feature cache is never stale, never half-written, and never over its size."""

from unittest import mock

import helpers
import pytest
import tiny
import torch

from video_opd.engine.session import Completion
from video_opd.utils.errors import UserError

COMPLETIONS = [Completion("x", (5, 6))]


def other_frame(index, size):
    return helpers.numbered(99 - index, size)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.fixture(params=["qwen3_vl", "smolvlm"])
def model_folder(request, random_model, copy):
    return copy(random_model(request.param))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def frames_encoded(model_folder, cache, load, watch):
    """Return a function that reads a video through the cache, and counts the frames it encodes.

    It also checks that the model's scores are those that it gives with no cache.
    """

    def count(video, **settings):
        (uncached_model,) = load(model_folder, **settings)
        expected = watch(uncached_model, video).log_probs(COMPLETIONS)

        (model,) = load(model_folder, feature_cache=cache, **settings)
        with mock.patch.object(model.family, "encode", wraps=model.family.encode) as encode:
            log_probs = watch(model, video).log_probs(COMPLETIONS)
        torch.testing.assert_close(log_probs, expected, atol=1e-5, rtol=0)

        group_count = 0
        for call in encode.call_args_list:
            _network, _prefix, groups = call.args
            group_count += len(groups)
        return group_count * model.prompt_builder.geometry.temporal_patch_size

    return count


@pytest.fixture
def cached_video(model_folder, cache, load, watch, tmp_path):
    """Return a lossless video of 4 frames, whose features are in the cache."""
    video = helpers.steady(tmp_path / "cached.mp4", 2, 2, options={"crf": "0"})
    (model,) = load(model_folder, feature_cache=cache)
    watch(model, video)
    return video


def test_a_video_is_encoded_only_once(frames_encoded, tmp_path):
    video = helpers.steady(tmp_path / "a.mp4", 2, 2)

    assert frames_encoded(video) == 4
    assert frames_encoded(video) == 0


def test_frames_are_recognised_in_another_video(cached_video, frames_encoded, tmp_path):
    longer_video = helpers.steady(tmp_path / "longer.mp4", 3, 2, options={"crf": "0"})

    assert frames_encoded(longer_video) == 2


def test_a_changed_video_is_encoded_again(cached_video, frames_encoded):
    helpers.steady(cached_video, 2, 2, draw=other_frame)

    assert frames_encoded(cached_video) == 4


def test_another_dtype_encodes_again(cached_video, frames_encoded):
    assert frames_encoded(cached_video, dtype="bfloat16") == 4


def test_another_normalisation_encodes_again(cached_video, frames_encoded, model_folder):
    # The pixels' mean and deviation are 0.5.
    settings_file = model_folder / "processor_config.json"
    settings_file.write_text(settings_file.read_text().replace("0.5", "0.4"))

    assert frames_encoded(cached_video) == 4


def test_a_changed_vision_tower_encodes_again(cached_video, frames_encoded, model_folder):
    tiny.edit_network(model_folder, lambda network: next(network.parameters()).add_(0.01))

    assert frames_encoded(cached_video) == 4


def test_entries_stay_good_when_the_language_model_trains(
    cached_video, frames_encoded, model_folder
):
    tiny.edit_network(model_folder, lambda network: network.lm_head.weight.mul_(2))

    assert frames_encoded(cached_video) == 0


def test_a_half_written_entry_is_replaced(cached_video, frames_encoded, cache):
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-10])

    assert frames_encoded(cached_video) == 4
    assert frames_encoded(cached_video) == 0


def test_a_full_cache_drops_its_oldest_entries_and_no_other_file(
    cached_video, frames_encoded, cache, tmp_path
):
    new_video = helpers.steady(tmp_path / "new.mp4", 2, 2, draw=other_frame)
    max_bytes = 1.2 * size_of(cache)  # room for one of the two videos
    max_gb = max_bytes / 1e9
    (cache / "notes.txt").touch()

    assert frames_encoded(new_video, feature_cache_gb=max_gb) == 4
    assert frames_encoded(new_video, feature_cache_gb=max_gb) == 0
    assert frames_encoded(cached_video, feature_cache_gb=max_gb) == 4

    assert size_of(cache) <= max_bytes
    assert (cache / "notes.txt").exists()


def test_the_plain_path_refuses_a_cache(random_model, load, cache):
    with pytest.raises(UserError, match="needs a fast path"):
        load(random_model("llava_onevision"), feature_cache=cache)
