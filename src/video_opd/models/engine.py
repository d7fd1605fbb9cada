"""The engine's front: open models, load a video once for all of them, and let each watch it."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from video_opd.data.samples import Footage
from video_opd.data.video import Video, decode
from video_opd.errors import UserError
from video_opd.models import attention
from video_opd.models.cache import FeatureCache, fingerprint
from video_opd.models.checkpoint import Checkpoint
from video_opd.models.devices import memory_advice, pick_device, pick_dtype, upload
from video_opd.models.families import family_of
from video_opd.models.plain import PlainViewing
from video_opd.models.prompter import Prefix, Prompter
from video_opd.models.repairs import embed_patches_linearly
from video_opd.models.served import ServedModel
from video_opd.models.sharding import StudentShards
from video_opd.models.shared import SharedViewing
from video_opd.models.viewing import Viewing
from video_opd.models.vocabulary import Vocabulary, shared_vocabulary
from video_opd.settings import ModelOptions
from video_opd.version import VERSION

log = logging.getLogger(__name__)


class Holding(NamedTuple):
    """How a model's weights are kept."""

    sharded: bool = False  # they then wait in their files, for models/sharding.py
    bits: int | None = None


class Model:
    shards: StudentShards | None = None

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompter: Prompter,
        holding: Holding,
        vocabulary: Vocabulary,
        options: ModelOptions,
        cache: FeatureCache | None,
    ) -> None:
        self.checkpoint, self.prompter, self.vocabulary, self._cache = checkpoint, prompter, vocabulary, cache
        self.name, self.holding = checkpoint.name, holding
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device)
        log.info("Loading %s.", self.name)
        device, dtype = (torch.device("cpu"), "auto") if holding.sharded else (self.device, self.dtype)
        with memory_advice(f"the weights of {self.name}", "Choose a smaller model, or see `train --dry-run`"):
            self.network = checkpoint.load_weights(device, dtype, holding.bits)
        self.family = family_of(checkpoint.config) if options.engine == "auto" else None
        if options.engine == "auto":
            embed_patches_linearly(self.network)
        if self.family:
            self.network.get_decoder().set_attn_implementation(attention.NAME)
        if self.family and cache:
            tower = self.network.config.vision_config.to_dict() | {"_name_or_path": None}
            settings = (
                checkpoint.processor.video_processor.to_json_string(),
                tower,
                transformers.__version__,
                str(self.dtype),
            )
            self._vision = fingerprint(self.family.vision(self.network), json.dumps(settings, sort_keys=True))

    def protocol(self) -> dict[str, Any]:
        """What its answers depend on, as long as it has not been trained."""
        precision = str(self.dtype) + (f" in {self.holding.bits} bits" if self.holding.bits else "")
        weights = self.checkpoint.identity()
        return {"weights": weights, "dtype": precision, **self.checkpoint.view.protocol(), "video-opd": VERSION}

    def prepare(self, video: Video) -> Prefix:
        """All that can be done for a video while the device works on another."""
        prefix = self.prompter.prefix(video)
        pixels = {name: value for name, value in prefix.inputs.items() if name.startswith("pixel_values")}
        return replace(
            prefix, inputs=prefix.inputs | {n: upload(v, self.device, self.dtype) for n, v in pixels.items()}
        )

    def watch(self, prefix: Prefix) -> Viewing:
        """Pays for the video. With gradient on, a loss on the viewing's branches trains this pass too."""
        parts = (self.network, self.prompter, self.vocabulary)
        if not self.family:
            return PlainViewing(*parts, prefix.inputs)
        encode = partial(self.family.encode, self.network, prefix.inputs)
        with torch.no_grad():
            if self._cache:
                features = self._cache.features(self._vision, prefix.frames, encode, self.device)
            else:
                features = encode(list(range(len(prefix.frames))))
        return SharedViewing(*parts, self.family.text_inputs(self.network, prefix.inputs, features))


def load_models(
    checkpoints: Sequence[Checkpoint], options: ModelOptions, holdings: Sequence[Holding] = ()
) -> list[Model]:
    """A model, or a student and its teacher. Whatever can be checked is, before any weights load."""
    vocabulary = shared_vocabulary(*checkpoints)
    prompters = [Prompter(checkpoint) for checkpoint in checkpoints]
    cache = None
    if options.feature_cache:
        if options.engine == "plain" or not any(family_of(each.config) for each in checkpoints):
            raise UserError("--feature-cache needs a fast path (Qwen3-VL, Qwen2.5-VL, SmolVLM2). Leave it out.")
        cache = FeatureCache(options.feature_cache, options.feature_cache_gb)
    each = zip(checkpoints, prompters, holdings or [Holding()] * len(checkpoints), strict=True)
    return [Model(*parts, vocabulary, options, cache) for parts in each]


def load_video(models: Sequence[Model | ServedModel], footage: Footage) -> list[Any]:
    """Decodes once, and gives each model the video as it wants it. Safe to call from another thread."""
    videos = decode(footage, [model.prompter.plan for model in models])
    kinds = (model.prompter.signature if isinstance(model, Model) else model for model in models)
    needs = list(zip(map(id, videos), kinds, strict=True))
    prefixes: dict[object, Any] = {}
    for need, model, video in zip(needs, models, videos, strict=True):
        if need not in prefixes:  # two sizes of one model take the same tensors
            prefixes[need] = model.prepare(video)
    return [prefixes[need] for need in needs]
