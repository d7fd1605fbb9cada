"""What reaches a model of a video: the frames' times, their sizes, and the budget."""

import re

import helpers
import numpy as np
import pytest
import tiny
import torch

from video_opd.engine.prefill import prefill
from video_opd.processing.vocabulary import Vocabulary
from video_opd.utils.errors import UserError
from video_opd.video.decoding import Video


def marked_times(model, prefix):
    """Return the times, in seconds, that a prefix's text states."""
    text = model.files.tokenizer.decode(prefix.inputs["input_ids"][0])

    # SmolVLM2 writes "Frame from 01:05", and Qwen3-VL "<65.0 seconds>".
    times = []
    for minutes, seconds in re.findall(r"Frame from (\d+):(\d+)", text):
        times.append(60 * int(minutes) + int(seconds))
    for seconds in re.findall(r"<([\d.]+) seconds>", text):
        times.append(float(seconds))
    return times


def count_visual_tokens(model, prefix):
    visual_ids = model.files.token_ids("video", "image")
    return sum(token in visual_ids for token in prefix.inputs["input_ids"][0].tolist())


# Times


@pytest.mark.parametrize(
    ("family", "seconds", "max_frames", "last_time"),
    [
        ("qwen3_vl", 20, 768, 19.2),
        ("qwen3_vl", 60, 8, 55.6),
        ("smolvlm", 20, 768, 19),
        ("smolvlm", 60, 8, 59),
    ],
)
def test_the_markers_run_from_near_the_start_to_near_the_end(
    family, seconds, max_frames, last_time, random_model, load, prefix, tmp_path
):
    (model,) = load(random_model(family), max_frames=max_frames)
    video = helpers.steady(tmp_path / "a.mp4", seconds, 10)

    times = marked_times(model, prefix(model, video))

    assert times[0] < 5
    assert times[-1] == pytest.approx(last_time, abs=0.11)


def test_a_frame_that_stays_on_screen_is_shown_at_every_sampled_time(
    random_model, load, prefix, tmp_path
):
    (model,) = load(random_model("qwen3_vl"))
    video = helpers.write_clip(tmp_path / "a.mp4", [0, 1, 8, 9])

    # A marker has the mean time of its pair of frames.
    assert marked_times(model, prefix(model, video))[:8] == [0.2 + second for second in range(8)]


def test_every_release_gives_one_pair_of_vision_markers_to_a_pair_of_frames(demo, load, prefix):
    (model,) = load(demo.student)

    video_prefix = prefix(model, demo.video)

    is_marker = video_prefix.inputs["input_ids"] == model.network.config.vision_start_token_id
    assert is_marker.sum() == len(video_prefix.frames)


def test_a_model_that_knows_only_the_rate_gets_evenly_spaced_frames(
    random_model, load, prefix, tmp_path
):
    (model,) = load(random_model("qwen2_5_vl"), fps=1)
    video = helpers.write_clip(tmp_path / "a.mp4", [0, 1, 8, 9, 9.5], size=(112, 56))

    video_prefix = prefix(model, video)

    numbers = [helpers.number_of(frame) for frame in np.concatenate(video_prefix.frames)]
    assert numbers == [0, 1, 1, 1, 1, 1, 1, 1, 2, 3]
    assert video_prefix.inputs["second_per_grid_ts"].tolist() == [2.0]


