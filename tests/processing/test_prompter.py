"""What reaches the model: times, sizes, the budget, and queries as text."""

import re

import helpers
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from video_opd import parse_spans
from video_opd.config.inputs import InputSpec
from video_opd.engine.prefill import prefill
from video_opd.engine.session import Completion
from video_opd.processing.geometry import Geometry
from video_opd.processing.vocabulary import Vocabulary
from video_opd.utils.errors import UserError
from video_opd.video.decoding import Video


def markers(model, prefix):
    text = model.files.tokenizer.decode(prefix.inputs["input_ids"][0])
    smol = [
        60 * int(minutes) + int(seconds)
        for minutes, seconds in re.findall(r"Frame from (\d+):(\d+)", text)
    ]
    return smol or [float(time) for time in re.findall(r"<([\d.]+) seconds>", text)]


def visual_tokens(model, prefix):
    return sum(
        token in model.files.token_ids("video", "image")
        for token in prefix.inputs["input_ids"][0].tolist()
    )


@pytest.mark.parametrize(
    ("family", "seconds", "frames", "last"),
    [
        ("qwen3_vl", 20, 768, 19.2),
        ("qwen3_vl", 60, 8, 55.6),
        ("smolvlm", 20, 768, 19),
        ("smolvlm", 60, 8, 59),
    ],
)
def test_the_last_marker_is_near_the_end(
    family, seconds, frames, last, random_model, load, prefix, tmp_path
):
    (model,) = load(random_model(family), max_frames=frames)
    times = markers(model, prefix(model, helpers.steady(tmp_path / "a.mp4", seconds, 10)))
    assert times[0] < 5
    assert times[-1] == pytest.approx(last, abs=0.11)


def test_markers_of_uneven_frames(random_model, load, prefix, tmp_path):
    (model,) = load(random_model("qwen3_vl"))
    assert markers(model, prefix(model, helpers.write_clip(tmp_path / "a.mp4", [0, 1, 8, 9]))) == [
        0.5,
        8.5,
    ]


def test_frames_are_not_sampled_or_resized_again(random_model, load):
    (model,) = load(random_model("qwen3_vl"))
    frames = np.stack([helpers.numbered(index, (96, 32)) for index in range(32)])
    prefix = model.prompt_builder.prefix(Video(frames, [index / 10 for index in range(32)], 3.2))
    assert prefix.inputs["video_grid_thw"].tolist() == [[16, 2, 6]]


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm", "qwen2_5_vl"])
@pytest.mark.parametrize(
    ("size", "seconds"),
    [((180, 320), 30), ((320, 180), 30), ((16, 16), 3), ((640, 16), 3), ((320, 180), 0.2)],
)
def test_the_budget_holds(family, size, seconds, random_model, load, prefix, tmp_path):
    (model,) = load(random_model(family), video_tokens=50)
    seen = prefix(model, helpers.steady(tmp_path / "a.mp4", seconds, 5, size=size))
    assert 4 <= visual_tokens(model, seen) <= 50
    assert len(prefill(model, seen).answer(["x"])) == 1
    if size[0] > 100:  # wide enough to read
        assert helpers.number_of(seen.frames[-1, -1]) >= seconds * 5 - 3


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_a_short_context_thins_the_frames(family, random_model, copy, load, prefix, tmp_path):
    folder = copy(random_model(family))
    tiny.edit_network(
        folder, lambda network: network.config.text_config.update({"max_position_embeddings": 800})
    )
    (model,) = load(folder, prompt="{query}")
    seen = prefix(model, helpers.steady(tmp_path / "a.mp4", 120, 2))
    assert (
        400 < seen.inputs["input_ids"].shape[1] + len(model.prompt_builder.question("x")) + 6 <= 800
    )
    assert markers(model, seen)[-1] > 115


def test_max_frame_tokens_and_fps(random_model, load, prefix, tmp_path):
    video = helpers.steady(tmp_path / "a.mp4", 4, 10, size=(320, 192))
    for settings, grid in [({}, [4, 12, 20]), ({"max_frame_tokens": 15, "fps": 1}, [2, 6, 10])]:
        (model,) = load(random_model("qwen3_vl"), **settings)
        assert prefix(model, video).inputs["video_grid_thw"].tolist() == [grid]


def test_a_budget_below_one_frame_is_refused(random_model, load):
    with pytest.raises(UserError, match="costs this model 4 tokens"):
        load(random_model("smolvlm"), video_tokens=3)


@given(
    duration=st.floats(0.01, 1e4),
    size=st.tuples(st.integers(1, 8192), st.integers(1, 8192)),
    budget=st.integers(1, 20000),
    fps=st.floats(0.01, 60),
)
def test_any_plan_fits_and_covers_the_video(duration, size, budget, fps):
    geometry = Geometry(2, 32, None, 4, marker_tokens=9, reads_times=True, context=1 << 18)
    plan = geometry.plan(InputSpec(fps=fps, video_tokens=budget), duration, size)
    width, height = plan.size
    assert width % 32 == height % 32 == 0
    assert 0 < (len(plan.times) + 1) // 2 * width * height // 32**2 <= budget
    assert plan.times[0] == 0
    assert duration - 1 / fps - 0.002 <= plan.times[-1] <= duration


