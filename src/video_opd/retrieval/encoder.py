"""The image-text encoder, which puts frames and queries into one space."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from video_opd.config.model import RuntimeOptions
from video_opd.distributed.devices import pick_device, pick_dtype, to_device
from video_opd.models.loading import ModelLoader
from video_opd.retrieval.manifest import Embedding
from video_opd.storage.model_folder import weights_hash
from video_opd.utils.errors import UserError

log = logging.getLogger(__name__)

# A CPU gains nothing from more, and its caches then overflow.
_FRAMES_PER_PASS = {"cpu": 8, "cuda": 64}


class Encoder:
    """A model such as SigLIP or CLIP, exactly as an index was made with it."""

    def __init__(self, embedding: Embedding, runtime: RuntimeOptions) -> None:
        name = embedding.encoder
        loader = ModelLoader(
            name,
            trust_remote_code=runtime.trust_remote_code,
            revision=_checked_revision(embedding),
            network_class=AutoModel,
        )

        logging.getLogger("transformers.configuration_utils").addFilter(_is_no_false_alarm)
        config = loader.config()
        vision_config = getattr(config, "vision_config", None)
        side = getattr(vision_config, "image_size", None)
        if not (isinstance(side, int) and hasattr(config, "text_config")):
            raise _not_an_encoder(name)
        self.frame_size = (side, side)
        self._max_tokens = config.text_config.max_position_embeddings

        self._device = pick_device(runtime.device)
        self._dtype = pick_dtype(runtime.dtype, self._device)
        self.frames_per_pass = _FRAMES_PER_PASS[self._device.type]

        # In the stored dtype the weights are a map of their file, so an unused tower costs nothing.
        self._network = loader.network(config, self._device, self._dtype, bits=None).eval()
        if not hasattr(self._network, "get_text_features"):
            raise _not_an_encoder(name)
        self._processor = loader.processor()

    @torch.inference_mode()
    def embed_frames(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """Return a vector of length 1 for each frame, which has `frame_size` already."""
        channels_first = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)

        # The whole frame has been scaled. CLIP's own crop would hide what happens at the sides.
        inputs = self._processor.image_processor(
            images=channels_first, do_resize=False, do_center_crop=False, return_tensors="pt"
        )
        pixels = to_device(inputs["pixel_values"], self._device).to(self._dtype)
        return _unit_vectors(self._network.get_image_features(pixel_values=pixels).pooler_output)

    @torch.inference_mode()
    def embed_query(self, query: str) -> np.ndarray:
        """Return the query's vector of length 1."""
        # SigLIP was trained on lower-case text that is padded to its full length, with no mask.
        tokenizer = self._processor.tokenizer
        text = query.lower()
        tokens = tokenizer(
            text,
            padding="max_length",
            truncation=True,
            max_length=self._max_tokens,
            split_special_tokens=True,
            return_tensors="pt",
        )

        token_ids = tokens["input_ids"].to(self._device)
        if len(tokenizer.tokenize(text)) >= self._max_tokens:
            log.warning("The encoder reads only the first %d tokens of a query.", self._max_tokens)

        (vector,) = _unit_vectors(self._network.get_text_features(token_ids).pooler_output)
        return vector


def _checked_revision(embedding: Embedding) -> str | None:
    """Return the commit of an encoder on the hub. For a folder, raise unless it is unchanged."""
    folder = Path(embedding.encoder)
    if not folder.is_absolute():
        return embedding.encoder_version

    if not folder.is_dir():
        raise UserError(
            f"This index was made with the encoder at {folder}, which is gone. "
            "Run video-opd index again, with its new place as --encoder."
        )
    if weights_hash(str(folder)) != embedding.encoder_version:
        raise UserError(
            f"The encoder at {folder} has changed since this index was made with it. "
            "Put it back, or make a new index in another folder."
        )
    return None


def _is_no_false_alarm(record: logging.LogRecord) -> bool:
    # transformers warns of the token ids in its own default configuration for SigLIP.
    return "(between 0 and 31999), got 4940" not in record.getMessage()


def _not_an_encoder(name: str) -> UserError:
    return UserError(
        f"{name} is no image-text encoder with a fixed frame size. "
        "Give an --encoder of SigLIP's or CLIP's kind."
    )


def _unit_vectors(features: Tensor) -> np.ndarray:
    return normalize(features.float(), dim=-1).half().cpu().numpy()
