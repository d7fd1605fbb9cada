"""A run as the estimates see it: the sizes of its models, and the lengths of their prompts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import torch

from video_opd.data.samples import Sample, group_by_video
from video_opd.distributed.devices import pick_dtype
from video_opd.models.files import ModelFiles
from video_opd.models.footprint import Footprint
from video_opd.processing.prompt_builder import PromptBuilder
from video_opd.training.config import RunConfig

log = logging.getLogger(__name__)

FP32_BYTES = 4
_MAX_VIDEOS_OPENED = 100


@dataclass(frozen=True)
class SizedModel:
    """A model's size, and the length of its prompts on the run's videos."""

    footprint: Footprint
    prompt_builder: PromptBuilder
    mean_video_tokens: float
    longest_prompt: int  # in tokens, of video and of text

    def with_halved(self, settings: Sequence[str]) -> Self:
        """Return the model with half of each of these input limits, such as `video_tokens`."""
        spec = self.prompt_builder.spec
        halves = {}
        for name in settings:
            halves[name] = max(1, getattr(spec, name) // 2)

        # The prompt shrinks by less than half, since each group of frames has its time in text,
        # however small the frames get.
        halved_spec = spec.model_copy(update=halves)
        video_tokens = self.prompt_builder.geometry.longest(halved_spec)
        longest_prompt = video_tokens + self.prompt_builder.text_tokens
        return replace(self, longest_prompt=min(self.longest_prompt, longest_prompt))


@dataclass(frozen=True)
class Job:
    """All that a run's memory and time depend on."""

    config: RunConfig
    student: SizedModel
    teachers: list[SizedModel]  # those that are loaded, and not served
    answer_tokens: int  # the most for one video
    device: str  # "cpu" or "cuda"
    devices: int
    tunes_teachers: bool = False

    @property
    def dtype_bytes(self) -> int:
        """The bytes of one weight or activation."""
        device = torch.device(self.device)
        dtype = pick_dtype(self.config.model.runtime.dtype, device)
        return dtype.itemsize

    @property
    def trained_weights(self) -> int:
        """The number of weights that are trained: a LoRA's, or else the language model's."""
        footprint = self.student.footprint
        lora_weights = self.config.memory.lora_rank * footprint.lora
        return lora_weights or footprint.language

    @property
    def checkpoints_activations(self) -> bool:
        """Whether the backward pass computes each layer's activations again."""
        return self.config.memory.checkpoints_activations(self.device)

    def with_settings(self, **settings: object) -> Self:
        """Return the job with some flat settings replaced."""
        return replace(self, config=self.config.with_changes(**settings))


def measure_model(files: ModelFiles, samples: Sequence[Sample]) -> SizedModel:
    """Return a model's size, with the length of its prompts on up to 100 of the samples' videos."""
    prompt_builder = files.prompt_builder
    full_budget = prompt_builder.geometry.longest(prompt_builder.spec)
    videos = group_by_video(samples)

    # The videos that are opened are spread evenly over the data.
    token_counts = []
    stride = math.ceil(len(videos) / _MAX_VIDEOS_OPENED)
    for video in videos[::stride]:
        # A video that is missing or cannot be read has no tokens.
        tokens = prompt_builder.video_tokens(video)
        if tokens:
            token_counts.append(tokens)

    if not token_counts:
        log.warning(
            "No video was found, so each is taken to fill the token budget of %s.", files.name
        )
        token_counts = [full_budget]

    # Any video that was not opened may be one that fills the budget.
    longest_video = max(token_counts)
    if len(token_counts) < len(videos):
        longest_video = max(longest_video, full_budget)

    return SizedModel(
        footprint=Footprint.of(files),
        prompt_builder=prompt_builder,
        mean_video_tokens=fmean(token_counts),
        longest_prompt=longest_video + prompt_builder.text_tokens,
    )
