"""How a budget is divided between the number of frames and their size."""

import helpers
import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd import evaluate, train
from video_opd.config.inputs import InputSpec
from video_opd.config.model import ModelOptions
from video_opd.models.files import ModelFiles
from video_opd.processing.geometry import Geometry

QWEN = Geometry(
    group=2,
    cell=32,
    fixed_size=None,
    fixed_tokens=0,
    marker_tokens=9,
    reads_times=True,
    context=2**18,
)
SIZES = st.sampled_from(
    [(1920, 1080), (1080, 1920), (640, 480), (720, 720), (2560, 1080), (320, 180)]
)


def cells(tokens, **spec):
    return tuple(
        side // 32
        for side in QWEN.plan(InputSpec(max_frame_tokens=tokens, **spec), 2, (1920, 1080)).size
    )


def test_a_few_tokens_are_spent_on_the_videos_own_shape():
    assert [cells(tokens) for tokens in (21, 27, 66)] == [(6, 3), (6, 3), (11, 6)]
    assert [cells(tokens, legacy_inputs=True) for tokens in (21, 27, 66)] == [
        (5, 3),
        (6, 4),
        (11, 6),
    ]


@given(SIZES, st.floats(0.1, 4000), st.integers(256, 16384), st.sampled_from([4, 16, 64, 100]))
def test_frames_get_fewer_before_they_get_small_or_stretched(size, duration, budget, floor):
    plan = QWEN.plan(InputSpec(video_tokens=budget, min_frame_tokens=floor), duration, size)
    groups, tokens = -(-len(plan.times) // 2), QWEN.frame_tokens(plan)
    assert floor <= tokens <= budget // groups
    assert 1 / 1.131 < plan.size[0] / plan.size[1] / (size[0] / size[1]) < 1.131
    if len(plan.times) < min(2 * duration - 1, 768):
        assert (groups + 1) * tokens > budget


def test_timelens_warns_below_its_floor_and_gets_no_full_stop(random_model, copy, caplog):
    folder = copy(random_model("qwen3_vl"))
    name = str(folder.rename(folder.with_name("TimeLens-8B")))
    floored, plain, legacy = (
        ModelFiles(name, ModelOptions.from_flat(**how)).prompt_builder
        for how in ({"min_frame_tokens": 64}, {}, {"legacy_inputs": True})
    )
    assert floored.geometry.frame_tokens(floored.plan(384, (1280, 720))) == 66 and not caplog.text
    for _ in range(2):
        plain.plan(384, (1280, 720))
    assert (
        caplog.text.count(
            "needs at least 64 tokens a frame, and gets 18 on a video of 384 s. Give --min-frame"
        )
        == 1
    )
    assert (
        plain.question("A door opens.")
        == plain.question("A door opens")
        == legacy.question("A door opens")
    )
    assert (
        legacy.question("A door opens.") != legacy.question("A door opens")
        and ".'" not in plain.plain_text("It opens.")[:70]
    )


def test_a_model_keeps_the_frames_that_it_was_trained_on(random_model, demo, tmp_path, caplog):
    assert ModelFiles(str(demo.student), ModelOptions.from_flat()).spec.legacy_inputs
    run = train(
        student=demo.student, method="sft", data=demo.one, steps=1, min_frame_tokens=9, out=tmp_path
    )
    assert ModelFiles(run["model"], ModelOptions.from_flat()).prompt_builder.plan(
        8, (64, 64)
    ).size == (
        96,
        96,
    )
    ModelFiles(run["model"], ModelOptions.from_flat(min_frame_tokens=4)).prompt_builder.plan(
        8, (64, 64)
    )
    assert "needs at least 9 tokens" in caplog.text


def test_folders_of_the_first_release_go_on_with_its_frames(random_model, demo, tmp_path):
    how = {
        "student": random_model("qwen3_vl"),
        "method": "sft",
        "data": demo.one,
        "max_new_tokens": 2,
        "out": tmp_path / "run",
    }
    train(**how, steps=1, legacy_inputs=True)
    config = tmp_path / "run" / "config.yaml"
    config.write_text(config.read_text().replace("legacy_inputs: true\n", ""))
    assert ModelFiles(train(**how, steps=2)["model"], ModelOptions.from_flat()).spec.legacy_inputs
    job = {
        "model": how["student"],
        "data": demo.one,
        "out": tmp_path / "eval",
        "max_new_tokens": 2,
        "confidence": "none",
    }
    assert evaluate(**job, legacy_inputs=True) == evaluate(**job)
    with pytest.raises(ValueError, match=r"differs in .*min_frame_tokens"):
        evaluate(**job, min_frame_tokens=9)
    assert helpers.metrics(tmp_path / "run", "step") == [1, 2]
