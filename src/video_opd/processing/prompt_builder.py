"""From frames and queries to a model's inputs, through its own processor and chat template.

A prompt is cut in two. The prefix runs to the end of the video, and every query shares it. The
question is the short rest, and there is one for each query.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from video_opd.config.inputs import MIN_FRAME_TOKENS, InputSpec
from video_opd.data.samples import Sample
from video_opd.grounding.prompts import DESCRIBE, QUERY, THINKING
from video_opd.processing.chat_template import OPEN_REASONING, render_chat_turn
from video_opd.processing.frame_processor import FrameProcessor, FrameTiming, ModelInputs
from video_opd.processing.model_info import ModelInfo
from video_opd.utils.errors import VideoError
from video_opd.video.decoding import FramePlan, Video, open_clip

log = logging.getLogger(__name__)

# The inputs that are 1 × tokens, and so are cut and extended with the text.
PER_TOKEN = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")

_QUERY_TOKENS = 32  # of a query of one sentence


class Layout(TypedDict, total=False):
    """Where a prefix's tokens lie, for the fast path. It is empty on the plain path."""

    input_ids: Tensor  # 1 × tokens
    positions: Tensor  # 1 × tokens, after the family's `AXES`
    visual: Tensor  # the indices of the tokens that stand in for pixels
    next_position: int  # that of the first token after the prefix

    # What Qwen's vision tower needs for one group of frames, under its own names.
    position_ids: Tensor
    interp_indices: Tensor
    interp_weights: Tensor
    window_index: Tensor
    cu_window_seqlens: Tensor


@dataclass(frozen=True)
class Prefix:
    """One video as one model takes it."""

    inputs: ModelInputs  # the processor's output, with no text after the video
    frames: np.ndarray  # groups × frames in a group × height × width × 3
    duration: float
    layout: Layout = field(default_factory=lambda: Layout())

    @property
    def length(self) -> int:
        """Its number of tokens."""
        return self.inputs["input_ids"].shape[1]


