"""Qwen3.5, Qwen3-VL and Qwen2.5-VL: frames in pairs, and positions in three axes (M-RoPE).

Qwen3-VL writes times as text, and its features enter at several layers (DeepStack). Qwen2.5-VL has
time in its positions alone, and most layers of its vision tower attend within windows of a frame.
Qwen3.5 sees a video as Qwen3-VL does, without DeepStack.
"""

from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import vision_utils

from video_opd.distributed.devices import to_device
from video_opd.models.families.encoding import encode_batches
from video_opd.models.kernels import Kernels, join
from video_opd.models.repairs import allow_forward_override
from video_opd.processing.frame_processor import ModelInputs
from video_opd.processing.model_info import TimedImages
from video_opd.processing.prompt_builder import Layout, Prefix

AXES: tuple[int, ...] = (3,)  # time, height and width
timed_images: TimedImages | None = None

# As many as stay in a CPU's cache, and as many as keep a GPU busy.
_PATCHES_AT_ONCE = {"cpu": 2048, "cuda": 65536}
# The processor's outputs that positions depend on. Only Qwen2.5-VL has the last.
_POSITION_INPUTS = ("mm_token_type_ids", "video_grid_thw", "second_per_grid_ts")


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    """Return None, since the processor takes frames of any size."""
    return None


def set_frame_size(processor: Any, config: Any, pixels: int) -> None:
    """Leave the processor as it is, since it takes frames of any size."""


def shrink_vision(config: Any) -> None:
    """Make the vision tower tiny, with one layer of each kind and heads of their real width."""
    tower = config.vision_config
    head_width = tower.hidden_size // tower.num_heads
    tower.num_heads = 2
    tower.hidden_size = 2 * head_width
    tower.intermediate_size = 2 * head_width
    tower.out_hidden_size = config.get_text_config().hidden_size
    tower.depth = 2

    if getattr(tower, "deepstack_visual_indexes", None):
        tower.deepstack_visual_indexes = [0]
    if hasattr(tower, "fullatt_block_indexes"):
        tower.fullatt_block_indexes = [1]


def vision(network: Any) -> list[nn.Module]:
    """Return the vision tower, which includes its merger."""
    return [network.model.visual]


def projector(network: Any) -> nn.Linear:
    """Return the merger's last layer, whose name depends on the release of Qwen."""
    modules = network.model.visual.merger.modules()
    linear_layers = [module for module in modules if isinstance(module, nn.Linear)]
    return linear_layers[-1]


def speed_up(network: Any) -> None:
    """Let `encode` replace the vision tower's attention with a batched one."""
    for block in network.model.visual.blocks:
        allow_forward_override(block.attn)


def layout(network: Any, inputs: ModelInputs) -> dict[str, Tensor]:
    """Return where the prefix's tokens lie, and where the patches of one group of frames do."""
    input_ids = inputs["input_ids"]
    position_inputs = {}
    for name in _POSITION_INPUTS:
        if name in inputs:
            position_inputs[name] = inputs[name]
    positions, _ = network.model.get_rope_index(input_ids, **position_inputs)  # 3 × 1 × tokens
    is_visual = input_ids[0] == network.config.video_token_id

    # All groups have the same patches, so one stands for all.
    _, rows, columns = inputs["video_grid_thw"][0].tolist()
    group_grid = torch.tensor([[1, rows, columns]])
    patch_layout = _patch_layout(network.model.visual, group_grid)

    visual_indices = is_visual.nonzero()[:, 0]
    return {"positions": positions, "visual": visual_indices, **patch_layout}


