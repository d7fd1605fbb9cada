"""Changes to a loaded network: for faults in the releases that we support, and for speed."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any, cast

import transformers
from torch import Tensor, nn

_TICKS_PER_SECOND = 1024  # fine enough that cutting a time to whole ticks loses nothing of note

# Faults


def repair_network(network: Any) -> None:
    """Apply every repair that a newly loaded network needs."""
    # With this in its configuration, a model that is saved from the network can be served.
    if lacks_interleaving(network.config):
        network.config.get_text_config().rope_parameters["mrope_interleaved"] = True
    repair_time(network)
    _repair_4_bit_layers(network)


def repair_time(network: Any) -> None:
    """Give Qwen2.5-VL's tokens the positions that its training and vLLM give them.

    Some releases of transformers, such as 5.17, have two faults in these positions.
    """
    if network.config.model_type != "qwen2_5_vl":
        return

    # Each fault is recognised by its line of source, whichever releases have it.
    model = network.model
    source = inspect.getsource(model.get_rope_index)
    if "int(next(second_per_grid_ts))" in source:
        _keep_fractions_of_seconds(model)
    if "current_pos += max(grid_thw[1], grid_thw[2])" in source:
        model.get_rope_index = partial(_with_text_after_the_video, model.get_rope_index)


def _keep_fractions_of_seconds(model: Any) -> None:
    """Repair the cutting of the seconds between two groups of frames to a whole number.

    Above 2 fps that gives all frames one time. Counting in ticks leaves nothing to cut.
    """
    stock_rope_index = model.get_rope_index
    stock_vision_positions = model.get_vision_position_ids

    def rope_index(*arguments: Any, second_per_grid_ts: Tensor, **keywords: Any) -> Any:
        ticks_per_group = (second_per_grid_ts * _TICKS_PER_SECOND).round()
        return stock_rope_index(*arguments, second_per_grid_ts=ticks_per_group, **keywords)

    # `stock_rope_index` calls this for each video, so the ticks are undone before the text follows.
    def vision_positions(start: Any, *arguments: Any, **keywords: Any) -> Tensor:
        positions = stock_vision_positions(start, *arguments, **keywords)  # 3 × tokens; time first
        elapsed_ticks = positions[0] - start
        positions[0] = start + elapsed_ticks // _TICKS_PER_SECOND
        return positions

    model.get_rope_index = rope_index
    model.get_vision_position_ids = vision_positions


def _with_text_after_the_video(
    stock_rope_index: Callable[..., tuple[Tensor, Tensor]],
    input_ids: Tensor,
    mm_token_type_ids: Tensor,
    **keywords: Any,
) -> tuple[Tensor, Tensor]:
    """Return the stock positions, with the text moved to after the video's last position.

    The faulty releases continue the text from the frames' width, and so among their times.
    """
    # 3 × 1 × tokens, and how far the position of a generated token lies from its index.
    positions, deltas = stock_rope_index(input_ids, mm_token_type_ids=mm_token_type_ids, **keywords)

    # Our prompts have one video, and then text.
    last_video_index = int(mm_token_type_ids[0].nonzero().max())
    text_start = last_video_index + 1
    position_after_video = positions[..., :text_start].max() + 1
    correction = position_after_video - positions[0, 0, text_start]
    positions[..., text_start:] += correction

    next_position = positions.max() + 1
    deltas.fill_(next_position - input_ids.shape[1])
    return positions, deltas


def lacks_interleaving(config: Any) -> bool:
    """Return whether a Qwen3-VL's configuration fails to say that its position axes interleave.

    transformers interleaves the three axes in any case, and vLLM only if the file says so.
    """
    rope_parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return config.model_type.startswith("qwen3_vl") and "mrope_interleaved" not in rope_parameters


def normalises_images_otherwise(processor: Any) -> bool:
    """Return whether a processor normalises images with other constants than videos.

    transformers normalises frames as the video processor says, and vLLM as the image processor.
    """
    video_processor = processor.video_processor
    image_processor = getattr(processor, "image_processor", video_processor)

    for name in ("image_mean", "image_std"):
        # One may hold a list where the other holds a tuple.
        for_images = list(getattr(image_processor, name, ()))
        for_videos = list(getattr(video_processor, name, ()))
        if for_images != for_videos:
            return True
    return False


def repair_chat(processor: Any, chat: str) -> str:
    """Return a chat's text such that Qwen3-VL gets the same prompt in every release.

    Its processor wraps each pair of frames in vision markers. Before 5.25, transformers also kept
    the template's markers around the whole video.
    """
    major, minor = transformers.__version__.split(".")[:2]
    keeps_outer_markers = (int(major), int(minor)) < (5, 25)
    is_qwen3_vl = type(processor).__name__ == "Qwen3VLProcessor"
    if keeps_outer_markers and is_qwen3_vl:
        return chat.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    return chat


def _repair_4_bit_layers(network: nn.Module) -> None:
    """Turn off bitsandbytes' shortcut for CPUs with bf16 instructions, where it would fail."""
    layer: Any
    for layer in network.modules():
        if not hasattr(layer, "support_avx512bf16_for_cpu"):
            continue
        # It works only on whole blocks of 64 inputs by 32 outputs.
        if layer.in_features % 64 or layer.out_features % 32:
            layer.support_avx512bf16_for_cpu = False


# Speed


def embed_patches_linearly(network: nn.Module) -> None:
    """Make Qwen's patch embedding run as a linear layer.

    It is a Conv3d as large as the patch, which is the same thing, but some releases of torch run
    it ten times slower.
    """
    for module in network.modules():
        if not isinstance(module, nn.Conv3d):
            continue
        if module.groups == 1 and module.padding == (0, 0, 0):
            module.forward = MethodType(_convolve_as_linear, module)  # type: ignore[method-assign]


def _convolve_as_linear(conv: nn.Conv3d, patches: Tensor) -> Tensor:
    # patches × channels × frames × height × width
    if patches.shape[1:] != conv.weight.shape[1:]:
        return nn.Conv3d.forward(conv, patches)

    weight = conv.weight.flatten(1)
    embeddings = nn.functional.linear(patches.flatten(1), weight, conv.bias)
    # patches × features × 1 × 1 × 1, as the convolution would give them
    return embeddings[:, :, None, None, None]


def allow_forward_override(module: nn.Module) -> None:
    """Let `module(..., instead=f)` run `f(module, ...)` as its forward pass, under its hooks."""
    # A method set on the instance would make a cycle, and keep its weights until a collection.
    module.__class__ = _overridable_subclass(cast(Any, type(module)))


@cache
def _overridable_subclass(stock_class: Any) -> type:
    def forward(module: nn.Module, *arguments: Any, instead: Any = None, **keywords: Any) -> Any:
        run = instead or stock_class.forward
        return run(module, *arguments, **keywords)

    return type(stock_class.__name__, (stock_class,), {"forward": forward})
