"""The families that have a fast path. Every other video model takes the plain one."""

from typing import Any, Protocol

from torch import Tensor, nn

from video_opd.models.families import qwen_vl, smolvlm


class Family(Protocol):
    """A module with these four functions. `inputs` is the processor's output for one video, with its
    pixels on the model's device."""

    def frame_size(self, video_processor: Any) -> tuple[int, int] | None:
        """The one (width, height) that the model takes, or None if it takes any."""

    def vision(self, network: Any) -> list[nn.Module]:
        """All that lies between pixels and features."""

    def encode(self, network: Any, inputs: dict[str, Any], groups: list[int]) -> Tensor:
        """The features of these groups of frames, one group to a row. Groups do not see each other."""

    def text_inputs(self, network: Any, inputs: dict[str, Any], features: Tensor) -> dict[str, Any]:
        """The language model's arguments for the prefix, with `inputs_embeds` and `position_ids`."""


_FAMILIES: dict[str, Family] = {"qwen3_vl": qwen_vl, "qwen2_5_vl": qwen_vl, "smolvlm": smolvlm}


def family_of(config: Any) -> Family | None:
    if "sliding_attention" in (getattr(config.get_text_config(), "layer_types", None) or ()):
        return None  # branches see the whole prefix
    return _FAMILIES.get(config.model_type)