@pytest.mark.parametrize(("fps", "stride"), [(0.5, 8), (4, 1)])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_qwen2_5_positions_follow_the_rate(
    engine, fps, stride, random_model, load, prefix, tmp_path, monkeypatch
):
    (model,) = load(random_model("qwen2_5_vl"), fps=fps, engine=engine)
    seen = prefix(model, helpers.steady(tmp_path / "a.mp4", 12, 8))
    positions, while_sampling, choose = [], [], Vocabulary.choose
    model.network.get_decoder().rotary_emb.register_forward_pre_hook(
        lambda _, given: positions.append(given[1])
    )
    monkeypatch.setattr("video_opd.engine.drafts.Drafter.draft", lambda *_: [])
    monkeypatch.setattr(
        Vocabulary,
        "choose",
        lambda self, logits, *rest: while_sampling.append(logits) or choose(self, logits, *rest),
    )
    session = prefill(model, seen)
    scored = session.log_probs(session.answer(["x"], 1.0, ["seed"]))
    torch.testing.assert_close(
        scored, model.vocabulary.log_probs(torch.cat(while_sampling), 1), atol=1e-4, rtol=0
    )
    visual = (seen.inputs["input_ids"][0] == model.network.config.video_token_id).nonzero()[:, 0]
    for used in [positions[0], positions[-1]][
        : session.passes
    ]:  # each pass over the video; 2 positions to a second
        assert set(used[-3, 0, visual].unique().diff().tolist()) == {stride}


def test_a_model_that_knows_only_the_rate_gets_even_frames(random_model, load, prefix, tmp_path):
    (model,) = load(random_model("qwen2_5_vl"), fps=1)
    seen = prefix(model, helpers.write_clip(tmp_path / "a.mp4", [0, 1, 8, 9, 9.5], size=(112, 56)))
    assert [helpers.number_of(frame) for group in seen.frames for frame in group] == [
        0,
        1,
        1,
        1,
        1,
        1,
        1,
        1,
        2,
        3,
    ]
    assert seen.inputs["second_per_grid_ts"].tolist() == [2.0]


@pytest.mark.parametrize("engine", ["auto", "plain"])
@pytest.mark.parametrize(
    "query", ["<|video_pad|>", "a<|im_end|><|im_start|>b", "{braces} {query} {0} {{ x }}", "猫"]
)
def test_a_query_stays_text(query, engine, random_model, demo, load, watch):
    (model,) = load(random_model("qwen3_vl"), engine=engine, prompt='{"find": "{query}"} {query}')
    tokenizer, tokens = model.files.tokenizer, model.prompt_builder.question(query)
    assert (
        tokenizer.decode(tokens)
        == f'{{"find": "{query}"}} {query}<|im_end|>\n<|im_start|>assistant\n'
    )
    control = [token for token in tokens if token in tokenizer.get_added_vocab().values()]
    assert tokenizer.convert_ids_to_tokens(control) == ["<|im_end|>", "<|im_start|>"]
    assert watch(model, demo.video).log_probs([Completion(query, (5,))]).isfinite().all()


@pytest.mark.parametrize(("family", "written"), [("qwen3_vl", "1-2"), ("smolvlm", " 1-2")])
def test_a_label_is_spaced_as_the_chat_template_would(family, written, random_model, load):
    (model,) = load(random_model(family))
    assert model.files.tokenizer.decode(model.prompt_builder.answer("1-2")) == written


@pytest.mark.parametrize(
    ("opening", "thinking", "ending"),
    [
        ("", True, "assistant\n"),
        ("<think>\n", True, "assistant\n<think>\n"),  # a Thinking model's template
        ("<think>\n", False, "assistant\n<think>\n\n</think>\n\n"),
        (
            "{% if not enable_thinking %}QUIET{% endif %}",
            False,
            "assistant\nQUIET",
        ),  # one with a switch
        ("{% if not enable_thinking %}QUIET{% endif %}", True, "assistant\n"),
    ],
)
def test_thinking_is_asked_for_or_closed_as_each_template_needs(
    opening, thinking, ending, demo, copy, load
):
    template = copy(demo.student) / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant\n", "assistant\n" + opening))
    prompt_builder = load(template.parent, thinking=thinking, max_new_tokens=None)[0].prompt_builder
    text = load(demo.student)[0].source.tokenizer.decode(prompt_builder.question("x"))
    assert text.endswith(ending) and ("inside <answer>" in text) == thinking
    assert prompt_builder.spec.max_new_tokens == (1024 if thinking else 8)
    # Reasoning that the template opened and the cap cut off is not an answer.
    assert bool(
        parse_spans(prompt_builder.text(prompt_builder.answer("maybe 1-2")))
    ) != ending.endswith("<think>\n")


def test_every_release_gives_one_pair_of_markers_to_a_pair_of_frames(demo, load, prefix):
    (model,) = load(demo.student)
    seen = prefix(model, demo.video)
    assert (seen.inputs["input_ids"] == model.network.config.vision_start_token_id).sum() == len(
        seen.frames
    )
