"""A model with its weights loaded."""

import logging
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from video_opd.config.model import RuntimeOptions
from video_opd.distributed.devices import explain_out_of_memory, pick_device, pick_dtype, upload
from video_opd.distributed.sharding import Shards, layers_of
from video_opd.models.families import Family
from video_opd.models.fast_paths import FastPath, FastPathReport, passed
from video_opd.models.feature_adapter import FeatureAdapter
from video_opd.models.feature_cache import EncodeGroups, FeatureCache, fingerprint
from video_opd.models.files import ModelFiles
from video_opd.models.kernels import kernels_for
from video_opd.models.pooling import pool, pool_in_forward
from video_opd.models.repairs import allow_forward_override, embed_patches_linearly
from video_opd.models.stock_linear_attention import use_torch_kernels
from video_opd.processing.frame_processor import ModelInputs
from video_opd.processing.prompt_builder import Layout, Prefix
from video_opd.processing.vocabulary import Vocabulary
from video_opd.storage.cache import CacheSettings, cache_key, settings_key
from video_opd.version import ANSWERS_AS_IN
from video_opd.video.decoding import Video

log = logging.getLogger(__name__)

_FEW_TOKENS = 16


class Placement(NamedTuple):
    """How a model's weights are kept."""

    sharded: bool = False  # they then wait in their files until `Shards` divides them
    bits: int | None = None  # 4 or 8, if they are quantised


