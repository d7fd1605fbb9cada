"""A model with its weights loaded."""

import json
import logging
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

from video_opd.config.model import RuntimeOptions
from video_opd.distributed.devices import explain_out_of_memory, pick_device, pick_dtype, upload
from video_opd.distributed.sharding import Shards, layers_of
from video_opd.models.feature_cache import FeatureCache, fingerprint
from video_opd.models.files import ModelFiles
from video_opd.models.kernels import Pointwise, compiled
from video_opd.models.repairs import allow_instead, embed_patches_linearly
from video_opd.processing.prompt_builder import Prefix
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.cache import CacheSettings
from video_opd.version import ANSWERS_AS_IN
from video_opd.video.decoding import Video

log = logging.getLogger(__name__)


class Placement(NamedTuple):
    """How a model's weights are kept."""

    sharded: bool = False  # they then wait in their files, for distributed/sharding.py
    bits: int | None = None


class Model:
    def __init__(
        self,
        source: ModelFiles,
        placement: Placement,
        vocabulary: Vocabulary,
        options: RuntimeOptions,
        cache: FeatureCache | None,
    ) -> None:
        self.files, self.prompt_builder, self.vocabulary, self._cache = (
            source,
            source.prompt_builder,
            vocabulary,
            cache,
        )
        self.name, self.placement = source.name, placement
        self.trainable: list[nn.Parameter] = []
        self.shards: Shards | None = None
        self.tuned_on: str | None = (
            None  # for a teacher, a hash of what has changed its weights since they loaded
        )
        self.revision = 0  # of the weights; what was computed with an earlier one is stale
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device)
        log.info("Loading %s.", self.name)
        device, dtype = (
            (torch.device("cpu"), "auto") if placement.sharded else (self.device, self.dtype)
        )
        with explain_out_of_memory(
            f"the weights of {self.name}", "Choose a smaller model, or see `train --dry-run`"
        ):
            self.network = source.load_weights(device, dtype, placement.bits)
        if placement.bits and self.has_experts:
            log.warning(
                "--teacher-bits leaves the experts of %s as they are, and so saves little. Serve or shard it.",
                self.name,
            )
        self.family = source.family if options.engine == "auto" else None
        if options.engine == "auto":
            embed_patches_linearly(self.network)
        if self.family:
            self.family.speed_up(self.network)
            for layer in layers_of(self.network):
                allow_instead(layer)
        self.compiles = bool(self.family) and (
            self.device.type == "cuda" if options.compile is None else options.compile
        )
        self.pointwise = compiled(self.device, self.dtype) if self.compiles else Pointwise()
        if self.family and cache:
            tower = self.network.config.vision_config.to_dict() | {"_name_or_path": None}
            pixels = source.prompt_builder.pixel_settings
            settings = json.dumps(
                (pixels, tower, transformers.__version__, str(self.dtype)), sort_keys=True
            )
            self._vision = fingerprint(self.family.vision(self.network), settings)

    @property
    def has_experts(self) -> bool:
        return any(
            hasattr(getattr(layer, "mlp", None), "experts") for layer in layers_of(self.network)
        )

    def shown_as(self, source: ModelFiles) -> "Model":
        """Return this model with another source's prompt and frame rate. The two share their weights."""
        if source.spec.cache_settings() == self.files.spec.cache_settings():
            return self
        twin = copy(self)
        twin.files, twin.prompt_builder = source, source.prompt_builder
        return twin

    def cache_settings(self) -> CacheSettings:
        """What its answers depend on, as long as it has not been trained."""
        precision = str(self.dtype) + (
            f" in {self.placement.bits} bits" if self.placement.bits else ""
        )
        weights = (
            f"{self.files.hash} tuned on {self.tuned_on}" if self.tuned_on else self.files.hash
        )
        return {
            "weights": weights,
            "dtype": precision,
            **self.files.spec.cache_settings(),
            "video-opd": ANSWERS_AS_IN,
        }

    def prepare(self, video: Video, like: Prefix | None = None) -> Prefix:
        """All that can be done for a video while the device works on another. `like` is from an equal prompt_builder."""
        if (prefix := like) is None:
            prefix = self.prompt_builder.prefix(video)
            pixels = {
                name: value
                for name, value in prefix.inputs.items()
                if name.startswith("pixel_values")
            }
            prefix = replace(prefix, inputs=prefix.inputs | upload(pixels, self.device, self.dtype))
        if not self.family:
            return prefix
        layout = self.family.layout(self.network, prefix.inputs) | {
            "input_ids": prefix.inputs["input_ids"]
        }
        sent = upload(
            {name: value for name, value in layout.items() if not name.startswith("cu_")},
            self.device,
        )
        after = int(layout["positions"][..., -1].max()) + 1  # a prefix ends in a text token
        return replace(prefix, layout=layout | sent | {"next_position": after})

    @torch.inference_mode(False)
    @torch.no_grad()
    def features(self, prefix: Prefix, known: dict[int, Tensor] | None = None) -> Tensor:
        """The vision tower's output, with a row for each group of frames. `known` keeps them for other windows."""
        assert self.family
        encode = partial(
            self.family.encode,
            self.network,
            prefix.inputs | prefix.layout,
            pointwise=self.pointwise,
        )
        if self._cache:
            return self._cache.features(self._vision, prefix.frames, encode, self.device)
        if known is None:
            return encode(list(range(len(prefix.frames))))
        names = [hash(group.tobytes()) for group in prefix.frames]
        if missing := {name: index for index, name in enumerate(names) if name not in known}:
            known.update(zip(missing, encode(list(missing.values())), strict=True))
        return torch.stack([known[name] for name in names])

    def weights_changed(self) -> None:
        self.revision += 1
        if self.shards:
            self.shards.gather_ends()
