"""SmolVLM2: each frame is a square image of its own, after a line that gives its time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from video_opd.distributed.devices import to_device
from video_opd.models.kernels import Pointwise

AXES: tuple[int, ...] = ()
_FRAMES_AT_ONCE = 16  # bounds the vision tower's memory

_TILES_PER_SIDE = 4  # of a large still image, as in the published processor


def frames_as_timed_images(times: Sequence[float], fps: float) -> str:
    """Return the text that shows a video as images, each after its time in seconds."""
    decimals = 1 if fps <= 10 else 2
    lines = [f"\n{time:.{decimals}f}s<image>" for time in times]
    return "".join(lines) + "\n\n"


timed_images: Callable[[Sequence[float], float], str] | None = frames_as_timed_images


def set_frame_size(processor: Any, config: Any, pixels: int) -> None:
    """Make the processor take square frames of the nearest size that gives a whole number of tokens."""
    pixels_per_token_side = config.vision_config.patch_size * config.scale_factor
    tokens_per_side = max(1, round(pixels / pixels_per_token_side))
    side = tokens_per_side * pixels_per_token_side

    processor.image_seq_len = tokens_per_side**2
    processor.video_processor.max_image_size = {"longest_edge": side}
    processor.image_processor.max_image_size = {"longest_edge": side}
    processor.image_processor.size = {"longest_edge": _TILES_PER_SIDE * side}


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    side = video_processor.max_image_size["longest_edge"]
    return side, side


def vision(network: Any) -> list[nn.Module]:
    return [network.model.vision_model, network.model.connector]


def speed_up(network: Any) -> None:
    """Its frames are a batch already."""


def layout(network: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
    ids = inputs["input_ids"][0]
    return {
        "positions": torch.arange(len(ids))[None],
        "visual": (ids == network.config.image_token_id).nonzero()[:, 0],
    }


def encode(network: Any, inputs: dict[str, Any], groups: list[int], pointwise: Pointwise) -> Tensor:
    """frames × tokens × width."""
    tower, connector = vision(network)
    frames = inputs["pixel_values"][0]
    batches = frames[to_device(groups, frames.device)].split(_FRAMES_AT_ONCE)
    return torch.cat([connector(tower(pixels).last_hidden_state) for pixels in batches])


def levels(features: Tensor) -> tuple[Tensor, ...]:
    return (features.flatten(0, 1),)
