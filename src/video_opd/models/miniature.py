"""A tiny model with random weights, which has a real model's classes, head widths and processor.

Which kernels run depends on those, and not on the depth or the weights. So a miniature can test a
device in seconds, even for a model that is quantised, or that fits only when it is sharded.
"""

from copy import copy, deepcopy
from typing import Any

import torch
from transformers import AutoModelForImageTextToText

from video_opd.models.files import ModelFiles
from video_opd.models.repairs import repair_network

_ANSWER_TOKENS = 4
_HIDDEN_SIZE = 64
_QUERY_HEADS = 4


class MiniatureFiles(ModelFiles):
    """Stands in for the files of a model that has a family."""

    def __init__(self, files: ModelFiles) -> None:
        assert files.family
        vars(self).update(vars(files))

        self.config = deepcopy(files.config)
        _shrink_language_model(self.config)
        files.family.shrink_vision(self.config)

        self.prompt_builder = copy(files.prompt_builder)
        self.prompt_builder.spec = files.spec.model_copy(update={"max_new_tokens": _ANSWER_TOKENS})
        self._network: Any = None

    def load_weights(
        self, device: torch.device, dtype: torch.dtype | str, bits: int | None = None
    ) -> Any:
        """Return a new copy of the same random network."""
        if self._network is None:
            # The weights are drawn on the CPU, and the caller's random state is left as it was.
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(0)
                self._network = AutoModelForImageTextToText.from_config(
                    deepcopy(self.config), dtype=dtype, trust_remote_code=False
                )

        network = deepcopy(self._network).to(device)
        repair_network(network)
        return network.eval().requires_grad_(requires_grad=False)


def _shrink_language_model(config: Any) -> None:
    text = config.get_text_config()

    # Where a configuration states no head width, that follows from the hidden size.
    if getattr(text, "head_dim", None):
        hidden_size = _HIDDEN_SIZE
    else:
        hidden_size = _QUERY_HEADS * text.hidden_size // text.num_attention_heads
    shares_key_heads = text.num_key_value_heads != text.num_attention_heads

    sizes = {
        "hidden_size": hidden_size,
        "num_hidden_layers": 2,
        "num_attention_heads": _QUERY_HEADS,
        "num_key_value_heads": _QUERY_HEADS // 2 if shares_key_heads else _QUERY_HEADS,
        "intermediate_size": 96,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        # Every token goes to every expert, since rounding could otherwise send it to another.
        "num_experts": 2,
        "num_experts_per_tok": 2,
        # At this scale every layer has a large share in the output, and so a wrong one shows.
        "initializer_range": hidden_size**-0.5,
    }
    for name, size in sizes.items():
        if hasattr(text, name):
            setattr(text, name, size)

    layer_types = getattr(text, "layer_types", None)
    if layer_types:
        text.layer_types = [layer_types[0], "full_attention"]

    # The embedding is nearly all that is left, so the head shares it.
    config.tie_word_embeddings = True
    text.tie_word_embeddings = True
