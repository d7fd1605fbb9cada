"""Random-weight Qwen3-VL models with the real proportions, and real MP4 files for them."""

import json
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer

from benchmarks.speed.job import ANSWER, QUERIES, TOKENS_A_PAIR, Job
from video_opd.demo.blank import CHAT, small_tokenizer, token_ids
from video_opd.demo.videos import write_video
from video_opd.engine.decoding import SequenceState
from video_opd.grounding.prompts import DEFAULT_PROMPT


class Shape(NamedTuple):
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    head_width: int = 128
    tower: tuple[int, int, int, int] = (
        1152,
        4304,
        27,
        16,
    )  # its width, inner width, layers and heads
    tied: bool = False
    vocabulary: int = 151_936


SHAPES = {
    "2B": Shape(2048, 6144, 28, 16, 8, tower=(1024, 4096, 24, 16), tied=True),
    "8B": Shape(4096, 12288, 36, 32, 8),
    "32B": Shape(5120, 25600, 64, 64, 8),
    # A sixteenth of the width and a sixth of the depth. ms-swift needs the whole vocabulary, so the
    # embedding is tied, to keep its share down.
    "8B-scaled": Shape(256, 768, 6, 4, 1, 64, (72, 269, 4, 1), tied=True),
    "32B-scaled": Shape(320, 1600, 11, 8, 1, 64, (72, 269, 4, 1), tied=True),
    "toy": Shape(32, 64, 2, 2, 1, 32, (16, 32, 3, 1), vocabulary=2000),
}
_CONTROL = "endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end "
_CONTROL += "vision_start vision_end vision_pad image_pad video_pad"


def save_model(folder: Path, shape: Shape, seed: int, weights: bool = True) -> None:
    """Without `weights`, `random_network` stands in for loading them."""
    tokenizer = _tokenizer(
        shape.vocabulary - 293
    )  # in Qwen's 151,936, control tokens start at 151,643
    width, inner, depth, heads = shape.tower
    sixth = shape.head_width // 6
    config = hf.Qwen3VLConfig(
        text_config={
            "vocab_size": shape.vocabulary,
            "hidden_size": shape.width,
            "intermediate_size": shape.inner,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.key_heads,
            "head_dim": shape.head_width,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 5e6,
                "mrope_interleaved": True,
                "mrope_section": [shape.head_width // 2 - 2 * sixth, sixth, sixth],
            },
            "eos_token_id": tokenizer.eos_token_id,
        },
        vision_config={
            "hidden_size": width,
            "intermediate_size": inner,
            "depth": depth,
            "num_heads": heads,
            "out_hidden_size": shape.width,
            "deepstack_visual_indexes": [depth // 4, depth // 2, depth - 1][: shape.layers],
        },
        tie_word_embeddings=shape.tied,
        **token_ids(tokenizer),
    )
    torch.manual_seed(seed)
    (hf.Qwen3VLForConditionalGeneration(config) if weights else config).save_pretrained(folder)
    images = hf.Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    hf.Qwen3VLProcessor(
        images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=CHAT
    ).save_pretrained(folder)


def random_network(folder: Path | str, device: torch.device, dtype: torch.dtype) -> Any:
    """The folder's weights, or new ones made on the device: 32B would take 66 GB of disk."""
    if (Path(folder) / "model.safetensors").exists():
        network = hf.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, device_map=device
        )
    else:
        config = hf.AutoConfig.from_pretrained(folder)
        with device:
            network = hf.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    return network.eval().requires_grad_(False)


def writing_the_format(folder: Path) -> Any:
    """A patch under which a random model's answers are in TimeLens's format, as a trained one's are.

    Every pass, logit and draw is still computed. Only the last digit is the model's own, so that rewards differ.
    """
    tokenizer, accept = hf.AutoTokenizer.from_pretrained(folder), SequenceState.accept
    script, digits = (
        [*tokenizer.encode(ANSWER), tokenizer.eos_token_id],
        tokenizer.encode("0123456789"),
    )

    def scripted(answer: SequenceState, chosen: list[int]) -> None:
        pairs = zip(chosen, script[len(answer.tokens) :], strict=False)
        accept(answer, [digits[own % 10] if due == digits[3] else due for own, due in pairs])

    return mock.patch.object(SequenceState, "accept", scripted)


def save_video(job: Job) -> None:
    """A pan over a texture at 640×360 and 30 fps, as long as fills the job's tokens at 2 fps."""
    if not job.video.exists():
        texture = (
            np.random.default_rng(0)
            .integers(0, 256, (90, 640, 3), np.uint8)
            .repeat(4, 0)
            .repeat(4, 1)
        )
        frames = (
            texture[:, at % 1900 :][:, :640].copy()
            for at in range(30 * (job.video_tokens // TOKENS_A_PAIR))
        )
        write_video(job.video, frames, 30)


def _tokenizer(words: int) -> Any:
    """Whole tokens for the prompt's words, and fillers up to where Qwen has its control tokens."""
    small = json.loads(
        small_tokenizer(texts=[DEFAULT_PROMPT, ANSWER, *QUERIES]).backend_tokenizer.to_str()
    )
    vocabulary = small["model"]["vocab"]
    vocabulary |= {f"Ġw{index}": index for index in range(len(vocabulary), words)}
    tokenizer = Tokenizer.from_str(json.dumps(small | {"added_tokens": []}))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _CONTROL.split()])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
