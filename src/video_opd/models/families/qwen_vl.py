"""Qwen3-VL and Qwen2.5-VL: frames in pairs, and positions in three axes (M-RoPE).

Qwen3-VL writes times as text, and its features enter at several layers (DeepStack). Qwen2.5-VL has
time in its positions alone.
"""

from typing import Any

import torch
from torch import Tensor, nn

from video_opd.devices import to_device

_PATCHES_AT_ONCE = {"cpu": 2048, "cuda": 32768}  # what stays in a CPU's cache, and what keeps a GPU busy


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    return None


def vision(network: Any) -> list[nn.Module]:
    return [network.model.visual]


def encode(network: Any, inputs: dict[str, Any], groups: list[int]) -> Tensor:
    """groups × tokens × (1 + DeepStack levels) × width."""
    count, rows, columns = inputs["video_grid_thw"][0].tolist()
    patches = inputs["pixel_values_videos"].unflatten(0, (count, -1))
    if len(groups) < count:
        patches = patches[groups]
    features = []
    for some in patches.split(max(1, _PATCHES_AT_ONCE[patches.device.type] // (rows * columns))):
        grid = to_device(torch.tensor([[len(some), rows, columns]]), patches.device)
        output = network.model.visual(some.flatten(0, 1), grid_thw=grid)
        features.append(torch.stack([output.pooler_output, *output.get("deepstack_features", [])], 1))
    return torch.cat(features).unflatten(0, (len(groups), -1))


def text_inputs(network: Any, inputs: dict[str, Any], features: Tensor) -> dict[str, Any]:
    layout = ("mm_token_type_ids", "video_grid_thw", "second_per_grid_ts")
    positions, _ = network.model.get_rope_index(inputs["input_ids"], **{n: inputs[n] for n in layout if n in inputs})
    ids = to_device(inputs["input_ids"], features.device)
    visual = ids == network.config.video_token_id
    embedded, *deeper = features.flatten(0, 1).unbind(1)
    return {
        "inputs_embeds": network.get_input_embeddings()(ids).masked_scatter(visual[..., None], embedded),
        "position_ids": positions,
        **({"visual_pos_masks": visual, "deepstack_visual_embeds": deeper} if deeper else {}),
    }