class Model:
    """A network on its device, with all that the engine needs to run it on a video."""

    def __init__(
        self,
        source: ModelFiles,
        placement: Placement,
        vocabulary: Vocabulary,
        options: RuntimeOptions,
        cache: FeatureCache | None,
        fast_paths: FastPathReport,
    ) -> None:
        """Load the weights. The model takes those of the `fast_paths` that passed their check."""
        self.fast_paths = fast_paths
        self.files = source
        self.name = source.name
        self.prompt_builder = source.prompt_builder
        self.vocabulary = vocabulary
        self.placement = placement

        # Training and sharding change these later.
        self.trainable: list[nn.Parameter] = []
        self.feature_adapter: FeatureAdapter | None = None
        self.shards: Shards | None = None
        self.tuned_on: str | None = None  # a hash of what has changed a teacher since it loaded
        self.revision = 0  # of the weights; what was computed with an earlier one is stale

        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.dtype, self.device)
        self.network = self._load_network()
        self._pooling = source.pooling
        if self._pooling > 1:
            pool_in_forward(self.network, self._pooling)
        if placement.bits and self.has_experts:
            log.warning(
                "--teacher-bits leaves the experts of %s as they are, and so saves little. "
                "Serve or shard it.",
                self.name,
            )

        # A model has a family only if it takes the fast path.
        self.family: Family | None = None
        usable = passed(fast_paths)
        if FastPath.SHARED_PREFIX in usable:
            self.family = source.family
            self._speed_up()
        elif options.engine == "auto" and not source.family:
            embed_patches_linearly(self.network)
        self.kernels = kernels_for(usable)

        self.is_recurrent = False
        for layer in layers_of(self.network):
            if hasattr(layer, "linear_attn"):
                self.is_recurrent = True
                use_torch_kernels(layer.linear_attn)

        self._feature_cache = cache
        if self.family and cache:
            self._tower_fingerprint = self._fingerprint_tower(self.family)

    @property
    def has_experts(self) -> bool:
        """Whether the language model is a mixture of experts."""
        for layer in layers_of(self.network):
            mlp = getattr(layer, "mlp", None)
            if hasattr(mlp, "experts"):
                return True
        return False

    def shown_as(self, source: ModelFiles) -> "Model":
        """Return this model with the prompt and frames of other files. The two share weights."""
        if source.spec.cache_settings() == self.files.spec.cache_settings():
            return self

        twin = copy(self)
        twin.files = source
        twin.prompt_builder = source.prompt_builder
        return twin

    def cache_settings(self) -> CacheSettings:
        """Return what the model's answers depend on, as long as it has not been trained."""
        weights = self.files.hash
        if self.tuned_on:
            # What fine-tuning taught also depends on how its labels were cut and written.
            spec_key = cache_key(self.files.spec.all_settings())
            weights += f" tuned on {self.tuned_on} as {spec_key}"

        precision = str(self.dtype)
        if self.placement.bits:
            precision += f" in {self.placement.bits} bits"

        # The tokens that it may write, and stop at, depend on the models that it is paired with.
        vocabulary = self.vocabulary
        tokens = [vocabulary.size, sorted(vocabulary.ends), vocabulary.banned]

        return {
            "weights": weights,
            "dtype": precision,
            "vocabulary": cache_key(tokens),
            **self.files.spec.cache_settings(),
            "video-opd": ANSWERS_AS_IN,
        }

    def prepare(self, video: Video, like: Prefix | None = None) -> Prefix:
        """Do all that can be done for a video while the device works on another.

        `like` is this video's prefix from a model with an equal prompt builder, to be reused.
        """
        with explain_out_of_memory("the videos that load ahead", "Lower --workers"):
            prefix = like
            if prefix is None:
                prefix = self.prompt_builder.prefix(video)
                prefix = replace(prefix, inputs=self._with_uploaded_pixels(prefix.inputs))

            if not self.family:
                return prefix
            return replace(prefix, layout=self._uploaded_layout(self.family, prefix.inputs))

    @torch.inference_mode(mode=False)  # since the features may join a pass that has a gradient
    @torch.no_grad()
    def features(self, prefix: Prefix, known: dict[int, Tensor] | None = None) -> Tensor:
        """Return the vision tower's output, with a row for each group of frames.

        `known` keeps the rows by their pixels, for other windows of the same video.
        """
        assert self.family
        features = self._unadapted_features(prefix, known)
        if self._pooling > 1:
            features = pool(features, self._pooling)
        if self.feature_adapter:
            features = features.contiguous()
            embeddings = self.family.levels(features)[0]
            embeddings.copy_(self.feature_adapter(embeddings))
        return features

    def _unadapted_features(self, prefix: Prefix, known: dict[int, Tensor] | None) -> Tensor:
        """Return the features in a new tensor, and encode only the frames that are not kept."""
        assert self.family
        encode = partial(self.family.encode, self.network, prefix, kernels=self.kernels)

        if self._feature_cache:
            return self._feature_cache.features(
                self._tower_fingerprint, prefix.frames, encode, self.device
            )
        if known is not None:
            return _encode_unknown_groups(prefix.frames, encode, known)
        all_groups = list(range(len(prefix.frames)))
        return encode(all_groups)

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the output head, from tokens × hidden size to tokens × vocabulary."""
        head = self.network.get_output_embeddings()
        if hidden.is_cpu and head.bias is None and len(hidden) <= _FEW_TOKENS:
            # For a few rows, a CPU multiplies twice as fast in this order.
            return (head.weight @ hidden.T).T.contiguous()
        return head(hidden)

    def weights_changed(self) -> None:
        """Note that the weights have changed, so that nothing stale is used."""
        self.revision += 1
        if self.shards:
            self.shards.gather_ends()

    def _speed_up(self) -> None:
        """Make the network ready for the fast path."""
        assert self.family
        embed_patches_linearly(self.network)
        self.family.speed_up(self.network)
        for layer in layers_of(self.network):
            allow_forward_override(layer)

    def _load_network(self) -> Any:
        remedy = "Choose a smaller model, or see `train --dry-run`"
        with explain_out_of_memory(f"the weights of {self.name}", remedy):
            if self.placement.sharded:
                # They stay a memory map, since the whole model may fit on no one device.
                return self.files.load_weights(torch.device("cpu"), "auto", self.placement.bits)
            return self.files.load_weights(self.device, self.dtype, self.placement.bits)

    def _fingerprint_tower(self, family: Family) -> bytes:
        """Return a hash of everything that turns this model's frames into features."""
        # Where the model lies has no bearing on its features.
        tower_config = self.network.config.vision_config.to_dict() | {"_name_or_path": None}
        settings = (self.prompt_builder.pixel_settings, tower_config, str(self.dtype))
        return fingerprint(family.vision(self.network), settings_key(settings))

    def _with_uploaded_pixels(self, inputs: ModelInputs) -> ModelInputs:
        """Return the inputs with their pixels on the device, in the model's dtype."""
        pixels = {}
        for name, value in inputs.items():
            if name.startswith("pixel_values"):
                pixels[name] = value
        return inputs | upload(pixels, self.device, self.dtype)

    def _uploaded_layout(self, family: Family, inputs: ModelInputs) -> Layout:
        """Work out a prefix's layout on the CPU, and return it on the device."""
        tensors = family.layout(self.network, inputs)
        tensors["input_ids"] = inputs["input_ids"]

        # Cumulative lengths (cu_...) stay on the CPU, where reading them waits for nothing.
        for_device = {}
        for name, tensor in tensors.items():
            if not name.startswith("cu_"):
                for_device[name] = tensor
        layout = cast(Layout, tensors | upload(for_device, self.device))

        # A prefix ends in a text token, after which positions count up by one on every axis.
        last_position = tensors["positions"][..., -1].max()
        layout["next_position"] = int(last_position) + 1
        return layout


def _encode_unknown_groups(
    frames: np.ndarray, encode: EncodeGroups, known: dict[int, Tensor]
) -> Tensor:
    """Return a row of features for each group of frames, and add the new rows to `known`."""
    keys = [hash(group.tobytes()) for group in frames]

    # Equal groups have one key, and so are encoded once.
    missing = {}
    for index, key in enumerate(keys):
        if key not in known:
            missing[key] = index

    if missing:
        new_rows = encode(list(missing.values()))
        known.update(zip(missing, new_rows, strict=True))
    return torch.stack([known[key] for key in keys])
