"""This module makes Qwen models with random weights and real proportions, and their videos."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from benchmarks.speed.job import ANSWER, FILE_FPS, QUERIES, Job
from video_opd.demo.blank import CHAT, small_tokenizer, token_ids
from video_opd.demo.videos import write_video
from video_opd.engine.sequences import SequenceState
from video_opd.grounding.prompts import DEFAULT_PROMPT
from video_opd.models.files import ModelFiles


class TowerShape(NamedTuple):
    """The sizes of a vision tower."""

    width: int
    mlp_width: int
    layers: int
    heads: int


class LinearShape(NamedTuple):
    """The sizes of Qwen3.5's linear attention."""

    key_heads: int
    value_heads: int
    head_width: int


class Shape(NamedTuple):
    """The sizes of a language model, and of its vision tower."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    key_heads: int
    head_width: int = 128
    tower: TowerShape = TowerShape(1152, 4304, 27, 16)
    tied: bool = False  # whether the embedding is also the output head
    vocabulary: int = 151_936
    linear: LinearShape | None = None  # with these it is a Qwen3.5, and otherwise a Qwen3-VL


_SMALL_TOWER = TowerShape(1024, 4096, 24, 16)
_SCALED_TOWER = TowerShape(72, 269, 4, 1)
_QWEN3_5: dict[str, Any] = {"head_width": 256, "vocabulary": 248_320}
_SMALL_QWEN3_5: dict[str, Any] = _QWEN3_5 | {"tower": _SMALL_TOWER, "tied": True}
_SCALED: dict[str, Any] = {"head_width": 64, "tower": _SCALED_TOWER, "tied": True}

SHAPES = {
    "2B": Shape(2048, 6144, 28, 16, 8, tower=_SMALL_TOWER, tied=True),
    "8B": Shape(4096, 12288, 36, 32, 8),
    "32B": Shape(5120, 25600, 64, 64, 8),
    # Qwen3.5's sizes are second-hand: they are those of torchtitan's model definitions.
    "Qwen3.5-2B": Shape(2048, 6144, 24, 8, 2, linear=LinearShape(16, 16, 128), **_SMALL_QWEN3_5),
    "Qwen3.5-4B": Shape(2560, 9216, 32, 16, 4, linear=LinearShape(16, 32, 128), **_SMALL_QWEN3_5),
    "Qwen3.5-9B": Shape(4096, 12288, 32, 16, 4, linear=LinearShape(16, 32, 128), **_QWEN3_5),
    # These two have a sixteenth of the width and a sixth of the depth. ms-swift needs the whole
    # vocabulary, so the embedding is tied, to keep its share down.
    "8B-scaled": Shape(256, 768, 6, 4, 1, **_SCALED),
    "32B-scaled": Shape(320, 1600, 11, 8, 1, **_SCALED),
    # The same widths with Qwen3.5's layers, which come in fours.
    "8B-linear": Shape(256, 768, 8, 4, 1, linear=LinearShape(2, 4, 64), **_SCALED),
    "32B-linear": Shape(320, 1600, 12, 8, 1, linear=LinearShape(4, 8, 64), **_SCALED),
    "toy": Shape(32, 64, 2, 2, 1, 32, TowerShape(16, 32, 3, 1), vocabulary=2000),
}

# ms-swift knows the control tokens by their ids, so they must have Qwen's order and place. In its
# vocabulary of 151,936, they start at 151,643.
_IDS_AFTER_WORDS = 293
_CONTROL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|object_ref_start|>",
    "<|object_ref_end|>",
    "<|box_start|>",
    "<|box_end|>",
    "<|quad_start|>",
    "<|quad_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
]


def save_model(folder: Path, shape: Shape, seed: int, *, weights: bool = True) -> None:
    """Write a model's folder. Without `weights`, only `random_network` can load it."""
    tokenizer = _tokenizer(shape.vocabulary - _IDS_AFTER_WORDS)
    text_config = _text_config(shape, tokenizer.eos_token_id)
    vision_config = _vision_config(shape)
    config_class: Any = transformers.Qwen3VLConfig
    if shape.linear:
        config_class = transformers.Qwen3_5Config
        text_config |= _linear_attention_config(shape, shape.linear)
        del vision_config["deepstack_visual_indexes"]

    config = config_class(
        text_config=text_config,
        vision_config=vision_config,
        tie_word_embeddings=shape.tied,
        **token_ids(tokenizer),
    )

    torch.manual_seed(seed)
    if weights:
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    else:
        config.save_pretrained(folder)

    # These are the settings of Qwen3-VL's own processor.
    image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    processor = transformers.Qwen3VLProcessor(
        image_processor, tokenizer, transformers.Qwen3VLVideoProcessor(), chat_template=CHAT
    )
    processor.save_pretrained(folder)


def save_scaled_models(folder: Path, kind: str = "scaled") -> None:
    """Write the student and the teacher that are timed on a CPU. The other kind is "linear"."""
    save_model(folder / "student", SHAPES[f"8B-{kind}"], seed=0)
    save_model(folder / "teacher", SHAPES[f"32B-{kind}"], seed=1)


