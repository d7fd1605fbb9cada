"""Whether a chat API reads all of a video's pictures.

Some refuse too many. Others, such as Ollama, drop those that do not fit their context and answer
all the same, which shows only in their count of the prompt's tokens.
"""

import math
from collections.abc import Sequence

import numpy as np

from video_opd.backends.chat_api import ChatApi, ChatReply, video_parts
from video_opd.backends.server_errors import InternalError, Refusal, ServerError
from video_opd.utils.files import JsonObject
from video_opd.video.decoding import FramePlan

# A picture's price is the step from this many to one more. Some models tile a lone one finer.
_FEW_PICTURES = 2

# The share of the expected tokens that must be counted. Providers round pictures up to whole
# tiles, so the price of one size is only a rough guide to that of another.
_MIN_SHARE_AT_PROBED_SIZE = 0.9
_MIN_SHARE_AT_OTHER_SIZES = 0.3


class PictureMeter:
    """Measures what a picture costs an API in tokens, and notices when far fewer are counted."""

    def __init__(self, api: ChatApi) -> None:
        self._api = api
        self._tokens_by_size: dict[tuple[int, int], int] = {}

    def probe(self, plans: Sequence[FramePlan]) -> None:
        """Raise unless the API reads blank videos that are as large as the largest of these."""
        most_frames = max(plans, key=lambda plan: (len(plan.times), math.prod(plan.size)))
        most_pixels = max(plans, key=_pixel_count)

        self._probe_plan(most_frames)
        if _pixel_count(most_pixels) > _pixel_count(most_frames):
            self._probe_plan(most_pixels)

    def check_reply(self, reply: ChatReply, plan: FramePlan) -> None:
        """Raise if the reply about a video with these frames counts too few tokens for them."""
        if not (reply.prompt_tokens and self._tokens_by_size):
            return

        if plan.size in self._tokens_by_size:
            min_tokens = _MIN_SHARE_AT_PROBED_SIZE * self._tokens_by_size[plan.size]
        else:
            # Some models pay by the pixel, and others the same for any picture.
            probed_size, tokens = next(iter(self._tokens_by_size.items()))
            area_ratio = min(1.0, math.prod(plan.size) / math.prod(probed_size))
            min_tokens = _MIN_SHARE_AT_OTHER_SIZES * area_ratio * tokens

        if reply.prompt_tokens < len(plan.times) * min_tokens:
            raise self._dropped_error(reply.prompt_tokens, plan)

    def _probe_plan(self, plan: FramePlan) -> None:
        frame_count = len(plan.times)
        width, height = plan.size
        frames = [np.zeros((height, width, 3), np.uint8)] * frame_count
        parts = video_parts(frames, plan.times, plan.times[-1])

        all_tokens = self._count_tokens(parts, frame_count)
        if not all_tokens or frame_count <= _FEW_PICTURES:
            return

        few_tokens = self._count_tokens(parts, _FEW_PICTURES)
        more_tokens = self._count_tokens(parts, _FEW_PICTURES + 1)
        if not (few_tokens and more_tokens):
            return

        picture_tokens = more_tokens - few_tokens
        expected_rise = (frame_count - _FEW_PICTURES) * picture_tokens
        counted_rise = all_tokens - few_tokens
        if picture_tokens < 1 or counted_rise < _MIN_SHARE_AT_PROBED_SIZE * expected_rise:
            raise self._dropped_error(all_tokens, plan)
        self._tokens_by_size[plan.size] = picture_tokens

    def _count_tokens(self, parts: list[JsonObject], picture_count: int) -> int | None:
        """Return the API's count for a video's first few pictures, with all of its text."""
        # The text stays the same, so that two counts differ by their pictures alone.
        kept_parts = []
        pictures_so_far = 0
        for part in parts:
            is_picture = part["type"] == "image_url"
            if is_picture:
                pictures_so_far += 1
            if not is_picture or pictures_so_far <= picture_count:
                kept_parts.append(part)

        try:
            return self._api.try_parts(kept_parts).prompt_tokens
        except (Refusal, InternalError) as error:
            raise self._api.server.error(
                f"refuses the {picture_count} pictures that a video here needs ({error.reason}). "
                "Give --teacher-max-frames a number that it allows."
            ) from error

    def _dropped_error(self, prompt_tokens: int, plan: FramePlan) -> ServerError:
        return self._api.server.error(
            f"counts only {prompt_tokens:,} tokens for {len(plan.times)} pictures, so it drops "
            "some of them. Raise its context (in Ollama, OLLAMA_CONTEXT_LENGTH), or lower "
            "--teacher-max-frames or --teacher-frame-size."
        )


def _pixel_count(plan: FramePlan) -> int:
    return len(plan.times) * math.prod(plan.size)
