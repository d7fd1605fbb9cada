"""From frames and queries to a model's inputs, through its own processor and chat template.

A prompt is cut in two. The prefix runs to the end of the video, and every query shares it. The rest
is short, and there is one for each query.
"""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.video_utils import VideoMetadata

from video_opd.config.inputs import MIN_FRAME_TOKENS, InputSpec
from video_opd.data.samples import Sample
from video_opd.grounding.prompts import DESCRIBE, QUERY, THINKING
from video_opd.processing.geometry import Geometry
from video_opd.utils.errors import UserError, VideoError
from video_opd.video.decoding import FramePlan, Video, open_clip

log = logging.getLogger(__name__)

PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")
# A processor's settings that our plan stands in for. A saved model has the training's.
_PLANNED = {
    "size",
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "do_sample_frames",
    "video_sampling",
}
_PLANNED |= {"cap_pixels_per_frame", "max_video_tokens", "min_pixels", "max_pixels"}
_QUERY_TOKENS = 32


@dataclass(frozen=True)
class Prefix:
    """One video as one model takes it."""

    inputs: dict[str, Any]  # the processor's output, with no text after the video
    frames: np.ndarray  # groups × frames in a group × height × width × 3
    duration: float
    layout: dict[str, Any] = field(default_factory=dict)  # for the fast path: see `Family.layout`


class ModelInfo(NamedTuple):
    """What a prompt_builder must know of a model, beyond its processor."""

    name: str
    context: int
    visual_tokens: set[int]
    frame_size: tuple[int, int] | None  # where the model takes only one
    repair_chat: Callable[[str], str]
    frame_tokens: int = 0  # the fewest that it is known to have been trained on
    # Writes the frames as timed images, in place of the processor's own text for a video.
    timed_images: Callable[[Sequence[float], float], str] | None = None


