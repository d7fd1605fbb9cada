"""The families that have a fast path. Every other video model takes the plain one."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from video_opd.models.families import qwen_vl, smolvlm
from video_opd.models.kernels import Pointwise


class Family(Protocol):
    """A module with these names. `inputs` is the processor's output for one video, with its `layout`."""

    AXES: tuple[int, ...]  # what comes before rows × tokens in the shape of positions
    # For a family whose processor tells the model only whole seconds: its frames as images with exact times.
    timed_images: Callable[[Sequence[float], float], str] | None

    def frame_size(self, video_processor: Any) -> tuple[int, int] | None:
        """The one (width, height) that the processor gives every frame, or None if it takes any."""

    def set_frame_size(self, processor: Any, config: Any, pixels: int) -> None:
        """Make the processor take frames of about this size, if it has a size of its own."""

    def vision(self, network: Any) -> list[nn.Module]:
        """All that lies between pixels and features."""

    def speed_up(self, network: Any) -> None:
        """Readies the vision tower for `encode`."""

    def layout(self, network: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
        """The `positions` of the prefix's tokens, the places of the `visual` ones, and what `encode` needs of the same
        kind. It runs on the CPU, in a decoding thread, so the device is never asked about a size."""

    def encode(
        self, network: Any, inputs: dict[str, Any], groups: list[int], pointwise: Pointwise
    ) -> Tensor:
        """The features of these groups of frames, one group to a row. Groups do not see each other."""

    def levels(self, features: Tensor) -> tuple[Tensor, ...]:
        """The visual tokens' embeddings, and what is added to them after each of the first layers."""


_FAMILIES: dict[str, Family] = {
    "qwen3_vl": qwen_vl,
    "qwen3_vl_moe": qwen_vl,
    "qwen2_5_vl": qwen_vl,
    "smolvlm": smolvlm,
}


def family_of(config: Any) -> Family | None:
    text = config.get_text_config()
    if "sliding_attention" in (getattr(text, "layer_types", None) or ()):
        return None  # branches see the whole prefix
    if getattr(text, "hidden_act", None) != "silu" or (
        config.model_type == "smolvlm" and text.model_type != "llama"
    ):
        return None  # the engine knows one kind of layer
    return _FAMILIES.get(config.model_type)
