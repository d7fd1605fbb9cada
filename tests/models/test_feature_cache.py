"""The feature cache is never stale, never half-written, and never over its size."""

import helpers
import pytest
import tiny
import torch

from video_opd.engine.session import Completion
from video_opd.utils.errors import UserError

BRANCH = [Completion("x", (5, 6))]


@pytest.fixture(params=["qwen3_vl", "smolvlm"])
def folder(request, random_model, copy):
    return copy(random_model(request.param))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def encoded(folder, cache, load, watch, monkeypatch):
    """Watches a video through the cache, checks the result, and tells how many frames were encoded."""

    def run(video, **settings):
        (model,), (uncached,) = (
            load(folder, feature_cache=cache, **settings),
            load(folder, **settings),
        )
        expected = watch(uncached, video).log_probs(BRANCH)
        groups, encode = [], model.family.encode
        with monkeypatch.context() as patch:
            patch.setattr(
                model.family,
                "encode",
                lambda *given, **named: groups.extend(given[2]) or encode(*given, **named),
            )
            torch.testing.assert_close(
                watch(model, video).log_probs(BRANCH), expected, atol=1e-5, rtol=0
            )
        return len(groups) * model.prompt_builder.geometry.temporal_patch_size

    return run


def test_frames_are_known_by_content(encoded, tmp_path):
    lossless = {"options": {"crf": "0"}}
    assert encoded(helpers.steady(tmp_path / "a.mp4", 2, 2, **lossless)) == 4
    assert encoded(tmp_path / "a.mp4") == 0
    assert encoded(helpers.steady(tmp_path / "longer.mp4", 3, 2, **lossless)) == 2


def test_a_changed_video_setting_or_model_misses(encoded, folder, tmp_path):
    video = helpers.steady(tmp_path / "a.mp4", 2, 2)
    assert encoded(video) == 4
    helpers.steady(video, 2, 2, draw=lambda index, size: helpers.numbered(99 - index, size))
    assert encoded(video) == 4
    assert encoded(video, dtype="bfloat16") == 4
    stored = folder / "processor_config.json"
    stored.write_text(stored.read_text().replace("0.5", "0.4"))  # the pixels' mean and deviation
    assert encoded(video) == 4
    tiny.edit_network(folder, lambda network: network.lm_head.weight.mul_(2))
    assert (
        encoded(video) == 0
    )  # training changes only the language model, so the student's entries stay good
    tiny.edit_network(folder, lambda network: next(network.parameters()).add_(0.01))
    assert encoded(video) == 4


def test_a_half_written_entry_is_not_read(encoded, cache, tmp_path):
    video = helpers.steady(tmp_path / "a.mp4", 2, 2)
    encoded(video)
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-10])
    assert encoded(video) == 4
    assert encoded(video) == 0


def test_the_oldest_entries_go_and_other_files_stay(encoded, cache, tmp_path):
    old = helpers.steady(tmp_path / "old.mp4", 2, 2)
    new = helpers.steady(
        tmp_path / "new.mp4", 2, 2, draw=lambda index, size: helpers.numbered(99 - index, size)
    )
    encoded(old)
    limit = 1.2 * sum(entry.stat().st_size for entry in cache.iterdir())
    (cache / "notes.txt").touch()
    assert [encoded(video, feature_cache_gb=limit / 1e9) for video in (new, new, old)] == [4, 0, 4]
    assert sum(entry.stat().st_size for entry in cache.iterdir()) <= limit
    assert (cache / "notes.txt").exists()


def test_the_plain_path_refuses_a_cache(random_model, load, cache):
    with pytest.raises(UserError, match="needs a fast path"):
        load(random_model("qwen3_5"), feature_cache=cache)
