"""Qwen3-VL: frames in pairs, positions in three axes (M-RoPE), and features that enter at several
layers (DeepStack)."""

from typing import Any

import torch
from torch import Tensor, nn


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    return None


def vision(network: Any) -> list[nn.Module]:
    return [network.model.visual]


def encode(network: Any, inputs: dict[str, Any], groups: list[int]) -> Tensor:
    """groups × tokens × (1 + DeepStack levels) × width."""
    count, rows, columns = inputs["video_grid_thw"][0].tolist()
    patches = inputs["pixel_values_videos"]
    if len(groups) < count:
        patches = patches.unflatten(0, (count, -1))[groups].flatten(0, 1)
    grid = torch.tensor([[len(groups), rows, columns]], device=network.device)
    output = network.model.visual(patches.to(network.device, network.dtype), grid_thw=grid)
    return torch.stack([output.pooler_output, *output.deepstack_features], 1).unflatten(0, (len(groups), -1))


def text_inputs(network: Any, inputs: dict[str, Any], features: Tensor) -> dict[str, Any]:
    positions, _ = network.model.get_rope_index(
        inputs["input_ids"],
        mm_token_type_ids=inputs["mm_token_type_ids"],
        video_grid_thw=inputs["video_grid_thw"],
    )
    ids = inputs["input_ids"].to(network.device)
    visual = ids == network.config.video_token_id
    embedded, *deeper = features.flatten(0, 1).unbind(1)
    return {
        "inputs_embeds": network.get_input_embeddings()(ids).masked_scatter(visual[..., None], embedded),
        "position_ids": positions,
        "visual_pos_masks": visual,
        "deepstack_visual_embeds": deeper,
    }
