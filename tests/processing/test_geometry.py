"""How a token budget is divided between the number of frames and their size."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from video_opd.config.inputs import InputSpec
from video_opd.processing.geometry import Geometry

TOKEN_SIDE = 32  # pixels
QWEN = Geometry(
    temporal_patch_size=2,
    pixels_per_token_side=TOKEN_SIDE,
    fixed_size=None,
    fixed_tokens=4,
    marker_tokens=9,
    reads_times=True,
    context=2**18,
)
USUAL_SIZES = [(1920, 1080), (1080, 1920), (640, 480), (720, 720), (2560, 1080), (320, 180)]


def group_count(plan):
    return math.ceil(len(plan.times) / QWEN.temporal_patch_size)


@pytest.mark.parametrize(("tokens", "columns", "rows"), [(21, 6, 3), (27, 6, 3), (66, 11, 6)])
def test_a_few_tokens_are_spent_on_the_videos_own_shape(tokens, columns, rows):
    plan = QWEN.plan(InputSpec(max_frame_tokens=tokens), 2, (1920, 1080))

    assert plan.size == (columns * TOKEN_SIDE, rows * TOKEN_SIDE)


@given(
    size=st.sampled_from(USUAL_SIZES),
    duration=st.floats(0.1, 4000),
    budget=st.integers(256, 16384),
    min_tokens=st.sampled_from([4, 16, 64, 100]),
)
def test_frames_get_fewer_before_they_get_small_or_stretched(size, duration, budget, min_tokens):
    spec = InputSpec(video_tokens=budget, min_frame_tokens=min_tokens)
    plan = QWEN.plan(spec, duration, size)

    frame_tokens = QWEN.frame_tokens(plan)
    assert frame_tokens >= min_tokens
    assert frame_tokens <= budget // group_count(plan)

    stretch = (plan.size[0] / plan.size[1]) / (size[0] / size[1])
    assert 1 / 1.131 < stretch < 1.131

    has_dropped_frames = len(plan.times) < min(spec.fps * duration - 1, spec.max_frames)
    if has_dropped_frames:
        assert (group_count(plan) + 1) * frame_tokens > budget


@given(
    duration=st.floats(0.01, 1e4),
    size=st.tuples(st.integers(1, 8192), st.integers(1, 8192)),
    budget=st.integers(1, 20000),
    fps=st.floats(0.01, 60),
)
def test_any_plan_fits_the_budget_and_covers_the_video(duration, size, budget, fps):
    plan = QWEN.plan(InputSpec(fps=fps, video_tokens=budget), duration, size)

    width, height = plan.size
    assert width % TOKEN_SIDE == 0
    assert height % TOKEN_SIDE == 0
    assert 0 < group_count(plan) * width * height // TOKEN_SIDE**2 <= budget

    assert plan.times[0] == 0
    assert duration - 1 / fps - 0.002 <= plan.times[-1] <= duration
