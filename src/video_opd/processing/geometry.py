"""Fitting a video into a token budget: which frames to take, and how large they are.

A model encodes frames in groups, of two in Qwen and of one in SmolVLM. What the settings call the
tokens of a frame are those of its whole group.
"""

import math
from dataclasses import dataclass

import numpy as np

from video_opd.config.inputs import InputSpec
from video_opd.processing.shapes import best_shape, cheapest, shape_with_side
from video_opd.utils.errors import UserError
from video_opd.video.decoding import FramePlan, frame_count

MIN_FRAMES = 4

# That of cinema, the widest usual footage. At one --frame-size, wider frames are cheaper, so more
# of them fit.
_WIDEST_ASPECT = 2.4
_TEXT_ROOM = 1024  # tokens of context that are kept for the prompt and the query
_MAX_SIDE_FOR_PROCESSOR = 1024  # pixels, of frames that the processor will resize again
_USUAL_FIXED_SIZE = (384, 384)  # SigLIP's, assumed where a model's one size is not known
_COLOUR_CHANNELS = 3


@dataclass(frozen=True)
class Geometry:
    """What frames cost a model, and so how many of them fit a budget, and at what size."""

    temporal_patch_size: int  # the frames in a group
    pixels_per_token_side: int | None  # None in a model that takes only one frame size
    fixed_size: tuple[int, int] | None  # that one (width, height), if it is known
    fixed_tokens: int  # what a group of that size costs
    marker_tokens: int  # of the text that comes with each group, such as its time
    reads_times: bool  # the prompt states each group's time; otherwise at most the rate is known
    context: int  # the most tokens that the language model takes

    def plan(self, spec: InputSpec, duration: float, size: tuple[int, int]) -> FramePlan:
        """Return the times and the size of the frames to take from a video of this `size`."""
        count_at_rate = frame_count(duration, spec.fps)
        aspect = max(size) / min(size)
        max_count = self.max_frames(spec, aspect)
        count = min(max(count_at_rate, MIN_FRAMES), max_count)

        # If the spec's rate gives too many frames or too few, they are spread from start to end.
        if count == count_at_rate:
            times = np.arange(count) / spec.fps
        elif count > 1:
            times = np.linspace(0, duration, count)
        else:
            times = np.array([duration / 2])

        max_tokens = self.max_group_tokens(spec, self._group_count(count))
        frame_size = self._frame_size(spec, size, max_tokens)
        return FramePlan(tuple(times.tolist()), frame_size, even=not self.reads_times)

    def max_frames(self, spec: InputSpec, aspect: float | None = None) -> int:
        """Return how many frames fit, given that frames get fewer before they get too small.

        How small a frame can be depends on its `aspect`, the longer side over the shorter one.
        """
        min_tokens = self._min_frame_tokens(spec, aspect)
        if spec.video_tokens < min_tokens:
            raise UserError(
                f"A frame costs this model {min_tokens} tokens. "
                "Raise --video-tokens to at least that."
            )

        # Markers take up context, but do not count towards the budget.
        groups_in_budget = spec.video_tokens // min_tokens
        groups_in_context = self.video_context(spec) // (min_tokens + self.marker_tokens)
        groups = min(groups_in_budget, groups_in_context)
        if groups < 1:
            raise UserError(
                f"No frame fits this model's context of {self.context}. Lower --max-new-tokens."
            )
        return min(spec.max_frames, groups * self.temporal_patch_size)

    def max_group_tokens(self, spec: InputSpec, groups: int) -> int:
        """Return the most tokens that each group may have, in a video of this many groups."""
        share_of_budget = spec.video_tokens // groups
        share_of_context = self.video_context(spec) // groups - self.marker_tokens
        return max(0, min(share_of_budget, share_of_context, spec.max_frame_tokens))

    def video_context(self, spec: InputSpec) -> int:
        """Return the tokens of context that the text and the answer leave for the video."""
        # A very short context gives the text at most a quarter.
        text_room = min(_TEXT_ROOM, self.context // 4)
        return self.context - spec.max_new_tokens - text_room

    def frame_tokens(self, plan: FramePlan) -> int:
        """Return the tokens of one of the plan's groups, without its marker."""
        if not self.pixels_per_token_side:
            return self.fixed_tokens
        width, height = plan.size
        return width * height // self.pixels_per_token_side**2

    def tokens(self, plan: FramePlan) -> int:
        """Return the tokens of all the plan's frames, with their markers."""
        groups = self._group_count(len(plan.times))
        return groups * (self.frame_tokens(plan) + self.marker_tokens)

    def longest(self, spec: InputSpec) -> int:
        """Return the most tokens that any video can take, with its markers."""
        max_frames = self.max_frames(spec)
        max_frame_tokens = spec.max_frame_tokens
        if self.pixels_per_token_side and spec.frame_size:
            # The widest frames are the most numerous, and square ones are the most expensive.
            max_frames = self.max_frames(spec, _WIDEST_ASPECT)
            square = shape_with_side(1.0, spec.frame_size, self.pixels_per_token_side)
            max_frame_tokens = math.prod(square)

        # Markers come on top of the budget, so more and smaller frames can cost more.
        longest = 0
        for groups in range(1, self._group_count(max_frames) + 1):
            frame_tokens = self.fixed_tokens
            if self.pixels_per_token_side:
                frame_tokens = min(spec.video_tokens // groups, max_frame_tokens)
            longest = max(longest, groups * (frame_tokens + self.marker_tokens))
        return min(self.video_context(spec), longest)

    @property
    def pixel_values_per_token(self) -> int:
        """How many numbers go into the vision tower for each token that comes out."""
        if self.pixels_per_token_side:
            pixels = self.pixels_per_token_side**2
        else:
            pixels = math.prod(self.fixed_size or _USUAL_FIXED_SIZE) // self.fixed_tokens
        return _COLOUR_CHANNELS * self.temporal_patch_size * pixels

    def _group_count(self, frames: int) -> int:
        return math.ceil(frames / self.temporal_patch_size)

    def _min_frame_tokens(self, spec: InputSpec, aspect: float | None) -> int:
        """Return the tokens of the smallest frame that the spec allows."""
        if not self.pixels_per_token_side:
            return self.fixed_tokens
        if spec.frame_size:
            shape = shape_with_side(aspect or 1.0, spec.frame_size, self.pixels_per_token_side)
            return math.prod(shape)

        min_tokens = spec.min_frame_tokens
        if aspect:
            min_tokens = cheapest(aspect, spec.min_frame_tokens)
        # The minimum gives way if not even a single frame could reach it.
        single_frame_limit = self.max_group_tokens(spec, groups=1)
        return max(1, min(min_tokens, single_frame_limit))

    def _frame_size(
        self, spec: InputSpec, video_size: tuple[int, int], max_tokens: int
    ) -> tuple[int, int]:
        """Return the (width, height) nearest to the video's own that costs at most `max_tokens`."""
        token_side = self.pixels_per_token_side
        if token_side is None:
            # Unless the model's one size is known, the processor resizes, from something modest.
            return self.fixed_size or _shrunk_to(video_size, _MAX_SIDE_FOR_PROCESSOR)

        width, height = video_size
        aspect = max(video_size) / min(video_size)
        if spec.frame_size:
            long, short = shape_with_side(aspect, spec.frame_size, token_side)
        else:
            # A frame is enlarged only to reach the minimum, since that adds no detail.
            native_tokens = round(width / token_side) * round(height / token_side)
            useful_tokens = max(native_tokens, cheapest(aspect, spec.min_frame_tokens))
            allowed_tokens = min(useful_tokens, max_tokens)
            long, short = best_shape(aspect, spec.min_frame_tokens, allowed_tokens)

        if width >= height:
            return long * token_side, short * token_side
        return short * token_side, long * token_side


def _shrunk_to(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    """Return the size, scaled down if one of its sides is longer than `max_side`."""
    width, height = size
    scale = min(1.0, max_side / max(size))
    scaled_width = max(1, round(width * scale))
    scaled_height = max(1, round(height * scale))
    return scaled_width, scaled_height
