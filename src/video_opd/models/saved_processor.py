"""The processor that is saved with a model.

It is set so that stock transformers and vLLM sample and scale frames about as training did.
"""

import math
from copy import copy
from typing import Any

from video_opd.config.inputs import InputSpec
from video_opd.models.repairs import normalises_images_otherwise
from video_opd.processing.geometry import MIN_FRAMES, Geometry
from video_opd.processing.shapes import shape_with_side

_QWEN2_BUDGET_SHARE = 0.9  # of its max_video_tokens, Qwen2.5-VL's processor spends this much


def processor_as_trained(processor: Any, spec: InputSpec, geometry: Geometry) -> Any:
    """Return a copy of the processor that has the spec's frame rate and sizes."""
    processor = copy(processor)
    video_processor = copy(processor.video_processor)
    processor.video_processor = video_processor

    # vLLM normalises frames as the image processor says.
    if normalises_images_otherwise(processor):
        processor.image_processor = copy(processor.image_processor)
        processor.image_processor.image_mean = video_processor.image_mean
        processor.image_processor.image_std = video_processor.image_std

    _set_sampling(video_processor, spec, geometry)
    if geometry.pixels_per_token_side:
        _set_sizes(
            video_processor, spec, geometry.pixels_per_token_side, geometry.temporal_patch_size
        )
    return processor


def _set_sampling(video_processor: Any, spec: InputSpec, geometry: Geometry) -> None:
    """Make the processor take frames at the spec's rate, and no more of them than training did."""
    max_frames = geometry.max_frames(spec)
    video_processor.fps = spec.fps
    video_processor.do_sample_frames = True
    video_processor.num_frames = None  # a fixed number would override the rate

    if hasattr(video_processor, "max_frames"):
        video_processor.min_frames = min(MIN_FRAMES, max_frames)
        video_processor.max_frames = max_frames
    elif geometry.fixed_size:
        # In SmolVLM2, num_frames is only a limit, and video_sampling overrides all the rest.
        size = {"longest_edge": geometry.fixed_size[0]}
        video_processor.size = size
        video_processor.num_frames = max_frames
        video_processor.video_sampling = {
            "fps": spec.fps,
            "max_frames": max_frames,
            "video_size": size,
        }


def _set_sizes(
    video_processor: Any, spec: InputSpec, pixels_per_token_side: int, temporal_patch_size: int
) -> None:
    """Give a processor that takes frames of any size the spec's budgets."""
    max_frame_tokens = spec.max_frame_tokens
    if spec.frame_size:
        # The processor bounds a frame's area, not its side, so this is exact only for squares.
        square = shape_with_side(1.0, spec.frame_size, pixels_per_token_side)
        max_frame_tokens = math.prod(square)

    # Despite their names, the two "edges" are areas in pixels.
    pixels_per_token = pixels_per_token_side**2
    min_pixels = min(spec.min_frame_tokens, max_frame_tokens) * pixels_per_token

    # In Qwen2.5-VL, longest_edge bounds a frame, and max_video_tokens the whole video.
    # In Qwen3-VL, it is the other way round.
    if type(video_processor).__name__.startswith("Qwen2"):
        max_pixels = max_frame_tokens * pixels_per_token
        video_processor.max_video_tokens = math.ceil(spec.video_tokens / _QWEN2_BUDGET_SHARE)
    else:
        max_pixels = spec.video_tokens * pixels_per_token * temporal_patch_size
        video_processor.max_video_tokens = max_frame_tokens
    video_processor.size = {"shortest_edge": min_pixels, "longest_edge": max_pixels}
    video_processor.cap_pixels_per_frame = True

    # These older names would override the size.
    vars(video_processor).pop("min_pixels", None)
    vars(video_processor).pop("max_pixels", None)
