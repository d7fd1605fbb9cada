"""SmolVLM2: each frame is a square image of its own, after a line that gives its time."""

from typing import Any

import torch
from torch import Tensor, nn

from video_opd.devices import to_device
from video_opd.models.kernels import Pointwise

AXES: tuple[int, ...] = ()
_FRAMES_AT_ONCE = 16  # bounds the vision tower's memory


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    side = video_processor.max_image_size["longest_edge"]
    return side, side


def vision(network: Any) -> list[nn.Module]:
    return [network.model.vision_model, network.model.connector]


def speed_up(network: Any) -> None:
    """Its frames are a batch already."""


def layout(network: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
    ids = inputs["input_ids"][0]
    return {"positions": torch.arange(len(ids))[None], "visual": (ids == network.config.image_token_id).nonzero()[:, 0]}


def encode(network: Any, inputs: dict[str, Any], groups: list[int], pointwise: Pointwise) -> Tensor:
    """frames × tokens × width."""
    tower, connector = vision(network)
    frames = inputs["pixel_values"][0]
    batches = frames[to_device(groups, frames.device)].split(_FRAMES_AT_ONCE)
    return torch.cat([connector(tower(pixels).last_hidden_state) for pixels in batches])


def levels(features: Tensor) -> tuple[Tensor, ...]:
    return (features.flatten(0, 1),)
