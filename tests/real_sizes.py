"""Qwen3.5's published sizes, as folders without weights, which are all that a dry run reads.

The sizes are second-hand: they are those of torchtitan's model definitions.
"""

from typing import NamedTuple

import transformers as hf

from video_opd.demo.blank import CHAT, small_tokenizer, token_ids

_LAYER_TYPES = ["linear_attention"] * 3 + ["full_attention"]
_SMALL_TOWER = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16}
_LARGE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}


class _Size(NamedTuple):
    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    linear_value_heads: int
    tower: dict
    tied: bool


QWEN3_5_SIZES = {
    "2B": _Size(2048, 6144, 24, 8, 2, 16, _SMALL_TOWER, tied=True),
    "4B": _Size(2560, 9216, 32, 16, 4, 32, _SMALL_TOWER, tied=True),
    "9B": _Size(4096, 12288, 32, 16, 4, 32, _LARGE_TOWER, tied=False),
}


def save_qwen3_5(folder, size_name):
    """Write a Qwen3.5's configuration and processor. A tokenizer takes no GPU, so it is small."""
    size = QWEN3_5_SIZES[size_name]
    tokenizer = small_tokenizer()
    text_config = {
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "hidden_size": size.width,
        "intermediate_size": size.mlp_width,
        "num_hidden_layers": size.layers,
        "layer_types": _LAYER_TYPES * (size.layers // len(_LAYER_TYPES)),
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.key_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": size.linear_value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = hf.Qwen3_5Config(
        text_config=text_config,
        vision_config=size.tower | {"out_hidden_size": size.width, "num_position_embeddings": 2304},
        tie_word_embeddings=size.tied,
        **token_ids(tokenizer),
    )
    config.save_pretrained(folder)

    image_processor = hf.Qwen2VLImageProcessor(patch_size=16)
    processor = hf.Qwen3VLProcessor(
        image_processor, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=CHAT
    )
    processor.save_pretrained(folder)
    return folder
