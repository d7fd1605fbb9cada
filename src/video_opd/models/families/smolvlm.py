"""SmolVLM2: each frame is a square image of its own, after a line that gives its time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from video_opd.distributed.devices import to_device
from video_opd.models.families.encoding import encode_batches
from video_opd.models.kernels import Kernels
from video_opd.processing.frame_processor import ModelInputs
from video_opd.processing.model_info import TimedImages
from video_opd.processing.prompt_builder import Prefix

AXES: tuple[int, ...] = ()  # a position is a single number

_FRAMES_AT_ONCE = 16  # bounds the vision tower's memory
_TILES_PER_SIDE = 4  # of a large still image, as in the published processor


# A model card copies this function's source into its snippet, so it may use nothing else from here.
def frames_as_timed_images(times: Sequence[float], fps: float) -> str:
    """Return the text that shows a video as images, each after its time in seconds."""
    # Above 10 fps, two frames could have the same time in tenths.
    decimals = 1 if fps <= 10 else 2
    lines = [f"\n{time:.{decimals}f}s<image>" for time in times]
    return "".join(lines) + "\n\n"


timed_images: TimedImages | None = frames_as_timed_images


def frame_size(video_processor: Any) -> tuple[int, int] | None:
    """Return the square size that the processor gives every frame."""
    side = video_processor.max_image_size["longest_edge"]
    return side, side


def set_frame_size(processor: Any, config: Any, pixels: int) -> None:
    """Make the processor take square frames of the nearest size that gives whole tokens."""
    pixels_per_token_side = config.vision_config.patch_size * config.scale_factor
    tokens_per_side = max(1, round(pixels / pixels_per_token_side))
    side = tokens_per_side * pixels_per_token_side

    processor.image_seq_len = tokens_per_side**2
    processor.video_processor.max_image_size = {"longest_edge": side}
    # Frames with exact times go through the image processor.
    processor.image_processor.max_image_size = {"longest_edge": side}
    processor.image_processor.size = {"longest_edge": _TILES_PER_SIDE * side}


def shrink_vision(config: Any) -> None:
    """Make the vision tower tiny. It runs as transformers wrote it, so its shape tests nothing."""
    tower = config.vision_config
    tower.num_attention_heads = 1
    tower.hidden_size = 16
    tower.intermediate_size = 16
    tower.num_hidden_layers = 1


def vision(network: Any) -> list[nn.Module]:
    """Return the vision tower, and the connector that merges its patches into tokens."""
    return [network.model.vision_model, network.model.connector]


def projector(network: Any) -> nn.Linear:
    """Return the connector's one layer."""
    return network.model.connector.modality_projection.proj


def speed_up(network: Any) -> None:
    """Leave the vision tower as it is, since it takes frames as a batch already."""


def layout(network: Any, inputs: ModelInputs) -> dict[str, Tensor]:
    """Return where the prefix's tokens lie."""
    token_ids = inputs["input_ids"][0]
    is_visual = token_ids == network.config.image_token_id
    return {
        "positions": torch.arange(len(token_ids))[None],  # 1 × tokens
        "visual": is_visual.nonzero()[:, 0],
    }


def encode(network: Any, prefix: Prefix, groups: list[int], kernels: Kernels) -> Tensor:
    """Return these frames' features, as frames × tokens × width. Each group is one frame."""
    tower, connector = vision(network)

    def encode_batch(pixels: Tensor) -> Tensor:
        # Calling `forward` skips the plain path's pooling, which here comes after the cache.
        return connector.forward(tower(pixels).last_hidden_state)

    frames = prefix.inputs["pixel_values"][0]  # frames × 3 × height × width
    frame_indices = to_device(groups, frames.device)
    batches = frames[frame_indices].split(_FRAMES_AT_ONCE)
    return torch.cat(encode_batches(encode_batch, batches))


def levels(features: Tensor) -> tuple[Tensor, ...]:
    """Return the visual tokens' embeddings alone, since nothing is added at later layers."""
    return (features.flatten(0, 1),)