# A second takes 2 positions, and a group has 2 frames.
@pytest.mark.parametrize(("fps", "positions_per_group"), [(0.5, 8), (4, 1)])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_qwen2_5_positions_follow_the_rate_in_sampling_and_in_scoring(
    engine, fps, positions_per_group, random_model, load, prefix, tmp_path, monkeypatch
):
    (model,) = load(random_model("qwen2_5_vl"), fps=fps, engine=engine)
    video_prefix = prefix(model, helpers.steady(tmp_path / "a.mp4", 12, 8))

    positions_by_pass = []
    sampling_logits = []
    choose = Vocabulary.choose

    def record_positions(module, arguments):
        positions_by_pass.append(arguments[1])

    def record_logits(vocabulary, logits, *arguments):
        sampling_logits.append(logits)
        return choose(vocabulary, logits, *arguments)

    model.network.get_decoder().rotary_emb.register_forward_pre_hook(record_positions)
    monkeypatch.setattr(Vocabulary, "choose", record_logits)
    # With no drafts, each row of logits is that of one token of the answer.
    monkeypatch.setattr("video_opd.engine.drafts.Drafter.draft", lambda *_: [])

    session = prefill(model, video_prefix)
    scored = session.log_probs(session.answer(["x"], 1.0, ["seed"]))

    sampled = model.vocabulary.log_probs(torch.cat(sampling_logits), 1)
    torch.testing.assert_close(scored, sampled, atol=1e-4, rtol=0)

    # The fast path reads the video in its first pass only, and the plain path in its last too.
    is_visual = video_prefix.inputs["input_ids"][0] == model.network.config.video_token_id
    visual_indices = is_visual.nonzero()[:, 0]
    passes_over_video = [positions_by_pass[0], positions_by_pass[-1]][: session.passes]
    for positions in passes_over_video:
        # The last three axes are time, height and width.
        group_positions = positions[-3, 0, visual_indices].unique()
        assert set(group_positions.diff().tolist()) == {positions_per_group}


# Sizes and the budget


def test_the_processor_does_not_sample_or_resize_the_frames_again(random_model, load):
    (model,) = load(random_model("qwen3_vl"))
    frames = np.stack([helpers.numbered(index, (96, 32)) for index in range(32)])
    times = [index / 10 for index in range(32)]

    video_prefix = model.prompt_builder.prefix(Video(frames, times, 3.2))

    # The grid counts pairs of frames, and rows and columns of 16 pixels.
    assert video_prefix.inputs["video_grid_thw"].tolist() == [[16, 2, 6]]


@pytest.mark.parametrize(
    ("settings", "grid"), [({}, [4, 12, 20]), ({"max_frame_tokens": 15, "fps": 1}, [2, 6, 10])]
)
def test_max_frame_tokens_and_fps_decide_the_grid(
    settings, grid, random_model, load, prefix, tmp_path
):
    (model,) = load(random_model("qwen3_vl"), **settings)
    video = helpers.steady(tmp_path / "a.mp4", 4, 10, size=(320, 192))

    assert prefix(model, video).inputs["video_grid_thw"].tolist() == [grid]


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm", "qwen2_5_vl"])
@pytest.mark.parametrize(
    ("size", "seconds"),
    [((180, 320), 30), ((320, 180), 30), ((16, 16), 3), ((640, 16), 3), ((320, 180), 0.2)],
)
def test_a_video_of_any_shape_and_length_fits_the_budget(
    family, size, seconds, random_model, load, prefix, tmp_path
):
    (model,) = load(random_model(family), video_tokens=50)
    rate = 5
    video = helpers.steady(tmp_path / "a.mp4", seconds, rate, size=size)

    video_prefix = prefix(model, video)

    assert 4 <= count_visual_tokens(model, video_prefix) <= 50
    assert len(prefill(model, video_prefix).answer(["x"])) == 1

    is_wide_enough_to_read = size[0] > 100
    if is_wide_enough_to_read:
        last_frame = video_prefix.frames[-1, -1]
        assert helpers.number_of(last_frame) >= seconds * rate - 3


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_short_context_thins_the_frames(family, random_model, copy, load, prefix, tmp_path):
    def shorten_context(network):
        network.config.text_config.max_position_embeddings = 800

    folder = copy(random_model(family))
    tiny.edit_network(folder, shorten_context)
    (model,) = load(folder, prompt="{query}", max_new_tokens=6)

    video_prefix = prefix(model, helpers.steady(tmp_path / "a.mp4", 120, 2))

    prefix_tokens = video_prefix.inputs["input_ids"].shape[1]
    question_tokens = len(model.prompt_builder.question("x"))
    assert 400 < prefix_tokens + question_tokens + 6 <= 800
    assert marked_times(model, video_prefix)[-1] > 115


def test_a_budget_below_one_frame_is_refused(random_model, load):
    with pytest.raises(UserError, match="costs this model 4 tokens"):
        load(random_model("smolvlm"), video_tokens=3)
