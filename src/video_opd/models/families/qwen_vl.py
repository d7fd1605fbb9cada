"""Qwen3-VL and Qwen2.5-VL: frames in pairs, and positions in three axes (M-RoPE).

Qwen3-VL writes times as text, and its features enter at several layers (DeepStack). Qwen2.5-VL has
time in its positions alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import vision_utils

from video_opd.distributed.devices import to_device
from video_opd.models.kernels import Pointwise, fused_attention
from video_opd.models.repairs import allow_instead

AXES: tuple[int, ...] = (3,)
timed_images: Callable[[Sequence[float], float], str] | None = None
_PATCHES_AT_ONCE = {
    "cpu": 2048,
    "cuda": 65536,
}  # what stays in a CPU's cache, and what keeps a GPU busy


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    return None


def set_frame_size(processor: Any, config: Any, pixels: int) -> None:
    """Leave the processor as it is, since it takes frames of any size."""


def vision(network: Any) -> list[nn.Module]:
    return [network.model.visual]


def speed_up(network: Any) -> None:
    for block in network.model.visual.blocks:
        allow_instead(block.attn)


def layout(network: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
    """The tower's part is that of one group of frames, since all are alike."""
    given = ("mm_token_type_ids", "video_grid_thw", "second_per_grid_ts")
    positions, _ = network.model.get_rope_index(
        inputs["input_ids"], **{n: inputs[n] for n in given if n in inputs}
    )
    tower, grid = network.model.visual, torch.tensor([[1, *inputs["video_grid_thw"][0, 1:]]])
    found = {
        "positions": positions,
        "visual": (inputs["input_ids"][0] == network.config.video_token_id).nonzero()[:, 0],
        "position_ids": vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size),
    }
    if hasattr(tower, "window_size"):
        found["window_index"], found["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grid, tower.spatial_merge_size, tower.window_size, tower.patch_size
        )
    else:
        how = (tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners)
        found["interp_indices"], found["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grid, *how, tower.spatial_merge_size
            )
        )
    return found


def encode(network: Any, inputs: dict[str, Any], groups: list[int], pointwise: Pointwise) -> Tensor:
    """groups × tokens × (1 + DeepStack levels) × width."""
    count, rows, columns = inputs["video_grid_thw"][0].tolist()
    patches = inputs["pixel_values_videos"].unflatten(0, (count, -1))
    if len(groups) < count:
        patches = patches[to_device(groups, patches.device)]
    features = []
    for some in patches.split(max(1, _PATCHES_AT_ONCE[patches.device.type] // (rows * columns))):
        output = network.model.visual(
            some.flatten(0, 1),
            grid_thw=torch.tensor([[len(some), rows, columns]]),
            cu_seqlens=torch.tensor([0, rows * columns]),
            instead=partial(_attend, pointwise),
            **_repeated(inputs, len(some)),
        )
        features.append(
            torch.stack([output.pooler_output, *output.get("deepstack_features", [])], 1)
        )
    return (torch.cat(features) if len(features) > 1 else features[0]).unflatten(
        0, (len(groups), -1)
    )


def levels(features: Tensor) -> tuple[Tensor, ...]:
    return features.flatten(0, 1).unbind(1)


def _repeated(inputs: dict[str, Any], groups: int) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {
        n: inputs[n].repeat(groups, 1)
        for n in ("position_ids", "interp_indices", "interp_weights")
        if n in inputs
    }
    if (order := inputs.get("window_index")) is not None:
        starts = torch.arange(groups, device=order.device)[:, None] * len(order)
        named |= {
            "window_index": (starts + order).flatten(),
            "cu_window_seqlens": inputs["cu_window_seqlens"],
        }
    return named


def _attend(
    pointwise: Pointwise,
    block: Any,
    hidden: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any,
    **_: Any,
) -> Tensor:
    """Stock transformers makes a call for each frame. Here frames are a batch, and so are a frame's equal windows."""
    query, key, value = block.qkv(hidden).unflatten(1, (3, block.num_heads, -1)).unbind(1)
    cos, sin = (each[:, None].float() for each in position_embeddings)
    lengths = cu_seqlens.diff().tolist()  # of the windows of one frame
    runs = [(length, sum(equal)) for length, equal in groupby(lengths)]
    query, key = pointwise.rotate(query, cos, sin), pointwise.rotate(key, cos, sin)
    parts = (
        x.unflatten(0, (-1, sum(lengths))).split([total for _, total in runs], 1)
        for x in (query, key, value)
    )
    outputs = []
    for (length, total), *three in zip(runs, *parts, strict=True):
        query, key, value = (x.reshape(-1, length, *x.shape[2:]).transpose(1, 2) for x in three)
        outputs.append(
            fused_attention(query, key, value, block.scaling).reshape(-1, total, hidden.shape[1])
        )
    return block.proj((torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]).flatten(0, 1))
