"""SmolVLM2: each frame is a square image of its own, after a line that gives its time."""

from typing import Any

import torch
from torch import Tensor, nn

from video_opd.devices import to_device

_FRAMES_AT_ONCE = 16  # bounds the vision tower's memory


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    side = video_processor.max_image_size["longest_edge"]
    return side, side


def vision(network: Any) -> list[nn.Module]:
    return [network.model.vision_model, network.model.connector]


def encode(network: Any, inputs: dict[str, Any], groups: list[int]) -> Tensor:
    """frames × tokens × width."""
    tower, connector = vision(network)
    batches = inputs["pixel_values"][0, groups].split(_FRAMES_AT_ONCE)
    return torch.cat([connector(tower(pixels).last_hidden_state) for pixels in batches])


def text_inputs(network: Any, inputs: dict[str, Any], features: Tensor) -> dict[str, Any]:
    ids = to_device(inputs["input_ids"], features.device)
    visual = ids == network.config.image_token_id
    return {
        "inputs_embeds": network.get_input_embeddings()(ids).masked_scatter(visual[..., None], features),
        "position_ids": torch.arange(ids.shape[1])[None],
    }
