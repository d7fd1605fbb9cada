"""The model families that have a fast path. Every other video model takes the plain one."""

from typing import Any, Protocol

from torch import Tensor, nn

from video_opd.models.families import qwen_vl, smolvlm
from video_opd.models.kernels import Kernels
from video_opd.processing.frame_processor import ModelInputs
from video_opd.processing.model_info import TimedImages
from video_opd.processing.prompt_builder import Prefix


class Family(Protocol):
    """What the fast path needs of a family. Each family is a module with these names."""

    # What comes before rows × tokens in the shape of positions.
    AXES: tuple[int, ...]
    # For a processor that tells the model only whole seconds: frames as images with exact times.
    timed_images: TimedImages | None

    def frame_size(self, video_processor: Any) -> tuple[int, int] | None:
        """Return the (width, height) that every frame gets, or None if any size will do."""

    def set_frame_size(self, processor: Any, config: Any, pixels: int) -> None:
        """Make the processor take frames of about this size, if it has a size of its own."""

    def shrink_vision(self, config: Any) -> None:
        """Make the vision tower of a configuration tiny, to fit its shrunken language model."""

    def vision(self, network: Any) -> list[nn.Module]:
        """Return all the modules that lie between pixels and features."""

    def projector(self, network: Any) -> nn.Linear:
        """Return the last linear layer before the visual tokens' embeddings."""

    def speed_up(self, network: Any) -> None:
        """Make the vision tower ready for `encode`."""

    def layout(self, network: Any, inputs: ModelInputs) -> dict[str, Tensor]:
        """Return a `Layout`'s `positions` and `visual`, and those of its tensors for `encode`.

        This runs on the CPU, in a loading thread, so that the device is never asked about a size.
        """

    def encode(self, network: Any, prefix: Prefix, groups: list[int], kernels: Kernels) -> Tensor:
        """Return the features of these groups of frames, a row each. No group sees another."""

    def levels(self, features: Tensor) -> tuple[Tensor, ...]:
        """Return the visual tokens' embeddings, then what is added after each of the first layers.

        Each is visual tokens × width, and a view of contiguous `features`.
        """


_FAMILIES: dict[str, Family] = {
    "qwen3_5": qwen_vl,
    "qwen3_5_moe": qwen_vl,
    "qwen3_vl": qwen_vl,
    "qwen3_vl_moe": qwen_vl,
    "qwen2_5_vl": qwen_vl,
    "smolvlm": smolvlm,
}


def family_of(config: Any) -> Family | None:
    """Return a model's family, or None if the fast path cannot run the model."""
    text_config = config.get_text_config()

    # On the fast path, every layer sees the whole prefix, and some layer keeps its keys.
    layer_types = getattr(text_config, "layer_types", None) or ["full_attention"]
    if "sliding_attention" in layer_types or "full_attention" not in layer_types:
        return None

    # The engine knows one kind of layer, Llama's, and a SmolVLM can be built on any other.
    if getattr(text_config, "hidden_act", None) != "silu":
        return None
    if config.model_type == "smolvlm" and text_config.model_type != "llama":
        return None

    return _FAMILIES.get(config.model_type)
