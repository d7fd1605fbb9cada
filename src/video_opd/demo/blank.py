"""A small model of the real Qwen3-VL class with random weights, and a tokenizer to match."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from video_opd.demo.videos import COLOURS

PROMPT = "When is {query} shown?"
ANSWER = "{start:.0f}-{end:.0f}"

_KINDS = {
    "video": "<|video_pad|>",
    "image": "<|image_pad|>",
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
}
CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def small_tokenizer(
    control: Sequence[str] = tuple(_KINDS.values()), texts: Sequence[str] = ()
) -> Any:
    """Byte-level, so that it takes any text, with whole tokens for the demo's words and those in `texts`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    words = [
        *(PROMPT.format(query=f"the {colour} square") for colour in COLOURS),
        "user\nassistant\n0 seconds",
        *texts,
    ]
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(words, trainer)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *control])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )


def token_ids(tokenizer: Any) -> dict[str, int]:
    """The entries of a Qwen configuration that name special tokens."""
    return {
        f"{kind}_token_id": tokenizer.convert_tokens_to_ids(token) for kind, token in _KINDS.items()
    }


def save_blank(folder: Path, width: int, layers: int, seed: int) -> None:
    tokenizer = small_tokenizer()
    config = Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "max_position_embeddings": 32768,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e5,
                "mrope_section": [8, 4, 4],
            },
            "eos_token_id": tokenizer.eos_token_id,
            "initializer_range": 0.06,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": width,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
            "initializer_range": 0.06,
        },
        tie_word_embeddings=True,
        **token_ids(tokenizer),
    )
    torch.manual_seed(seed)
    Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    images = Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    Qwen3VLProcessor(
        images, tokenizer, Qwen3VLVideoProcessor(), chat_template=CHAT
    ).save_pretrained(folder)