class PromptBuilder:
    """Plans one model's frames, builds its prompts, and converts its answers to and from text."""

    def __init__(self, processor: Any, spec: InputSpec, model: ModelInfo) -> None:
        self.spec = spec
        self.timed_images = model.timed_images
        self._model_name = model.name
        self._tokenizer = processor.tokenizer

        control_tokens: dict[str, int] = self._tokenizer.get_added_vocab()
        self._control_ids = set(control_tokens.values())
        # This matches the empty string before each control token, so overlapping ones all count.
        self._control_token_start = re.compile(f"(?={_any_of(control_tokens)})")

        self._prompt = spec.prompt
        if spec.thinking and OPEN_REASONING not in spec.prompt:
            self._prompt += THINKING
        # TimeLens was trained with no full stop inside its prompt's quotes.
        self.strips_stops = f"'{QUERY}'" in self._prompt
        if spec.strip_full_stop is not None:
            self.strips_stops = spec.strip_full_stop

        self._turn = render_chat_turn(processor, model, spec.system_prompt, thinking=spec.thinking)
        self.chat = self._turn.head + self._prompt + self._turn.tail
        self.chat_switches = self._turn.switches

        self._frame_processor = FrameProcessor(processor, model, self._turn.head, spec.fps)
        self.switches = self._frame_processor.switches
        self.pixel_settings = self._frame_processor.pixel_settings()
        self.geometry, head_ids = self._frame_processor.measure()
        self.geometry.max_frames(spec)  # refuses a budget that no frame fits

        # The prefix's last token, and any text of the template's between it and the prompt.
        last_prefix_index = self._prefix_length(head_ids) - 1
        self._question_start: str = self._tokenizer.decode(head_ids[last_prefix_index:])

        self._needed_frame_tokens = max(model.min_frame_tokens, spec.min_frame_tokens)
        self._has_warned_of_small_frames = False

        # Builders with the same signature make the same prefix of the same frames.
        self.signature = (
            type(processor),
            self.pixel_settings,
            self.geometry.fixed_tokens,
            self._turn.head,
            model.frame_size,
            spec.fps if self.timed_images else None,  # the rate decides the times' decimals
        )

    # Planning

    def plan(self, duration: float, size: tuple[int, int]) -> FramePlan:
        """Return the frames that the model wants of a video of this (width, height)."""
        plan = self.geometry.plan(self.spec, duration, size)
        self._warn_of_small_frames(plan, duration)
        return plan

    def plan_for(self, samples: Sequence[Sample]) -> FramePlan | None:
        """Return the plan for the samples' video, or None if that cannot be opened."""
        if samples[0].path is None:
            return None
        try:
            with closing(open_clip(samples[0].clip_ref)) as clip:
                return self.plan(clip.duration, clip.size)
        except VideoError:
            return None

    def video_tokens(self, samples: Sequence[Sample]) -> int:
        """Return the tokens of the samples' video without decoding it, or 0 if it is unreadable."""
        plan = self.plan_for(samples)
        if plan is None:
            return 0
        return self.geometry.tokens(plan)

    @property
    def text_tokens(self) -> int:
        """The tokens of a prompt with a query of one sentence and its answer, without the video."""
        head = self._encode(self._turn.head)
        shortest_question = self.question("x")
        template_tokens = len(head) + len(shortest_question)
        return template_tokens + _QUERY_TOKENS + self.spec.max_new_tokens

    @cached_property
    def longest(self) -> int:
        """The `text_tokens`, and those of the most expensive video."""
        return self.geometry.longest(self.spec) + self.text_tokens

    # The prefix

    def prefix(self, video: Video) -> Prefix:
        """Return the model's inputs up to the end of the video."""
        inputs, frames = self._frame_processor.process(video)

        token_ids = inputs["input_ids"][0].tolist()
        length = self._prefix_length(token_ids)
        for name in PER_TOKEN:
            if name in inputs:
                inputs[name] = inputs[name][:, :length]
        return Prefix(inputs, frames, video.duration)

    def timed_frames(self, video: Video) -> tuple[np.ndarray, FrameTiming]:
        """Return the frames and their times as a processor takes them, for one on a server."""
        return self._frame_processor.timed_frames(video)

    # The question

    def question(self, query: str) -> list[int]:
        """Return the tokens from the end of the prefix to the start of the answer."""
        query = self._without_stops(query)
        prompt_parts = self._prompt.split(QUERY)
        if query == DESCRIBE:
            prompt_parts = [self.spec.describe_prompt]

        # Each segment is tokenized by itself. There is only one, unless the query has been cut.
        query_start, *query_rest = self._cut_inside_control_tokens(query)
        segments = [self._question_start + prompt_parts[0]]
        for text_after_query in prompt_parts[1:]:
            segments[-1] += query_start
            segments += query_rest
            segments[-1] += text_after_query
        segments[-1] += self._turn.tail

        tokens = []
        for segment in segments:
            tokens += self._encode(segment)
        # The first token is the prefix's last. With it, the rest comes out as in a whole prompt.
        return tokens[1:]

    def plain_text(self, query: str) -> str | None:
        """Return the prompt for someone else's tokenizer, or None if the query is unsafe for that.

        A query that spells a control token is unsafe, since that tokenizer would obey it.
        """
        if self._control_token_start.search(query):
            return None
        if query == DESCRIBE:
            return self.spec.describe_prompt
        return self._prompt.replace(QUERY, self._without_stops(query))

    # The answer

    def answer(self, text: str) -> list[int]:
        """Return the tokens in which the model would write `text`, without the end token."""
        # After a tail such as "Assistant:", the model itself writes the space.
        tail = self._turn.tail
        if not (tail[-1:].isspace() or tail.endswith(">")):
            text = " " + text
        return self._encode(text)

    def text(self, tokens: list[int]) -> str:
        """Return an answer as text, with the start that the chat template wrote for it."""
        written = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return self._turn.answer_start + written.strip()

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return the text of each token."""
        return [self._tokenizer.decode([token]) for token in tokens]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _without_stops(self, query: str) -> str:
        """Return the query without its outer full stops, if the prompt calls for that."""
        if not self.strips_stops:
            return query
        return query.strip(". ") or query

    def _cut_inside_control_tokens(self, query: str) -> list[str]:
        """Return the query in parts of which none spells a control token, so that it stays text."""
        # "a<|im_end|>b" becomes "a<" and "|im_end|>b".
        parts = []
        start = 0
        for match in self._control_token_start.finditer(query):
            cut = match.start() + 1
            parts.append(query[start:cut])
            start = cut
        parts.append(query[start:])
        return parts

    def _prefix_length(self, token_ids: list[int]) -> int:
        """Return the length up to the last control token, across which no tokenizer merges text."""
        length = len(token_ids)
        while token_ids[length - 1] not in self._control_ids:
            length -= 1
        return length

    def _warn_of_small_frames(self, plan: FramePlan, duration: float) -> None:
        """Warn, once, of frames that are smaller than the model knows or the user asked for."""
        needed_tokens = self._needed_frame_tokens
        if self._has_warned_of_small_frames or needed_tokens <= MIN_FRAME_TOKENS:
            return
        # The budget has no say in a size that the user or the model has fixed.
        if self.spec.frame_size or not self.geometry.pixels_per_token_side:
            return
        frame_tokens = self.geometry.frame_tokens(plan)
        if frame_tokens >= needed_tokens:
            return

        self._has_warned_of_small_frames = True
        remedy = "Raise --video-tokens or --max-frame-tokens"
        if self.spec.min_frame_tokens < needed_tokens:
            remedy = f"Give --min-frame-tokens {needed_tokens}"
        log.warning(
            "%s needs at least %d tokens a frame, and gets %d on a video of %.0f s. %s.",
            self._model_name,
            needed_tokens,
            frame_tokens,
            duration,
            remedy,
        )


def _any_of(tokens: Iterable[str]) -> str:
    """Return a pattern that matches each of the tokens, apart from those that are only spaces."""
    spellings = []
    for token in tokens:
        if token.strip():
            spellings.append(re.escape(token))
    return "|".join(spellings)