class PromptBuilder:
    def __init__(self, processor: Any, spec: InputSpec, model: ModelInfo) -> None:
        self.spec, self._processor, self._tokenizer = spec, processor, processor.tokenizer
        self._added: dict[str, int] = self._tokenizer.get_added_vocab()
        self._added_ids = set(self._added.values())
        control = "|".join(re.escape(token) for token in self._added if token.strip())
        self._control = re.compile(f"(?={control})")
        can_think = "enable_thinking" in str(processor.chat_template)
        self.chat_switches = {"enable_thinking": spec.thinking} if can_think else {}
        self._head, self._tail = self._chat_around_prompt(model)
        asks_itself = "<think>" in self.spec.prompt
        self._prompt = self.spec.prompt + (
            THINKING if self.spec.thinking and not asks_itself else ""
        )
        # TimeLens was trained with no full stop inside its prompt's quotes.
        self.strips_stops = f"'{QUERY}'" in self._prompt
        # Some templates open the reasoning for the model.
        self._opened = "<think>" if self._tail.rstrip().endswith("<think>") else ""
        if self._opened and not self.spec.thinking:
            self._tail, self._opened = self._tail + "\n</think>\n\n", ""

        video_processor = self._processor.video_processor
        self._group = getattr(video_processor, "temporal_patch_size", 1)
        self._cell = getattr(video_processor, "patch_size", 0) * getattr(
            video_processor, "merge_size", 0
        )
        self._fixed_size = model.frame_size
        bos = self._tokenizer.bos_token
        self.switches = {  # of the processor
            "do_sample_frames": False,
            "do_resize": not (self._cell or self._fixed_size),
            "input_data_format": "channels_first",
            "add_special_tokens": not (bos and self._head.startswith(bos)),
        }
        if hasattr(
            video_processor, "cap_pixels_per_frame"
        ):  # the plan has done so; left unsaid, this draws a warning
            self.switches["cap_pixels_per_frame"] = False
        self.timed_images = model.timed_images
        if self.timed_images:
            del self.switches["do_sample_frames"]
            self.switches["do_image_splitting"] = False
        self.chat = self._head + self._prompt + self._tail
        own = {
            n: v
            for n, v in video_processor.to_dict().items()
            if self.switches["do_resize"] or n not in _PLANNED
        }
        self.pixel_settings = json.dumps(own, sort_keys=True, default=str)
        self.geometry, self._joint = self._measure(model)
        self._name, self._floor = model.name, max(model.frame_tokens, spec.min_frame_tokens)
        self.geometry.max_frames(self.spec)  # refuses a budget that no frame fits
        # Prompters with the same signature make the same prefix of the same frames.
        self.signature = (
            type(processor),
            self.pixel_settings,
            self.geometry.fixed_tokens,
            self._head,
            self._fixed_size,
            self.timed_images and self.spec.fps,  # the rate decides the times' decimals
        )

    def plan(self, duration: float, size: tuple[int, int]) -> FramePlan:
        plan = self.geometry.plan(self.spec, duration, size)
        if (
            self._floor > MIN_FRAME_TOKENS
            and not self.spec.frame_size
            and self.geometry.pixels_per_token_side
            and (got := self.geometry.frame_tokens(plan)) < self._floor
        ):
            floor, self._floor = self._floor, 0  # it is said once
            remedy = (
                f"Give --min-frame-tokens {floor}"
                if self.spec.min_frame_tokens < floor
                else "Raise --video-tokens or --max-frame-tokens"
            )
            harm = "%s needs at least %d tokens a frame, and gets %d on a video of %.0f s. %s."
            log.warning(harm, self._name, floor, got, duration, remedy)
        return plan

    @cached_property
    def longest(self) -> int:
        """The most tokens of a prompt with a query of a sentence, and its answer."""
        return self.geometry.longest(self.spec) + self.text_tokens

    @property
    def text_tokens(self) -> int:
        """Of those, the ones that do not belong to the video."""
        return (
            len(self._encode(self._head))
            + len(self.question("x"))
            + _QUERY_TOKENS
            + self.spec.max_new_tokens
        )

    def video_tokens(self, samples: Sequence[Sample]) -> int:
        """Of the samples' video, without decoding it. 0 if it cannot be opened."""
        return self.geometry.tokens(plan) if (plan := self.plan_for(samples)) else 0

    def plan_for(self, samples: Sequence[Sample]) -> FramePlan | None:
        if samples[0].path is None:
            return None
        try:
            with closing(open_clip(samples[0].clip_ref)) as footage:
                return self.plan(footage.duration, footage.size)
        except VideoError:
            return None

    def prefix(self, video: Video) -> Prefix:
        inputs, frames = self._process(video)
        length = self._prefix_length(inputs["input_ids"][0].tolist())
        inputs |= {name: inputs[name][:, :length] for name in PER_TOKEN if name in inputs}
        return Prefix(inputs, frames.reshape(-1, self._group, *frames.shape[1:]), video.duration)

    def timed_frames(self, video: Video) -> tuple[np.ndarray, dict[str, Any]]:
        """Whole groups of frames, and the metadata from which a processor gets their true times."""
        count = len(video.times)
        step = (video.times[-1] - video.times[0]) / (count - 1) if count > 1 else video.duration
        frames, times = video.frames, video.times
        if spare := -count % self._group:
            frames, times = (
                np.concatenate([frames, frames[[-1] * spare]]),
                times + times[-1:] * spare,
            )
        # Processors get time as index / fps, so indices in milliseconds carry true times. Those that want
        # only a rate take frames / total_num_frames × fps.
        return frames, {
            "fps": 1000.0,
            "frames_indices": [round(time * 1000) for time in times],
            "total_num_frames": max(len(times), round(len(times) * step * 1000)),
            "duration": video.duration,
        }

    def question(self, query: str) -> list[int]:
        """The tokens from the end of the prefix to the start of the answer."""
        query = self._worded(query)
        # Text that spells a control token is tokenized in two parts, so that it stays text.
        cuts = [0, *(match.start() + 1 for match in self._control.finditer(query)), len(query)]
        pieces = [self._joint]
        for index, text in enumerate(
            [self.spec.describe_prompt] if query == DESCRIBE else self._prompt.split(QUERY)
        ):
            if index:
                first, *rest = (query[start:end] for start, end in pairwise(cuts))
                pieces[-1] += first
                pieces += rest
            pieces[-1] += text
        pieces[-1] += self._tail
        return [token for piece in pieces for token in self._encode(piece)][1:]

    def plain_text(self, query: str) -> str | None:
        """The prompt, for someone else's tokenizer. None if that would find a control token in the query."""
        if self._control.search(query):
            return None
        return (
            self.spec.describe_prompt
            if query == DESCRIBE
            else self._prompt.replace(QUERY, self._worded(query))
        )

    def answer(self, text: str) -> list[int]:
        """The tokens in which the model would write `text`, without the end token."""
        return self._encode(
            text if self._tail[-1:].isspace() or self._tail.endswith(">") else " " + text
        )

    def text(self, tokens: list[int]) -> str:
        return self._opened + self._tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        return [self._tokenizer.decode([token]) for token in tokens]

    def _worded(self, query: str) -> str:
        return (query.strip(". ") or query) if self.strips_stops else query

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _chat_around_prompt(self, model: ModelInfo) -> tuple[str, str]:
        turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUERY}]}
        try:
            chat = self._processor.apply_chat_template(
                [turn], add_generation_prompt=True, **self.chat_switches
            )
        except ValueError as error:
            raise UserError(
                f"{model.name} has no usable chat template. Give its instruction-tuned model."
            ) from error
        head, _, tail = model.repair_chat(chat).partition(QUERY)
        return head, tail

    def _process(self, video: Video) -> tuple[dict[str, Any], np.ndarray]:
        frames, timing = self.timed_frames(video)
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2)
        if self.timed_images:
            text = self._head.replace(
                self._processor.video_token, self.timed_images(video.times, self.spec.fps)
            )
            media: dict[str, Any] = {"images": [list(pixels)]}
        else:
            text = self._head
            media = {"videos": [[pixels]], "video_metadata": [[VideoMetadata(**timing)]]}

        inputs = self._processor(text=[text], return_tensors="pt", **media, **self.switches)
        return {name: value for name, value in inputs.items() if name != "video_metadata"}, frames

    def _prefix_length(self, ids: list[int]) -> int:
        """Up to the last control token, because no tokenizer merges text across one."""
        return next(index for index in range(len(ids), 0, -1) if ids[index - 1] in self._added_ids)

    def _measure(self, model: ModelInfo) -> tuple[Geometry, str]:
        """Asks the processor what frames cost, by giving it blank videos.

        Also returns the text from the prefix's last token to the prompt.
        """
        width, height = self._fixed_size or (2 * self._cell or 64,) * 2

        def ids(groups: int, start: float) -> list[int]:
            count = groups * self._group
            frames = np.zeros((count, height, width, 3), np.uint8)
            video = Video(frames, [start + index for index in range(count)], 20_000.0)
            return self._process(video)[0]["input_ids"][0].tolist()

        short, long, early = ids(2, 10_000.0), ids(4, 10_000.0), ids(2, 0.0)
        visual = model.visual_tokens
        tokens = (
            sum(token in visual for token in long) - sum(token in visual for token in short)
        ) // 2
        if tokens < 1:
            raise UserError(
                f"{model.name} is not supported: its prompt does not grow with the frames."
            )
        geometry = Geometry(
            temporal_patch_size=self._group,
            pixels_per_token_side=self._cell or None,
            fixed_size=self._fixed_size,
            fixed_tokens=tokens,
            marker_tokens=(len(long) - len(short)) // 2 - tokens + 1,
            reads_times=short != early,
            context=model.context,
        )
        return geometry, self._tokenizer.decode(short[self._prefix_length(short) - 1 :])