def encode(network: Any, prefix: Prefix, groups: list[int], kernels: Kernels) -> Tensor:
    """Return the groups' features, as groups × tokens × (1 + DeepStack levels) × width."""
    group_count, rows, columns = prefix.inputs["video_grid_thw"][0].tolist()
    patches_per_group = rows * columns

    # groups × patches × the numbers of a patch
    patches = prefix.inputs["pixel_values_videos"].unflatten(0, (group_count, -1))
    if len(groups) < group_count:
        patches = patches[to_device(groups, patches.device)]

    def encode_batch(batch: Tensor) -> Tensor:
        output = network.model.visual(
            batch.flatten(0, 1),
            grid_thw=torch.tensor([[len(batch), rows, columns]]),
            cu_seqlens=torch.tensor([0, patches_per_group]),  # of one group, as `_attend` takes it
            instead=partial(_attend, kernels),
            **_repeat_patch_layout(prefix.layout, len(batch)),
        )
        deep_features = output.get("deepstack_features", [])
        return torch.stack([output.pooler_output, *deep_features], 1)  # tokens × levels × width

    max_patches = _PATCHES_AT_ONCE[patches.device.type]
    groups_per_batch = max(1, max_patches // patches_per_group)
    features = encode_batches(encode_batch, patches.split(groups_per_batch))
    return join(features, dim=0).unflatten(0, (len(groups), -1))


def levels(features: Tensor) -> tuple[Tensor, ...]:
    """Return the visual tokens' embeddings, and then their DeepStack features."""
    return features.flatten(0, 1).unbind(1)


def _patch_layout(tower: Any, grid: Tensor) -> dict[str, Tensor]:
    """Return what the tower would otherwise work out from the grid, waiting for the device."""
    merge_size = tower.spatial_merge_size
    patch_layout = {"position_ids": vision_utils.get_vision_position_ids(grid, merge_size)}

    if hasattr(tower, "window_size"):
        # Qwen2.5-VL reorders its patches, window by window.
        window_index, window_bounds = vision_utils.get_vision_window_index(
            grid, merge_size, tower.window_size, tower.patch_size
        )
        patch_layout["window_index"] = window_index
        patch_layout["cu_window_seqlens"] = window_bounds
    else:
        # Qwen3-VL interpolates its learned position embeddings to the grid.
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            tower.num_grid_per_side,
            tower.interpolation_mode,
            tower.interpolation_align_corners,
            merge_size,
        )
        patch_layout["interp_indices"] = indices
        patch_layout["interp_weights"] = weights
    return patch_layout


def _repeat_patch_layout(layout: Layout, group_count: int) -> dict[str, Tensor]:
    """Return the tower's arguments for a batch of groups, from the layout of one."""
    arguments = {"position_ids": layout["position_ids"].repeat(group_count, 1)}

    if "window_index" in layout:
        # Each group's order is that of the first, moved to the group's own tokens.
        order = layout["window_index"]
        group_indices = torch.arange(group_count, device=order.device)
        group_starts = group_indices[:, None] * len(order)
        arguments["window_index"] = (group_starts + order).flatten()
        # The bounds stay those of one group, as `_attend` takes them.
        arguments["cu_window_seqlens"] = layout["cu_window_seqlens"]
    else:
        arguments["interp_indices"] = layout["interp_indices"].repeat(group_count, 1)
        arguments["interp_weights"] = layout["interp_weights"].repeat(group_count, 1)
    return arguments


def _attend(
    kernels: Kernels,
    attention: Any,
    hidden: Tensor,  # the patches of all groups × width
    cu_seqlens: Tensor,  # the bounds of one group's windows; there may be only one window
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> Tensor:
    """Run one of the tower's attention modules, with groups and equal windows as a batch.

    Stock transformers makes a call for each window of each group.
    """
    # Each is patches × heads × head width.
    head_shape = (3, attention.num_heads, -1)
    query, key, value = attention.qkv(hidden).unflatten(1, head_shape).unbind(1)

    cos, sin = position_embeddings
    cos = cos[:, None].float()
    sin = sin[:, None].float()
    query = kernels.rotate(query, cos, sin)
    key = kernels.rotate(key, cos, sin)

    # Each becomes groups × a group's patches × heads × head width.
    window_lengths = cu_seqlens.diff().tolist()
    by_group = (-1, sum(window_lengths))
    query = query.unflatten(0, by_group)
    key = key.unflatten(0, by_group)
    value = value.unflatten(0, by_group)

    # Windows at a frame's edge are smaller. Each run of equal windows is one call, for all groups.
    outputs = []
    run_start = 0
    for window_length, equal_lengths in groupby(window_lengths):
        run_length = sum(equal_lengths)
        run = slice(run_start, run_start + run_length)
        run_start = run.stop

        output = kernels.attention(
            _as_windows(query[:, run], window_length),
            _as_windows(key[:, run], window_length),
            _as_windows(value[:, run], window_length),
            scale=attention.scaling,
        )
        outputs.append(output.reshape(-1, run_length, hidden.shape[1]))  # groups × patches × width

    return attention.proj(join(outputs, dim=1).flatten(0, 1))


def _as_windows(heads: Tensor, window_length: int) -> Tensor:
    """Turn groups × patches × heads × width into windows × heads × a window's patches × width."""
    _, _, head_count, width = heads.shape
    windows = heads.reshape(-1, window_length, head_count, width)
    return windows.transpose(1, 2)
