"""A saved processor, set so that stock transformers and vLLM take and scale frames about as training did."""

import math
from copy import copy
from typing import Any

from video_opd.config.inputs import InputSpec
from video_opd.models.repairs import normalises_images_otherwise
from video_opd.processing.geometry import MIN_FRAMES, Geometry
from video_opd.processing.shapes import shape_with_side


def as_trained(processor: Any, spec: InputSpec, geometry: Geometry) -> Any:
    processor = copy(processor)
    videos = processor.video_processor = copy(processor.video_processor)
    if normalises_images_otherwise(processor):
        images = processor.image_processor = copy(processor.image_processor)
        images.image_mean, images.image_std = videos.image_mean, videos.image_std
    most = geometry.max_frames(spec)
    if hasattr(videos, "max_frames"):
        videos.min_frames, videos.max_frames, videos.num_frames = min(MIN_FRAMES, most), most, None
        videos.fps, videos.do_sample_frames = spec.fps, True
    elif (
        geometry.fixed_size
    ):  # SmolVLM2's num_frames is the most, and its video_sampling overrides all
        size = {"longest_edge": geometry.fixed_size[0]}
        videos.video_sampling = {"fps": spec.fps, "max_frames": most, "video_size": size}
        videos.fps, videos.num_frames, videos.size, videos.do_sample_frames = (
            spec.fps,
            most,
            size,
            True,
        )
    else:
        videos.fps, videos.num_frames, videos.do_sample_frames = spec.fps, None, True
    if geometry.pixels_per_token_side and spec.frame_size:
        # The processor bounds a frame's area, not its side, so this is exact for square frames only.
        square = math.prod(shape_with_side(1.0, spec.frame_size, geometry.pixels_per_token_side))
        spec = spec.model_copy(update={"max_frame_tokens": square})
    if geometry.pixels_per_token_side:
        _set_sizes(videos, spec, geometry.pixels_per_token_side**2, geometry.temporal_patch_size)
    return processor


def _set_sizes(videos: Any, spec: InputSpec, pixels: int, group: int) -> None:
    """The same two settings bound the whole video and a frame in Qwen3-VL, and the other way round in Qwen2.5-VL."""
    if type(videos).__name__.startswith("Qwen2"):  # which spends nine tenths of the budget
        longest, videos.max_video_tokens = (
            spec.max_frame_tokens * pixels,
            math.ceil(spec.video_tokens / 0.9),
        )
    else:
        longest, videos.max_video_tokens = spec.video_tokens * pixels * group, spec.max_frame_tokens
    videos.size = {
        "shortest_edge": min(spec.min_frame_tokens, spec.max_frame_tokens) * pixels,
        "longest_edge": longest,
    }
    videos.cap_pixels_per_frame = True
    for older_name in ("min_pixels", "max_pixels"):  # they would override the size
        vars(videos).pop(older_name, None)
