"""Fitting a video into a token budget: which frames, and how large."""

import math
from dataclasses import dataclass

import numpy as np

from video_opd.config.inputs import InputSpec
from video_opd.processing.shapes import best_shape, cheapest, shape_with_side
from video_opd.utils.errors import UserError
from video_opd.video.decoding import FramePlan, frame_count

MIN_FRAMES = 4
_WIDEST_ASPECT = (
    2.4  # of usual footage; at one frame size, wider frames are cheaper, so more of them fit
)
_TEXT_ROOM = 1024  # tokens of context kept for the prompt and the query


@dataclass(frozen=True)
class Geometry:
    """What a model pays for frames. They are encoded in groups: two to a group in Qwen, one in SmolVLM."""

    temporal_patch_size: int
    pixels_per_token_side: (
        int | None
    )  # pixels along a token's side, in models that take any frame size
    fixed_size: tuple[int, int] | None  # the one frame size of the other models
    fixed_tokens: int  # and what a group costs them
    marker_tokens: int  # text that comes with each group, such as its time
    reads_times: (
        bool  # the prompt states each group's time; otherwise the model knows at most the rate
    )
    context: int

    def max_frames(self, spec: InputSpec, aspect: float | None = None) -> int:
        """Frames get fewer before they get too small. How small one can be depends on its shape."""
        least = self.fixed_tokens
        if self.pixels_per_token_side and spec.frame_size:
            least = math.prod(
                shape_with_side(aspect or 1.0, spec.frame_size, self.pixels_per_token_side)
            )
        elif self.pixels_per_token_side:
            least = cheapest(aspect, spec.min_frame_tokens) if aspect else spec.min_frame_tokens
            least = min(least, self.most_tokens(spec, 1), spec.video_tokens) or 1
        if spec.video_tokens < least:
            raise UserError(
                f"A frame costs this model {least} tokens. Raise --video-tokens to at least that."
            )
        groups = min(spec.video_tokens // least, self.room(spec) // (least + self.marker_tokens))
        if groups < 1:
            raise UserError(
                f"No frame fits this model's context of {self.context}. Lower --max-new-tokens."
            )
        return min(spec.max_frames, groups * self.temporal_patch_size)

    def plan(self, spec: InputSpec, duration: float, size: tuple[int, int]) -> FramePlan:
        """Frames at the spec's rate. If those are too many or too few, frames spread from start to end."""
        wanted = frame_count(duration, spec.fps)
        count = min(max(wanted, MIN_FRAMES), self.max_frames(spec, max(size) / min(size)))
        if count == wanted:
            times = np.arange(count) / spec.fps
        else:
            times = np.linspace(0, duration, count) if count > 1 else np.array([duration / 2])
        size = self._fit(
            spec, size, self.most_tokens(spec, math.ceil(count / self.temporal_patch_size))
        )
        return FramePlan(tuple(times.tolist()), size, even=not self.reads_times)

    def most_tokens(self, spec: InputSpec, groups: int) -> int:
        """For each of so many."""
        share = min(spec.video_tokens // groups, self.room(spec) // groups - self.marker_tokens)
        return max(0, min(share, spec.max_frame_tokens))

    def frame_tokens(self, plan: FramePlan) -> int:
        return (
            plan.size[0] * plan.size[1] // self.pixels_per_token_side**2
            if self.pixels_per_token_side
            else self.fixed_tokens
        )

    @property
    def pixel_values_per_token(self) -> int:
        """The numbers that go into the vision tower for each token that comes out."""
        area = (
            self.pixels_per_token_side**2
            if self.pixels_per_token_side
            else math.prod(self.fixed_size or (384, 384)) // self.fixed_tokens
        )
        return 3 * self.temporal_patch_size * area

    def tokens(self, plan: FramePlan) -> int:
        """Of the frames and their markers."""
        return math.ceil(len(plan.times) / self.temporal_patch_size) * (
            self.frame_tokens(plan) + self.marker_tokens
        )

    def longest(self, spec: InputSpec) -> int:
        """The most tokens of any video. Markers come on top of the budget, so more and smaller frames can cost more."""
        most, each = (
            math.ceil(self.max_frames(spec) / self.temporal_patch_size),
            spec.max_frame_tokens,
        )
        if self.pixels_per_token_side and spec.frame_size:
            most = math.ceil(self.max_frames(spec, _WIDEST_ASPECT) / self.temporal_patch_size)
            each = math.prod(shape_with_side(1.0, spec.frame_size, self.pixels_per_token_side))
        sizes = (
            min(spec.video_tokens // groups, each)
            if self.pixels_per_token_side
            else self.fixed_tokens
            for groups in range(1, most + 1)
        )
        return min(
            self.room(spec),
            max(groups * (size + self.marker_tokens) for groups, size in enumerate(sizes, 1)),
        )

    def room(self, spec: InputSpec) -> int:
        return self.context - spec.max_new_tokens - min(_TEXT_ROOM, self.context // 4)

    def _fit(self, spec: InputSpec, size: tuple[int, int], tokens: int) -> tuple[int, int]:
        """The size in whole cells that is closest to the video's own and costs at most `tokens`."""
        width, height = size
        if (
            self.pixels_per_token_side is None
        ):  # unless we know the size, the processor resizes, from something modest
            scale = min(1.0, 1024 / max(size))
            return self.fixed_size or (max(1, round(width * scale)), max(1, round(height * scale)))
        aspect = max(size) / min(size)
        if spec.frame_size:
            long, short = shape_with_side(aspect, spec.frame_size, self.pixels_per_token_side)
        else:
            own = max(
                round(width / self.pixels_per_token_side)
                * round(height / self.pixels_per_token_side),
                cheapest(aspect, spec.min_frame_tokens),
            )
            long, short = best_shape(aspect, spec.min_frame_tokens, min(own, tokens))
        columns, rows = (long, short) if width >= height else (short, long)
        return columns * self.pixels_per_token_side, rows * self.pixels_per_token_side
