"""A small model of the real Qwen3-VL class with random weights, and a tokenizer to match."""

from collections.abc import Sequence
from pathlib import Path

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

from video_opd.demo.videos import COLOURS, query_for

PROMPT = "When is {query} shown?"
ANSWER = "{start:.0f}-{end:.0f}"

# Qwen's chat template, for text and videos only.
CHAT = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}"
    "{{ message.content }}"
    "{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}"
    "{% endif %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# By the entry of a Qwen configuration that holds each one's id.
_VISION_TOKENS = {
    "video_token_id": "<|video_pad|>",
    "image_token_id": "<|image_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}

# No token reaches beyond one of these: a word with the space before it, a single digit, a run of
# white space, or a run of punctuation. So numbers are written digit by digit, as Qwen writes them.
_TOKEN_BOUNDARIES = r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"


def small_tokenizer(
    control: Sequence[str] = tuple(_VISION_TOKENS.values()), texts: Sequence[str] = ()
) -> PreTrainedTokenizerFast:
    """Return a tokenizer with a token for each of the demo's words, and for those in `texts`.

    It has a token for each byte too, so it takes any text. `control` holds the model's own
    special tokens, beside those of the chat.
    """
    tokenizer = Tokenizer(models.BPE())
    splitter = pre_tokenizers.Split(Regex(_TOKEN_BOUNDARIES), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()

    # With no limit on the vocabulary, BPE merges until each of these words is one token.
    prompts = []
    for colour in COLOURS:
        query = query_for(colour)
        prompts.append(PROMPT.format(query=query))
    chat_words = "user\nassistant\n0 seconds"
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*prompts, chat_words, *texts], trainer)

    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *control])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )


def token_ids(tokenizer: PreTrainedTokenizerFast) -> dict[str, int]:
    """Return the entries of a Qwen configuration that name the tokens for images and videos."""
    ids = {}
    for entry, token in _VISION_TOKENS.items():
        ids[entry] = tokenizer.convert_tokens_to_ids(token)
    return ids


def save_blank(folder: Path, width: int, layers: int, seed: int) -> None:
    """Save an untrained model with its processor. `width` and `layers` are its language model's."""
    tokenizer = small_tokenizer()
    config = _model_config(tokenizer, width, layers)

    torch.manual_seed(seed)
    Qwen3VLForConditionalGeneration(config).save_pretrained(folder)

    # Qwen3-VL uses Qwen2-VL's image processor, with these settings.
    image_processor = Qwen2VLImageProcessor(
        patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    processor = Qwen3VLProcessor(
        image_processor, tokenizer, Qwen3VLVideoProcessor(), chat_template=CHAT
    )
    processor.save_pretrained(folder)


def _model_config(tokenizer: PreTrainedTokenizerFast, width: int, layers: int) -> Qwen3VLConfig:
    text_config = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 32768,
        # A head's 16 rotary pairs are shared among time, height and width.
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e5, "mrope_section": [8, 4, 4]},
        "eos_token_id": tokenizer.eos_token_id,
        "initializer_range": 0.06,
    }

    # The vision tower is never trained. One random layer is enough to tell colours apart.
    vision_config = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": width,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
        "initializer_range": 0.06,
    }
    return Qwen3VLConfig(
        text_config=text_config,
        vision_config=vision_config,
        tie_word_embeddings=True,
        **token_ids(tokenizer),
    )