def random_network(folder: Path | str, device: torch.device, dtype: torch.dtype) -> Any:
    """Return the folder's network, frozen. If it has no weights, make new ones on the device."""
    loader = transformers.AutoModelForImageTextToText
    if (Path(folder) / "model.safetensors").exists():
        network = loader.from_pretrained(folder, dtype=dtype, device_map=device)
    else:
        # The weights of 32B would take 66 GB of disk.
        config = transformers.AutoConfig.from_pretrained(folder)
        with device:
            network = loader.from_config(config, dtype=dtype)
    return network.eval().requires_grad_(requires_grad=False)


def loading_random_weights() -> Any:
    """Return a patch under which video-opd loads its networks with `random_network`."""

    def load_weights(
        files: ModelFiles, device: torch.device, dtype: torch.dtype, bits: int | None = None
    ) -> Any:
        return random_network(files.name, device, dtype)

    return mock.patch.object(ModelFiles, "load_weights", load_weights)


def writing_the_format(folder: Path) -> Any:
    """Return a patch under which a random model writes `ANSWER`, as a trained one would.

    Every pass, logit and draw is still computed. Only then are the chosen tokens replaced.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    script = [*tokenizer.encode(ANSWER), tokenizer.eos_token_id]
    digits = tokenizer.encode("0123456789")
    original_accept = SequenceState.accept

    def accept_script(answer: SequenceState, chosen: list[int]) -> None:
        # `chosen` has a token for the next place, and one more for each token of the draft.
        rest_of_script = script[len(answer.tokens) :]

        tokens = []
        for chosen_token, scripted_token in zip(chosen, rest_of_script, strict=False):
            # The answer's last digit is its only 3. The model picks that one, so rewards differ.
            if scripted_token == digits[3]:
                tokens.append(digits[chosen_token % 10])
            else:
                tokens.append(scripted_token)
        original_accept(answer, tokens)

    return mock.patch.object(SequenceState, "accept", accept_script)


def save_video(job: Job) -> None:
    """Write the job's video, unless it is there already."""
    if not job.video.exists():
        write_video(job.video, _panning_frames(FILE_FPS * job.video_seconds), FILE_FPS)


def _panning_frames(count: int) -> Iterator[np.ndarray]:
    """Yield frames of 640×360 that move by one pixel each, over a texture of 2560×360."""
    # Each random value becomes a block of 4×4 pixels.
    noise = np.random.default_rng(0).integers(0, 256, (90, 640, 3), np.uint8)
    texture = noise.repeat(4, axis=0).repeat(4, axis=1)

    for index in range(count):
        # The pan starts over shortly before it would leave the texture.
        left = index % 1900
        yield texture[:, left : left + 640].copy()


def _text_config(shape: Shape, eos_token_id: int) -> dict[str, Any]:
    # A head's rotary frequencies are divided among time, height and width.
    frequencies = shape.head_width // 2
    spatial_frequencies = shape.head_width // 6
    sections = [frequencies - 2 * spatial_frequencies, spatial_frequencies, spatial_frequencies]

    return {
        "vocab_size": shape.vocabulary,
        "max_position_embeddings": 262_144,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.head_width,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 5e6,
            "mrope_interleaved": True,
            "mrope_section": sections,
        },
        "eos_token_id": eos_token_id,
    }


def _linear_attention_config(shape: Shape, linear: LinearShape) -> dict[str, Any]:
    # Qwen3.5 turns a quarter of each head.
    frequencies = shape.head_width // 8
    sections = [frequencies - 2 * (frequencies // 3), frequencies // 3, frequencies // 3]
    four_layers = ["linear_attention"] * 3 + ["full_attention"]

    return {
        "layer_types": four_layers * (shape.layers // 4),
        "linear_num_key_heads": linear.key_heads,
        "linear_num_value_heads": linear.value_heads,
        "linear_key_head_dim": linear.head_width,
        "linear_value_head_dim": linear.head_width,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": sections,
        },
    }


def _vision_config(shape: Shape) -> dict[str, Any]:
    tower = shape.tower
    # Each of these layers feeds one of the language model's, so there cannot be more than it has.
    deepstack_layers = [tower.layers // 4, tower.layers // 2, tower.layers - 1][: shape.layers]

    return {
        "hidden_size": tower.width,
        "intermediate_size": tower.mlp_width,
        "depth": tower.layers,
        "num_heads": tower.heads,
        "out_hidden_size": shape.width,
        "deepstack_visual_indexes": deepstack_layers,
    }


def _tokenizer(word_count: int) -> Any:
    """Return a tokenizer with this many ordinary tokens, and Qwen's control tokens after them."""
    # The words of the prompt are whole tokens, as they are in the real vocabulary.
    small = small_tokenizer(texts=[DEFAULT_PROMPT, ANSWER, *QUERIES])
    definition = json.loads(small.backend_tokenizer.to_str())
    definition["added_tokens"] = []

    # The rest are fillers. In a byte-level vocabulary, Ġ stands for a space.
    vocabulary = definition["model"]["vocab"]
    for token_id in range(len(vocabulary), word_count):
        vocabulary[f"Ġw{token_id}"] = token_id

    tokenizer = Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens(_CONTROL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
