"""A tiny model of SigLIP's real classes, trained to tell the demo's coloured squares apart."""

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import mse_loss, normalize
from transformers import (
    AutoTokenizer,
    CLIPConfig,
    CLIPImageProcessor,
    CLIPModel,
    CLIPProcessor,
    PreTrainedTokenizerFast,
    SiglipConfig,
    SiglipImageProcessor,
    SiglipModel,
    SiglipProcessor,
)

from video_opd.demo.videos import COLOURS, query_for

_SIDE = 32
_MAX_TOKENS = 8
_STEPS = 120
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def colour_encoder(folder):
    """Save an encoder that finds "the red square", or just "red", and the other colours."""
    words = ["<pad>", "<unk>", "the", "square", *COLOURS]
    backend = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>"
    )

    text_config = _TOWER | {"vocab_size": len(words), "max_position_embeddings": _MAX_TOKENS}
    text_config |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    vision_config = _TOWER | {"image_size": _SIDE, "patch_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = SiglipModel(SiglipConfig(text_config=text_config, vision_config=vision_config))
    _train(network, tokenizer)

    network.save_pretrained(folder)
    image_processor = SiglipImageProcessor(size={"height": _SIDE, "width": _SIDE})
    SiglipProcessor(image_processor, tokenizer).save_pretrained(folder)
    return folder


def random_clip(folder, tokenizer_folder):
    """Save an untrained model of CLIP's real classes, whose processor crops to the centre."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    text_config = _TOWER | {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 0}
    vision_config = _TOWER | {"image_size": _SIDE, "patch_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = CLIPModel(CLIPConfig(text_config=text_config, vision_config=vision_config))

    network.save_pretrained(folder)
    image_processor = CLIPImageProcessor(size={"shortest_edge": _SIDE}, crop_size=_SIDE)
    CLIPProcessor(image_processor, tokenizer).save_pretrained(folder)
    return folder


def _train(network, tokenizer):
    """Make the cosine of a picture and a text 1 if they have the same colour, and otherwise 0."""
    texts = [*map(query_for, COLOURS), *COLOURS]
    tokens = tokenizer(texts, padding="max_length", max_length=_MAX_TOKENS, return_tensors="pt")

    # The pictures are one of each colour and an empty one, twice.
    targets = torch.eye(len(COLOURS) + 1, len(COLOURS)).repeat(2, 2)
    rng = np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)

    for _ in range(_STEPS):
        pictures = [_picture(colour, rng) for colour in 2 * [*COLOURS, None]]
        pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 127.5 - 1
        images = normalize(network.get_image_features(pixel_values=pixels).pooler_output)
        queries = normalize(network.get_text_features(tokens["input_ids"]).pooler_output)

        mse_loss(images @ queries.T, targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def _picture(colour, rng):
    picture = np.full((_SIDE, _SIDE, 3), rng.integers(0, 50), np.uint8)
    if colour:
        # Some squares fill the picture, as the colours of `scripted.write_video` do.
        side = rng.choice([22, 22, _SIDE])
        left, top = rng.integers(0, _SIDE - side + 1, 2)
        picture[top : top + side, left : left + side] = COLOURS[colour]
    return picture
