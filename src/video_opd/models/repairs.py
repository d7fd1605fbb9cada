"""Changes to a loaded network: for faults in the releases of its libraries that we support, and for speed."""

import inspect
from functools import cache, partial
from types import MethodType
from typing import Any, cast

import transformers
from torch import Tensor, nn

_FINER = 1024


def repair_time(network: Any) -> None:
    """Some releases (5.17 is one) place Qwen2.5-VL's tokens otherwise than its training, vLLM and later releases do."""
    if network.config.model_type != "qwen2_5_vl":
        return
    source = inspect.getsource(network.model.get_rope_index)
    if "int(next(second_per_grid_ts))" in source:
        _keep_fractions_of_seconds(network.model)
    if "current_pos += max(grid_thw[1], grid_thw[2])" in source:
        network.model.get_rope_index = partial(
            _with_text_after_the_video, network.model.get_rope_index
        )


def _keep_fractions_of_seconds(model: Any) -> None:
    """The seconds between frame pairs are cut to a whole number, so above 2 fps all frames share one time.
    Counting in finer units leaves nothing to cut."""
    whole_prompt, one_video = model.get_rope_index, model.get_vision_position_ids

    def in_finer_units(*arguments: Any, second_per_grid_ts: Any, **named: Any) -> Any:
        return whole_prompt(
            *arguments, second_per_grid_ts=(second_per_grid_ts * _FINER).round(), **named
        )

    def back_in_positions(start: Any, *arguments: Any, **named: Any) -> Any:
        positions = one_video(start, *arguments, **named)
        positions[0] = start + (positions[0] - start) // _FINER
        return positions

    model.get_rope_index, model.get_vision_position_ids = in_finer_units, back_in_positions


def _with_text_after_the_video(
    stock: Any, input_ids: Tensor, mm_token_type_ids: Tensor, **named: Any
) -> Any:
    """The text goes on from the frames' width, and so among their times. Our prompts have one video, and then text."""
    positions, deltas = stock(input_ids, mm_token_type_ids=mm_token_type_ids, **named)
    text = int(mm_token_type_ids[0].nonzero().max()) + 1
    positions[..., text:] += positions[..., :text].max() + 1 - positions[0, 0, text]
    return positions, deltas.fill_(positions.max() + 1 - input_ids.shape[1])


def lacks_interleaving(config: Any) -> bool:
    """transformers interleaves Qwen3-VL's three axes of position in any case, and vLLM only if the file says so."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return config.model_type.startswith("qwen3_vl") and "mrope_interleaved" not in rope


def normalises_images_otherwise(processor: Any) -> bool:
    """transformers normalises frames as the video processor says, and vLLM as the image processor does."""
    parts = (
        getattr(processor, "image_processor", processor.video_processor),
        processor.video_processor,
    )
    images, videos = (
        [[*getattr(part, name, ())] for name in ("image_mean", "image_std")] for part in parts
    )
    return images != videos


def repair_chat(processor: Any, chat: str) -> str:
    """Qwen3-VL wraps each pair of frames in vision markers. Before 5.25, transformers also kept the template's pair
    around the whole video, so one model got another prompt in each release."""
    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    if release < (5, 25) and type(processor).__name__ == "Qwen3VLProcessor":
        return chat.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    return chat


def repair_4_bits(network: Any) -> None:
    """On a CPU with bf16 instructions, bitsandbytes takes a shortcut that fails on layers of other sizes."""
    for layer in network.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu") and (
            layer.in_features % 64 or layer.out_features % 32
        ):
            layer.support_avx512bf16_for_cpu = False


def embed_patches_linearly(network: nn.Module) -> None:
    """Qwen embeds each patch with a Conv3d as large as the patch. That is a linear layer, and some
    releases of torch run it ten times slower than one."""
    for module in network.modules():
        if isinstance(module, nn.Conv3d) and module.groups == 1 and module.padding == (0, 0, 0):
            module.forward = MethodType(_as_linear, module)  # type: ignore[method-assign]


def _as_linear(conv: nn.Conv3d, patches: Tensor) -> Tensor:
    if patches.shape[1:] != conv.weight.shape[1:]:
        return nn.Conv3d.forward(conv, patches)
    return nn.functional.linear(patches.flatten(1), conv.weight.flatten(1), conv.bias)[
        :, :, None, None, None
    ]


def allow_instead(module: nn.Module) -> None:
    """`module(..., instead=f)` then runs `f(module, ...)` in place of its own forward pass, under its hooks."""
    module.__class__ = _allowing(
        cast(Any, type(module))
    )  # a method of the instance would keep its weights until a collection


@cache
def _allowing(stock: Any) -> type:
    def forward(module: nn.Module, *arguments: Any, instead: Any = None, **named: Any) -> Any:
        return (instead or stock.forward)(module, *arguments, **named)

    return type(stock.__name__, (stock,), {"forward": forward})
